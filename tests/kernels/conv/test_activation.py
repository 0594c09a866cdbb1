"""The activations and per-channel scales of the convolution's epilogue against PyTorch in FP64."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.support.convolutions import (
    assert_map_close,
    both_dtypes,
    force_each_config,
    ignore_interpreter_warnings,
    make_conv,
    make_feature_map,
    make_poisoned_like,
    round_to,
)
from tests.support.devices import KERNEL_DEVICE, make_workspace

pytest.importorskip("triton")

from fpn_trt.kernels.conv.configs import ConvProblem, get_conv_configs
from fpn_trt.kernels.conv.dispatch import conv2d
from fpn_trt.kernels.conv.operands import ConvOperands
from fpn_trt.kernels.conv.params import POINTWISE, Activation, ConvParams

pytestmark = ignore_interpreter_warnings

FUNCTIONS = {
    Activation("silu"): functional.silu,
    Activation("gelu"): functional.gelu,
    Activation("gelu_tanh"): lambda x: functional.gelu(x, approximate="tanh"),
    Activation("mish"): functional.mish,
    Activation("sigmoid"): torch.sigmoid,
    Activation("hard_swish", 1 / 6, 0.5): functional.hardswish,
    Activation("hard_sigmoid", 1 / 6, 0.5): functional.hardsigmoid,
    Activation("clip", -1.0, 6.0): lambda x: x.clamp(-1, 6),
    Activation("leaky_relu", 0.1): lambda x: functional.leaky_relu(x, 0.1),
}


@pytest.mark.parametrize("activation", FUNCTIONS, ids=lambda activation: activation.name)
def test_activation_matches_reference_on_every_finite_fp16_value(activation):
    values = torch.arange(-(2**15), 2**15, device=KERNEL_DEVICE).short().view(torch.float16).nan_to_num(0, 0, 0)
    x, identity = values.view(1, 32, 32, 64).permute(0, 3, 1, 2), torch.eye(64, device=KERNEL_DEVICE).half()
    conv = ConvParams(identity, identity.new_zeros(2, 64).float(), POINTWISE, False, x.dtype, activation=activation)
    conv2d(make_workspace(), ConvOperands([conv], [x], [actual := make_poisoned_like(x)]))
    torch.testing.assert_close(actual.double(), FUNCTIONS[activation](x.double()), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize("position", ["no residual", "before residual", "after residual"])
def test_every_config_applies_scale_and_activation(position, dtype):
    channels, multiplier = (4608 if position == "no residual" else 128), (20.0 if dtype == torch.int8 else 1.0)
    activation = Activation("silu", precedes_residual=position == "before residual", out_multiplier=multiplier)
    conv = make_conv(channels, 128, POINTWISE, dtype, torch.float16, relu=False)
    conv.bias_scale[1, ::3] *= -0.5
    conv = replace(conv, out_dtype=dtype, residual_scale=0.125, activation=activation, has_channel_scale=True)
    x = make_feature_map((1, 9, 11), channels, dtype)
    residual = None if position == "no residual" else make_feature_map((1, 9, 11), 128, dtype, seed=2)
    bias, scale = conv.bias_scale.view(2, -1, 1, 1)
    value = torch.conv2d(x.double(), conv.weight.double()[:, :, None, None]) * scale + bias
    addend = 0 if residual is None else 0.125 * residual.double()
    if activation.precedes_residual:
        expected = round_to(multiplier * functional.silu(value) + addend, dtype)
    else:
        expected = round_to(multiplier * functional.silu(value + addend), dtype)
    for _ in force_each_config(get_conv_configs, ConvProblem(conv, residual_dtype=None if residual is None else dtype)):
        conv2d(make_workspace(), ConvOperands([conv], [x], [actual := make_poisoned_like(expected)], residual))
        assert_map_close(actual, expected, int8_tolerance=1)
