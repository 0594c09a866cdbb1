"""Which convolutions run on the depthwise, group, transposed and deformable kernels."""

import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

import fpn_trt
from fpn_trt.executors.native.steps import ConvolutionVariant, DeformableConvolution, TorchOperator
from fpn_trt.graph.ort_session import OrtSession
from tests.support.assertions import assert_same_levels
from tests.support.convolutions import ignore_interpreter_warnings
from tests.support.devices import KERNEL_DEVICE_INFO
from tests.support.images import make_noise
from tests.support.models import lower_backbone
from tests.support.native import run_native

pytest.importorskip("triton")
pytestmark = [ignore_interpreter_warnings, pytest.mark.slow]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_convolution_variants_run_on_kernels_with_their_epilogues(precision):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 40, 3, 2, 1), nn.Hardswish(),
        nn.Conv2d(40, 40, 5, 2, 2, groups=40), nn.SiLU(),
        nn.Conv2d(40, 40, 3, 1, 1, groups=5), nn.GELU(),
        nn.Conv2d(40, 24, 3, 2, 1, groups=2), nn.ReLU6(),
        nn.ConvTranspose2d(24, 16, (4, 3), 2, (1, 0), (0, 1), bias=False), norm := nn.BatchNorm2d(16), nn.LeakyReLU(),
        nn.Conv2d(16, 16, 3, 1, 1, groups=16),
    ).eval()  # fmt: skip
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    images, quantization = make_noise(2, 3, 29, 42), None
    if precision == "int8":
        compiled = fpn_trt.compile_backbone(model, precision="int8", calibration=make_noise(35, 3, 32, 32))
        quantization = compiled.definition.quantization
    lowered = lower_backbone(model, use_fp16=True, native_io=True, quantization=quantization)
    steps, actual = run_native(lowered, images)
    assert sum(isinstance(step, ConvolutionVariant) for step in steps) == 5
    assert not any(isinstance(step, TorchOperator) for step in steps)
    assert_same_levels(actual, OrtSession(lowered.reference)(images), 3e-3 if precision == "fp16" else 0.02)


def test_convolutions_beyond_kernel_limits_run_on_torch_operators():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 12, 3, 2, 1),
        nn.Conv2d(12, 12, 3, 1, 1, groups=12),
        nn.ConvTranspose2d(12, 8, 2, 2, groups=2),
        nn.ConvTranspose2d(8, 8, 3, 1, 2, dilation=2),
        nn.Conv2d(8, 8, 11, 1, 5, groups=8),
    ).eval()
    steps, actual = run_native(lower_backbone(model, use_fp16=True, native_io=True), images := make_noise(1, 3, 9, 12))
    assert [type(step) for step in steps[1:]] == [TorchOperator] * 4
    assert_same_levels(actual, [model(images)], 3e-3)


class DeformableBlock(nn.Module):
    def __init__(self, channels, offset_group_count, *, is_modulated, groups=1, bias=True, **geometry):
        super().__init__()
        self.offsets = nn.Conv2d(channels, 18 * offset_group_count, 3, **geometry)
        self.mask = nn.Conv2d(channels, 9 * offset_group_count, 3, **geometry) if is_modulated else None
        self.conv, self.norm = DeformConv2d(channels, 16, 3, groups=groups, bias=bias, **geometry), nn.BatchNorm2d(16)
        nn.init.normal_(self.offsets.bias, std=2)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.norm(self.conv(x, self.offsets(x), self.mask and self.mask(x).sigmoid())).relu()


@pytest.mark.parametrize("device_info", [KERNEL_DEVICE_INFO, None], ids=["kernels", "torch"])
def test_deformable_convolutions_match_torchvision(device_info):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 72, 3, 2, 1),
        DeformableBlock(72, 1, is_modulated=False, stride=2, padding=1),
        DeformableBlock(16, 2, is_modulated=True, groups=4, bias=False, padding=(2, 3), dilation=2),
    ).eval()
    lowered, images = lower_backbone(model, use_fp16=True, native_io=True), make_noise(2, 3, 13, 18)
    steps, actual = run_native(lowered, images, device_info)
    assert sum(isinstance(step, DeformableConvolution) for step in steps) == (2 if device_info else 0)
    assert_same_levels(actual, [model(images)], 5e-3)
