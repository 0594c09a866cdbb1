"""The native executor on whole graphs: what it fuses, what it leaves to torch, and how it shares memory."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import SqueezeExcitation

import fpn_trt
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.executors.native.steps import TorchOperator
from fpn_trt.frontend.networks import as_levels
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.torch_ops import UnsupportedError
from fpn_trt.kernels.launch.device_info import DeviceInfo
from tests.support.assertions import assert_same_levels
from tests.support.convolutions import ignore_interpreter_warnings
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO
from tests.support.images import make_noise
from tests.support.models import build_resnet, lower_backbone
from tests.support.native import run_native

pytest.importorskip("triton")
pytestmark = ignore_interpreter_warnings


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_resnet_runs_entirely_on_kernels(precision):
    backbone, images, quantization = build_resnet(1, 2, 3), make_noise(1, 3, 35, 51), None
    if precision == "int8":
        compiled = fpn_trt.compile_backbone(backbone, precision="int8", calibration=make_noise(35, 3, 48, 48))
        quantization = compiled.definition.quantization
    lowered = lower_backbone(backbone, use_fp16=True, native_io=True, quantization=quantization)
    steps, actual = run_native(lowered, images)
    assert not any(isinstance(step, TorchOperator) for step in steps)
    assert_same_levels(actual, list(backbone(images).values()), 3e-3 if precision == "fp16" else 0.06)
    assert_same_levels(actual, OrtSession(lowered.reference)(images), 3e-3 if precision == "fp16" else 0.04)


@pytest.mark.parametrize(("supports_tma", "strided_block"), [(False, ["Bottleneck"]), (True, ["Convolution"] * 3)])
def test_first_bottlenecks_are_fused_on_hopper(supports_tma, strided_block, monkeypatch):
    lowered = lower_backbone(build_resnet(1, 2, 3), use_fp16=True, native_io=True)
    monkeypatch.setattr(DeviceInfo, "supports_tma_kernel", supports_tma)
    steps = NativeExecutor(lowered, KERNEL_DEVICE, KERNEL_DEVICE_INFO._replace(compute_capability=90)).program.steps
    expected = ["Stem", "Convolution", *["Bottleneck"] * 3, *strided_block, "Bottleneck"]
    assert [type(step).__name__ for step in steps[: len(expected)]] == expected


@pytest.mark.parametrize("compute_capability", [86, 120])
def test_first_stage_is_fused_with_mma_sync(compute_capability):
    lowered = lower_backbone(build_resnet(1, 2), use_fp16=True, native_io=True)
    device_info = KERNEL_DEVICE_INFO._replace(compute_capability=compute_capability)
    steps = NativeExecutor(lowered, KERNEL_DEVICE, device_info).program.steps
    assert [type(step).__name__ for step in steps[:6]] == ["Stem", "Convolution", *["Bottleneck"] * 3, "Convolution"]


class MixedLayers(nn.Module):
    """Layers that have no kernel of ours, adds that broadcast, and views that outlive their source's last reader."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.grouped = (
            nn.Conv2d(3, 16, 5, 2, 2),
            nn.Conv2d(16, 16, 3, padding=1, groups=4, padding_mode="reflect"),
        )
        self.a, self.b, self.c, self.d = (nn.Conv2d(16, 16, 1) for _ in range(4))
        self.excite, self.norm, self.mix = SqueezeExcitation(16, 8), nn.LayerNorm(16), nn.Linear(16, 16)
        self.up, self.groups, self.offset = (
            nn.ConvTranspose2d(16, 8, 2, 2),
            nn.GroupNorm(2, 12),
            nn.Parameter(torch.rand(16)),
        )

    def forward(self, x):
        x = functional.hardswish(self.grouped(functional.silu(self.first(x))))
        early = self.a(x).permute(0, 2, 3, 1)
        x = self.b(x) + self.c(x.mean((2, 3), keepdim=True)) + self.offset.view(1, -1, 1, 1)
        x = self.excite(self.d(functional.relu6(x)) + x.amax(3, keepdim=True))
        late = functional.gelu(self.mix(self.norm(early))).permute(0, 3, 1, 2)
        small = functional.avg_pool2d(functional.max_pool2d(functional.leaky_relu(x), 3, 2, 1), 2, ceil_mode=True)
        large = functional.interpolate(small, x.shape[2:], mode="bilinear") / x.shape[2]
        left, right = torch.cat([late, large], 1).softmax(1).chunk(2, 1)
        return self.up(left), self.groups(right[:, :12]).flip(3), functional.pad(x[:, :, ::2], (1, 2)).tanh()


@pytest.mark.parametrize(
    ("device_info", "use_fp16"),
    [(None, False), (None, True), (KERNEL_DEVICE_INFO, True)],
    ids=["fp32", "fp16", "kernels"],
)
def test_layers_without_kernel_run_on_torch_operators(device_info, use_fp16):
    model, images = MixedLayers().eval(), make_noise(2, 3, 21, 30)
    steps, actual = run_native(lower_backbone(model, use_fp16=use_fp16, native_io=True), images, device_info)
    assert all(isinstance(step, TorchOperator) for step in steps) == (device_info is None)
    assert_same_levels(actual, as_levels(model(images)), 2e-2 if use_fp16 else 1e-4)


class RelativePositionConv(nn.Conv2d):
    def forward(self, x):
        return torch.einsum("bchw,kc->bkhw", super().forward(x), self.bias.outer(self.bias))


@pytest.mark.parametrize("use_fp16", [False, True])
def test_einsum_runs_on_torch_operator(use_fp16):
    model, images = RelativePositionConv(3, 8, 1), make_noise(2, 3, 9, 12)
    _, actual = run_native(lower_backbone(model, use_fp16=use_fp16, native_io=True), images, None)
    assert_same_levels(actual, as_levels(model(images)), 2e-2 if use_fp16 else 1e-4)


class CumulativeConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).cumsum(1)


def test_unsupported_layer_is_named_in_error():
    lowered = lower_backbone(CumulativeConv(3, 4, 1), use_fp16=True, native_io=True)
    with pytest.raises(UnsupportedError, match=r"CumSum.*backbone"):
        NativeExecutor(lowered, KERNEL_DEVICE, KERNEL_DEVICE_INFO)


def test_calibration_runs_layer_that_native_backend_lacks():
    backbone, images = nn.Sequential(CumulativeConv(3, 8, 1), nn.Conv2d(8, 8, 1)).eval(), make_noise(1, 3, 16, 16)
    compiled = fpn_trt.compile_backbone(backbone, precision="int8", calibration=make_noise(35, 3, 16, 16))
    assert_same_levels(compiled(images), backbone(images), 0.05)
