"""The postprocessing stage of an R-CNN with custom modules, against Detectron2's function."""

from functools import partial, wraps

import numpy as np
import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")
pytest.importorskip("triton")

from detectron2 import layers
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.meta_arch import rcnn
from detectron2.structures import Boxes, Instances, ROIMasks

from fpn_trt.frameworks.detectron2.postprocess import postprocess_batch
from fpn_trt.frameworks.detectron2.stages import POSTPROCESS_STAGE, list_stages
from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.frameworks.import_model import import_checked_detector
from fpn_trt.runtime.platform import Platform
from tests.support.detectron2 import build_detector, build_pointrend
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO

SIZE, MODEL_INPUT = (40, 60), {"height": 53, "width": 71}
BOXES = [(3.2, 4.7, 31.9, 22.1), (-6, -3, 70, 44), (61, 5, 66, 9), (9, 9, 9, 20), (20.1, 8, 20.9, 33), (8, 9, 2, 3)]


@pytest.fixture(scope="module")
def runner():
    return StageRunner.compile(None, {}, Platform(KERNEL_DEVICE, "native", KERNEL_DEVICE_INFO))


def make_instances(boxes=BOXES, mask_size=28, convert_masks=lambda masks: masks):
    torch.manual_seed(0)
    count = len(boxes)
    instances = Instances(SIZE, pred_boxes=Boxes(torch.tensor(boxes)), pred_keypoints=torch.rand(count, 2, 3))
    instances.embeddings = torch.rand(count, 5)
    instances = instances.to(KERNEL_DEVICE)
    instances.pred_masks = convert_masks(torch.rand(count, 1, mask_size, mask_size).to(KERNEL_DEVICE))
    return instances


def assert_matches_detectron2(runner, make_input, model_input=MODEL_INPUT):
    inputs = make_input(), make_input()
    actual = postprocess_batch(runner, [inputs[0]], [model_input], [SIZE])[0]["instances"]
    expected = GeneralizedRCNN._postprocess([inputs[1]], [model_input], [SIZE])[0]["instances"]
    assert actual.image_size == expected.image_size
    assert list(actual.get_fields()) == list(expected.get_fields())
    for name in expected.get_fields():
        values = (getattr(item.get(name), "tensor", item.get(name)) for item in (actual, expected))
        torch.testing.assert_close(*values, rtol=0, atol=0)
    assert torch.equal(inputs[0].pred_boxes.tensor, inputs[1].pred_boxes.tensor)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"mask_size": 224},
        {"convert_masks": lambda masks: masks.transpose(2, 3)},
        {"boxes": BOXES[2:4]},
        {"boxes": []},
    ],
    ids=["mixed boxes", "large masks", "strided masks", "only empty boxes", "no boxes"],
)
def test_postprocess_batch_equals_detectron2(runner, arguments):
    assert_matches_detectron2(runner, partial(make_instances, **arguments))


@pytest.mark.parametrize(
    "model_input",
    [{}, {"height": np.int64(31), "width": np.int32(90)}, {"height": torch.tensor(31), "width": torch.tensor(90)}],
    ids=["default", "numpy", "tensor"],
)
def test_postprocess_batch_equals_detectron2_for_each_size_type(runner, model_input):
    actual, expected = (
        function([make_instances()], [model_input], [SIZE])[0]["instances"]
        for function in (partial(postprocess_batch, runner), GeneralizedRCNN._postprocess)
    )
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert torch.equal(actual.pred_masks, expected.pred_masks)


@pytest.mark.parametrize(
    "convert_masks",
    [
        torch.Tensor.double,
        lambda masks: masks > 0.5,
        lambda masks: ROIMasks(masks[:, 0]),
        lambda masks: masks.repeat(1, 2, 1, 1),
    ],
    ids=["fp64", "boolean", "ROIMasks", "two channels"],
)
def test_postprocess_batch_equals_detectron2_for_unusual_masks(runner, convert_masks):
    assert_matches_detectron2(runner, partial(make_instances, convert_masks=convert_masks))


def test_postprocess_batch_does_not_call_grid_sample(runner, monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "grid_sample")
    (output,) = postprocess_batch(runner, [make_instances()], [MODEL_INPUT], [SIZE])
    assert output["instances"].pred_masks.shape == (3, 53, 71)


def test_postprocess_batch_raises_detectron2_error_for_nan_box(runner):
    with pytest.raises(AssertionError, match="infinite or NaN"):
        postprocess_batch(runner, [make_instances([(0, 0, float("nan"), 5)])], [MODEL_INPUT], [SIZE])


@pytest.mark.parametrize(("owner", "name"), [(rcnn, "detector_postprocess"), (layers, "paste_masks_in_image")])
def test_postprocess_batch_calls_monkey_patched_function(runner, monkeypatch, owner, name):
    original, calls = getattr(owner, name), []

    @wraps(original)
    def record_call(*arguments, **options):
        calls.append(name)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    postprocess_batch(runner, [make_instances()], [MODEL_INPUT], [SIZE])
    assert calls == [name]


@pytest.mark.slow
def test_edited_mask_threshold_keeps_postprocessing_in_pytorch(monkeypatch):
    monkeypatch.setattr(rcnn.detector_postprocess, "__defaults__", (0.49,))
    source = import_checked_detector(build_pointrend(), "accelerate")
    assert "postprocesses in another way" in source.custom_modules["inference"]
    assert POSTPROCESS_STAGE not in list_stages(source)


@pytest.mark.slow
def test_panoptic_model_keeps_its_own_inference():
    assert POSTPROCESS_STAGE not in list_stages(import_checked_detector(build_detector("panoptic"), "accelerate"))
