"""The Gather that follows an exported global pooling."""

import pytest
from torch import nn
from torchvision.models.convnext import LayerNorm2d
from torchvision.ops import SqueezeExcitation

from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.passes.drop_restrides import drop_restrides
from tests.support.assertions import assert_same_levels
from tests.support.graphs import make_packed_input
from tests.support.images import make_noise
from tests.support.models import lower_backbone


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), LayerNorm2d(8), SqueezeExcitation(8, 4)).eval()


def test_stem_is_packed_before_global_pooling(model):
    lowered, images = lower_backbone(model, native_io=True), make_noise(3, 3, 9, 12)
    assert not any(lowered.graph.find_nodes("Gather", "Shape"))
    assert_same_levels(OrtSession(lowered.graph)(make_packed_input(lowered, images)), model(images), 1e-5)


def test_drop_restrides_keeps_gather_that_permutes_channels(model):
    graph = lower_backbone(model).graph
    (name,) = (name for name, value in graph.constants.items() if value.shape == (1, 8, 1, 1))
    graph.constants[name] = graph.constants[name][:, ::-1].copy()
    drop_restrides(graph)
    assert any(graph.find_nodes("Gather"))
