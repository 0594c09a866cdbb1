"""Batch norm folding."""

from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.passes.fold import replace_frozen_norms
from tests.support.assertions import assert_same_levels
from tests.support.graphs import make_packed_input
from tests.support.images import make_noise
from tests.support.models import lower_backbone


def test_replace_frozen_norms_keeps_their_device():
    replaced = replace_frozen_norms(nn.Sequential(FrozenBatchNorm2d(4)).to("meta"))
    assert {tensor.device.type for tensor in replaced.state_dict().values()} == {"meta"}


def test_frozen_norm_folds_with_its_own_epsilon():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), FrozenBatchNorm2d(4, eps=0.0))
    backbone[1].running_var.fill_(1e-7)
    lowered, images = lower_backbone(backbone, native_io=True), make_noise(1, 3, 45, 64)
    assert [node.op_type for node in lowered.graph.nodes] == ["Conv", "Identity"]
    assert_same_levels(OrtSession(lowered.graph)(make_packed_input(lowered, images)), backbone(images), 1e-5)
