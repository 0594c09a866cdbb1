"""RTMDet-m at its full depth and width, where FP16 errors accumulate over more than 100 convolutions."""

import pytest

from fpn_trt.graph.lower import LoweringOptions, lower_network
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.probes import make_probe_images
from fpn_trt.metrics import compute_relative_error
from tests.support import mmdetection
from tests.support.models import get_definition
from tests.support.untrained import linearize_silu_layers

IMAGE_SIZE = 128, 128


@pytest.mark.slow
def test_fp16_graph_matches_fp32_graph_on_accuracy_probe():
    config = mmdetection.Config.fromfile(mmdetection.CONFIG_DIRECTORY / mmdetection.ZOO_CONFIGS["rtmdet"])
    _, resize, pad, *_ = config.test_dataloader.dataset.pipeline
    resize.scale = pad.size = IMAGE_SIZE
    model = mmdetection.build_from_config(config)
    linearize_silu_layers(model)
    definition = get_definition(mmdetection.initialize_weights(model, mmdetection.make_bgr_arrays(3)))
    images = make_probe_images(definition.spec.preprocessing, IMAGE_SIZE)[:1]
    lowered = lower_network(definition.build_main_network(), LoweringOptions(use_fp16=True), images)
    actual, expected = OrtSession(lowered.graph)(images), OrtSession(lowered.reference)(images)
    assert max(map(compute_relative_error, actual, expected)) < 0.01
