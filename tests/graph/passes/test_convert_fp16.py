"""The selection of the layers that stay in FP32."""

from torch import nn
from torchvision.models.convnext import CNBlock

from tests.support.models import build_overflowing_detector, lower_backbone


def test_fp16_conversion_keeps_only_overflowing_layers_in_fp32():
    graph = lower_backbone(build_overflowing_detector(), use_fp16=True, native_io=True).graph
    fp32_layers = [conv.name for conv in graph.find_nodes("Conv") if graph.constants[conv.input[1]].dtype == "float32"]
    assert fp32_layers == ["backbone.body.layer2.conv1", "backbone.body.layer2.conv2"]


def test_fp16_conversion_keeps_residual_stream_in_fp16_after_small_layer_scale():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), CNBlock(8, layer_scale=1e-6, stochastic_depth_prob=0)).eval()
    graph = lower_backbone(model, use_fp16=True, native_io=True).graph
    assert not list(graph.find_nodes("Cast"))
