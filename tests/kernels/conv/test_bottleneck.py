"""Every config of the fused bottleneck against PyTorch in FP64."""

import pytest
import torch
from hypothesis import given

from tests.support.convolutions import (
    assert_map_close,
    both_dtypes,
    compute_reference,
    force_each_config,
    ignore_interpreter_warnings,
    make_conv,
    make_feature_map,
    make_poisoned_like,
    make_square_geometry,
    seeded,
    shapes,
)
from tests.support.devices import KERNEL_DEVICE_INFO, make_workspace

pytest.importorskip("triton")

from fpn_trt.kernels.conv.bottleneck_configs import get_bottleneck_configs
from fpn_trt.kernels.conv.dispatch import run_bottleneck
from fpn_trt.kernels.conv.operands import BottleneckOperands
from fpn_trt.kernels.conv.params import POINTWISE, BottleneckParams, ConvGeometry

pytestmark = ignore_interpreter_warnings


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize(
    ("c_mid", "stride", "c_downsample", "c_next"),
    [
        (64, 1, 64, 64),
        (64, 1, 0, 64),
        (64, 1, 0, 128),
        (64, 1, 0, 0),
        (128, 2, 256, 128),
        (128, 1, 0, 128),
        (128, 1, 0, 0),
    ],
)
@seeded
@given(shapes)
def test_bottleneck_matches_unfused_reference(c_mid, stride, c_downsample, c_next, dtype, shape):
    mid, expand, downsample, next_reduce = params = BottleneckParams(
        make_conv(c_mid, c_mid, make_square_geometry(3, stride), dtype),
        make_conv(c_mid, 4 * c_mid, POINTWISE, dtype, relu=dtype != torch.int8),
        make_conv(c_downsample, 4 * c_mid, ConvGeometry(stride=stride), dtype, relu=False, seed=2)
        if c_downsample
        else None,
        make_conv(4 * c_mid, c_next, POINTWISE, dtype, seed=3) if c_next else None,
    )
    if not (KERNEL_DEVICE_INFO.is_hopper or get_bottleneck_configs(KERNEL_DEVICE_INFO, params)):
        pytest.skip("this GPU runs such a bottleneck unfused")
    x, residual = make_feature_map(shape, c_mid, dtype), make_feature_map(shape, c_downsample or 4 * c_mid, dtype, 4)
    addend = compute_reference(downsample, residual) if downsample else residual
    expected = compute_reference(expand, compute_reference(mid, x), addend)
    for _ in force_each_config(get_bottleneck_configs, params):
        actual = make_poisoned_like(expected) if downsample else residual.clone()
        next_actual = next_reduce and make_poisoned_like(compute_reference(next_reduce, expected))
        operands = BottleneckOperands(params, x, residual if downsample else actual, actual, next_actual)
        run_bottleneck(make_workspace(), operands)
        assert_map_close(actual, expected)
        if next_reduce:
            assert_map_close(next_actual, compute_reference(next_reduce, actual))
