"""Every config of the convolution kernel against PyTorch in FP64, on odd sizes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.support.convolutions import (
    DEVICE_INFOS,
    ON_GPU,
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

from fpn_trt.kernels.conv import dispatch
from fpn_trt.kernels.conv.configs import ConvProblem, can_fuse_predictor, get_conv_configs
from fpn_trt.kernels.conv.cost_model import LaunchPlan
from fpn_trt.kernels.conv.dispatch import conv2d
from fpn_trt.kernels.conv.operands import ConvOperands
from fpn_trt.kernels.conv.params import POINTWISE, ConvGeometry
from fpn_trt.utils.arithmetic import ceil_div

pytestmark = ignore_interpreter_warnings

CONVS = {
    "1x1": (256, 128, POINTWISE),
    "1x1 with a long K": (2048, 256, POINTWISE),
    "1x1 to a multiple of 8 channels": (1024, 456, POINTWISE),
    "1x1 with a partial K tile": (96, 144, POINTWISE),
    "1x1 narrower than a tile": (16, 32, POINTWISE),
    "3x3": (256, 256, make_square_geometry(3)),
    "strided 3x3 with a long K": (512, 256, make_square_geometry(3, stride=2)),
    "3x3 with few channels": (64, 64, make_square_geometry(3)),
    "dilated with odd channels": (40, 72, make_square_geometry(3, dilation=2)),
    "asymmetric padding": (16, 24, ConvGeometry(2, 3, pad_top=1, pad_right=2)),
    "fc6": (12544 if ON_GPU else 4096, 256, POINTWISE),
}


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize("name", CONVS)
@seeded
@given(shapes, st.integers(0, 99))
def test_conv2d_matches_reference(name, dtype, shape, seed):
    conv = make_conv(*CONVS[name], dtype)
    x = make_feature_map((shape[0] * shape[1], 1, 1) if name == "fc6" else shape, conv.in_channels, dtype, seed)
    expected = compute_reference(conv, x)
    for _ in force_each_config(get_conv_configs, ConvProblem(conv)):
        conv2d(make_workspace(), ConvOperands([conv], [x], [actual := make_poisoned_like(expected)]))
        assert_map_close(actual, expected)


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize("mode", ["in place", "upsampled", "downsample"])
@pytest.mark.parametrize("channels", [256, 1024, 1152])  # The last is as long a K as a ResNet-18's.
@seeded
@given(shapes)
def test_conv2d_adds_residual(mode, channels, dtype, shape):
    (batch_size, height, width), conv = shape, make_conv(channels, 256, POINTWISE, dtype, relu=mode != "upsampled")
    x, downsample = make_feature_map(shape, channels, dtype), None
    addend = residual = make_feature_map(shape, 256, dtype, seed=2)
    if mode == "upsampled":
        residual = make_feature_map((batch_size, ceil_div(height, 2), ceil_div(width, 2)), 256, dtype, seed=2)
        addend = functional.interpolate(residual.float(), (height, width))
    elif mode == "downsample":
        downsample = make_conv(64 if channels > 1024 else 128, 256, ConvGeometry(stride=2), dtype, relu=False)
        residual = make_feature_map((batch_size, 2 * height - 1, 2 * width), downsample.in_channels, dtype)
        addend = compute_reference(downsample, residual)
    expected = compute_reference(conv, x, addend)
    for _ in force_each_config(get_conv_configs, ConvProblem(conv, residual_dtype=dtype, downsample=downsample)):
        actual = residual.clone() if mode == "in place" else make_poisoned_like(expected)
        options = {"upsample_residual": mode == "upsampled", "downsample": downsample}
        conv2d(
            make_workspace(),
            ConvOperands([conv], [x], [actual], residual=actual if mode == "in place" else residual, **options),
        )
        assert_map_close(actual, expected)


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize(("out_channels", "has_predictor"), [(256, False), (128, True), (256, True)])
@seeded
@given(shapes)
def test_conv2d_runs_several_maps_in_one_launch(out_channels, has_predictor, dtype, shape):
    out_dtype = torch.float16 if has_predictor else dtype
    convs = [make_conv(256, out_channels, make_square_geometry(3), dtype, out_dtype, seed=seed) for seed in range(3)]
    predictors = [
        make_conv(out_channels, 16, POINTWISE, torch.float16, relu=False, seed=seed)
        for seed in range(3 * has_predictor)
    ]
    infos = [info for info in DEVICE_INFOS if not has_predictor or can_fuse_predictor(info, convs[0], predictors[0])]
    if KERNEL_DEVICE_INFO not in infos:
        pytest.skip("this GPU runs such a predictor unfused")
    inputs = [
        make_feature_map((shape[0], ceil_div(shape[1], stride), ceil_div(shape[2], stride)), 256, dtype, stride)
        for stride in (1, 2, 64)
    ]
    expected = [*map(compute_reference, convs, inputs)]
    expected = [*map(compute_reference, predictors, expected)] or expected
    problem = ConvProblem(convs[0], is_grouped=True, has_predictor=has_predictor)
    for _ in force_each_config(get_conv_configs, problem, infos):
        outputs = [*map(make_poisoned_like, expected)]
        conv2d(make_workspace(), ConvOperands(convs, inputs, outputs, predictors=predictors))
        for actual, expected_map in zip(outputs, expected, strict=True):
            assert_map_close(actual, expected_map)


@pytest.mark.slow
@both_dtypes
@pytest.mark.parametrize(("out_channels", "out_dtype"), [(256, torch.float32), (72, torch.float16)])
@seeded
@given(shapes)
def test_conv2d_writes_nchw_outputs(out_channels, out_dtype, dtype, shape):
    geometry = make_square_geometry(3)
    convs = [make_conv(256, out_channels, geometry, dtype, torch.float16, relu=False, seed=seed) for seed in range(2)]
    inputs = [
        make_feature_map((shape[0], ceil_div(shape[1], stride), shape[2]), 256, dtype, stride) for stride in (1, 4)
    ]
    expected = [*map(compute_reference, convs, inputs)]
    for _ in force_each_config(get_conv_configs, ConvProblem(convs[0], is_grouped=True, out_nchw=True)):
        outputs = [make_poisoned_like(item).to(out_dtype).contiguous() for item in expected]
        conv2d(make_workspace(), ConvOperands(convs, inputs, outputs, out_nchw=True))
        for actual, expected_map in zip(outputs, expected, strict=True):
            assert_map_close(actual.half(), expected_map)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(torch.int8, torch.float16), (torch.float16, torch.int8)])
@pytest.mark.parametrize("is_residual_like_output", [False, True])
def test_conv2d_converts_between_types(dtype, out_dtype, is_residual_like_output):
    conv, residual_dtype = (
        make_conv(256, 128, POINTWISE, dtype, out_dtype),
        out_dtype if is_residual_like_output else dtype,
    )
    x, residual = make_feature_map((2, 9, 11), 256, dtype), make_feature_map((2, 9, 11), 128, residual_dtype, seed=2)
    expected = compute_reference(conv, x, residual)
    for _ in force_each_config(get_conv_configs, ConvProblem(conv, residual_dtype=residual_dtype)):
        conv2d(make_workspace(), ConvOperands([conv], [x], [actual := make_poisoned_like(expected)], residual))
        assert_map_close(actual, expected, int8_tolerance=1)


@both_dtypes
@pytest.mark.parametrize("tail_start", [(0, 128), (1, 0), (1, 128)])
def test_conv2d_covers_every_row_when_tail_has_its_own_launch(dtype, tail_start, monkeypatch):
    convs = [make_conv(128, 128, make_square_geometry(3), dtype, seed=seed) for seed in range(2)]
    inputs = [make_feature_map((1, 12, width), 128, dtype, width) for width in (13, 11)]
    expected = [*map(compute_reference, convs, inputs)]
    candidates = get_conv_configs(KERNEL_DEVICE_INFO, ConvProblem(convs[0], is_grouped=True))
    monkeypatch.setattr(dispatch, "plan_launches", lambda *_: LaunchPlan(candidates[0], candidates[-1], tail_start))
    conv2d(make_workspace(), ConvOperands(convs, inputs, outputs := [*map(make_poisoned_like, expected)]))
    for actual, expected_map in zip(outputs, expected, strict=True):
        assert_map_close(actual, expected_map)
