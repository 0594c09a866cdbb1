"""Inputs for the convolution kernels, and their FP64 reference. INT8 results must be exact."""

from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch.nn import functional

from fpn_trt.kernels.conv import bottleneck_configs, configs
from fpn_trt.kernels.conv.params import ConvGeometry, ConvParams
from fpn_trt.kernels.launch.device_info import DeviceInfo
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO, make_workspace
from tests.support.images import make_noise

ON_GPU = KERNEL_DEVICE.type == "cuda"
# A GPU runs its own configs, and test_mma_sync.py runs those of Ampere and Ada on Hopper. The interpreter runs both.
DEVICE_INFOS = (KERNEL_DEVICE_INFO,) if ON_GPU else (KERNEL_DEVICE_INFO, DeviceInfo(86, 1))
# The interpreter also computes masked elements.
ignore_interpreter_warnings = pytest.mark.filterwarnings("ignore::RuntimeWarning")
seeded = settings(max_examples=8 if ON_GPU else 2, deadline=None, derandomize=True, database=None)
# (batch, height, width). On a GPU, maps are large enough for many concurrent programs, so that a race would show.
shapes = st.tuples(st.integers(1, 3 if ON_GPU else 2), *[st.integers(1, 150 if ON_GPU else 9)] * 2)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=["fp16", "int8"])


def make_square_geometry(size, stride=1, dilation=1):
    return ConvGeometry(size, size, stride, dilation, *[dilation * (size // 2)] * 4)


def make_values(*shape, dtype, seed=0):
    noise = make_noise(*shape, seed=seed, device=KERNEL_DEVICE)
    return (35 * noise).clamp(-128, 127).to(dtype) if dtype == torch.int8 else noise.to(dtype)


def make_feature_map(shape, channels, dtype, seed=0):
    return make_values(*shape, channels, dtype=dtype, seed=seed).permute(0, 3, 1, 2)


def make_conv(in_channels, out_channels, geometry, dtype, out_dtype=None, relu=True, seed=1):
    """Its outputs have the magnitude of `make_values`. Scales are powers of two, so that FP32 applies them exactly."""
    out_dtype, k = out_dtype or dtype, in_channels * geometry.kernel_h * geometry.kernel_w
    weight, normalizer = make_values(out_channels, k, dtype=dtype, seed=seed), 2.0 ** -(k.bit_length() // 2)
    scale = normalizer / 32 ** (2 * (dtype == torch.int8) - (out_dtype == torch.int8))
    bias = (8 * make_noise(out_channels, seed=seed)).round() / 8
    bias_scale = torch.stack([bias, scale * 2.0 ** -(torch.arange(out_channels) % 2)])
    if torch.int8 not in (dtype, out_dtype):
        weight, bias_scale[1] = weight * normalizer, 1
    residual_scale = 0.75 if out_dtype == torch.int8 else 1.0
    return ConvParams(weight, bias_scale.to(KERNEL_DEVICE), geometry, relu, out_dtype, residual_scale)


def round_to(value, dtype):
    return (value.round().clamp(-128, 127) if dtype == torch.int8 else value).to(dtype)


def compute_reference(conv, x, residual=None):
    """If `x` has a multiple of `conv.in_channels` channels, the convolution has that many groups."""
    geometry = conv.geometry
    weight = conv.weight.double().view(conv.out_channels, geometry.kernel_h, geometry.kernel_w, -1).permute(0, 3, 1, 2)
    padded = functional.pad(x.double(), (geometry.pad_left, geometry.pad_right, geometry.pad_top, geometry.pad_bottom))
    acc = torch.conv2d(padded, weight, None, geometry.stride, 0, geometry.dilation, x.shape[1] // conv.in_channels)
    acc = acc.round() if conv.weight.dtype == torch.int8 else acc
    bias, scale = conv.bias_scale.view(2, -1, 1, 1)
    value = acc * scale + bias + (0 if residual is None else residual.double() * conv.residual_scale)
    return round_to(value.relu() if conv.relu else value, conv.out_dtype)


def make_poisoned_like(tensor):
    return make_workspace().empty_feature_map(tensor.shape, tensor.dtype).fill_(99)


def assert_map_close(actual, expected, int8_tolerance=0):
    tolerances = {"atol": int8_tolerance, "rtol": 0} if actual.dtype == torch.int8 else {"atol": 6e-3, "rtol": 2e-3}
    torch.testing.assert_close(actual.float(), expected.float(), **tolerances)


def force_each_config(get_configs, problem, device_infos=DEVICE_INFOS):
    """Yield once for each config that `get_configs` gives for `problem`, while that is the only candidate."""
    candidates = {config for device_info in device_infos for config in get_configs(device_info, problem)}
    if get_configs is configs.get_conv_configs:  # The portable kernels are tested where they are not the default too.
        candidates.update(configs.get_portable_configs(device_infos[0], problem))
    elif device_infos[0].is_hopper:
        candidates.update(bottleneck_configs.get_portable_bottleneck_configs(problem))
    assert candidates
    for config in sorted(candidates):
        with mock.patch(f"{get_configs.__module__}.{get_configs.__name__}", return_value=(config,)):
            yield
