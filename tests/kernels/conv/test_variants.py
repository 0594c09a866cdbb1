"""The depthwise, group, transposed and deformable convolution kernels against PyTorch in FP64, on odd sizes."""

import pytest
import torch
from hypothesis import given
from torch.nn import functional
from torchvision.ops import deform_conv2d

from tests.support.convolutions import (
    DEVICE_INFOS,
    assert_map_close,
    both_dtypes,
    compute_reference,
    ignore_interpreter_warnings,
    make_conv,
    make_feature_map,
    make_poisoned_like,
    make_square_geometry,
    round_to,
    seeded,
    shapes,
)
from tests.support.devices import KERNEL_DEVICE, make_workspace

pytest.importorskip("triton")

from fpn_trt.kernels.conv.conv_transpose import run_conv_transpose
from fpn_trt.kernels.conv.deform_sample import sample_deformed
from fpn_trt.kernels.conv.depthwise import run_depthwise
from fpn_trt.kernels.conv.group_conv import run_group_conv
from fpn_trt.kernels.conv.params import POINTWISE, ConvGeometry
from fpn_trt.kernels.conv.variant_params import DepthwiseParams, GroupConvParams, TransposedConvParams
from fpn_trt.kernels.launch.workspace import Workspace

pytestmark = [ignore_interpreter_warnings, pytest.mark.slow]

# The channels and the geometry.
DEPTHWISE_CONVS = {
    "3x3": (72, make_square_geometry(3)),
    "strided 3x3": (16, make_square_geometry(3, stride=2)),
    "5x5 in several chunks": (160, make_square_geometry(5)),
    "strided 5x5": (24, make_square_geometry(5, stride=2)),
    "7x7": (96, make_square_geometry(7)),
    "dilated 5x5": (8, make_square_geometry(5, dilation=2)),
    "strided and dilated": (8, make_square_geometry(3, stride=2, dilation=3)),
    "asymmetric padding": (8, ConvGeometry(2, 3, pad_top=1, pad_right=2)),
}
# The group count, each group's input and output channels, and the geometry.
GROUP_CONVS = {
    "groups of 4": (16, 4, 4, make_square_geometry(3)),
    "partial last window": (5, 8, 8, make_square_geometry(3)),
    "groups of 24": (3, 24, 24, make_square_geometry(3)),
    "strided groups of 32": (2, 32, 32, make_square_geometry(3, stride=2)),
    "groups of 56": (2, 56, 56, make_square_geometry(3)),
    "several tiles in a window": (2, 112, 112, POINTWISE),
    "fewer channels than a window": (8, 3, 3, make_square_geometry(3, dilation=2)),
    "channel multiplier": (40, 1, 2, make_square_geometry(3)),
}
# The input and output channels, the kernel size, the stride, the padding and the output padding.
TRANSPOSED_CONVS = {
    "mask head": (256, 256, 2, 2, 0, 0),
    "keypoint head": (64, 17, 4, 2, 1, 0),
    "output padding": (24, 8, 3, 2, 1, 1),
    "kernel smaller than stride": (16, 3, 2, 3, 0, 2),
    "stride 1": (16, 16, 3, 1, 1, 0),
}


def make_workspaces():
    return [Workspace(KERNEL_DEVICE, info, launcher=make_workspace().launcher) for info in DEVICE_INFOS]


@both_dtypes
@pytest.mark.parametrize("name", DEPTHWISE_CONVS)
@seeded
@given(shapes)
def test_depthwise_convolution_matches_reference(name, dtype, shape):
    (channels, geometry), (batch_size, height, width) = DEPTHWISE_CONVS[name], shape
    conv, x = (
        make_conv(1, channels, geometry, dtype),
        make_feature_map((batch_size, height, 3 * width), channels, dtype),
    )
    expected = compute_reference(conv, x)
    run_depthwise(make_workspace(), DepthwiseParams.from_conv(conv), x, actual := make_poisoned_like(expected))
    assert_map_close(actual, expected)


@both_dtypes
@pytest.mark.parametrize("name", GROUP_CONVS)
@seeded
@given(shapes)
def test_group_convolution_matches_reference(name, dtype, shape):
    group_count, group_in, group_out, geometry = GROUP_CONVS[name]
    conv = make_conv(group_in, group_count * group_out, geometry, dtype)
    x = make_feature_map((shape[0], shape[1] + 6, shape[2]), group_count * group_in, dtype)
    expected, params = compute_reference(conv, x), GroupConvParams.from_conv(conv, group_count)
    for workspace in make_workspaces():
        run_group_conv(workspace, params, x, actual := make_poisoned_like(expected))
        assert_map_close(actual, expected)


@pytest.mark.parametrize("name", TRANSPOSED_CONVS)
@seeded
@given(shapes)
def test_transposed_convolution_matches_reference(name, shape):
    in_channels, out_channels, size, stride, padding, output_padding = TRANSPOSED_CONVS[name]
    conv = make_conv(in_channels, out_channels, ConvGeometry(size, size, stride, 1, *[padding] * 4), torch.float16)
    x, params = (
        make_feature_map(shape, in_channels, torch.float16),
        TransposedConvParams.from_conv(conv, (output_padding,) * 2),
    )
    weight, bias = conv.weight.view(out_channels, size, size, -1).permute(3, 0, 1, 2), conv.bias_scale[0]
    expected = functional.conv_transpose2d(x.double(), weight.double(), bias.double(), stride, padding, output_padding)
    assert params.get_output_shape(x) == expected.shape
    expected = round_to(expected.relu(), torch.float16)
    for workspace in make_workspaces():
        run_conv_transpose(workspace, params, x, actual := make_poisoned_like(expected))
        assert_map_close(actual, expected)


@pytest.mark.parametrize(
    ("channels", "offset_group_count", "stride", "is_modulated"), [(72, 1, 2, False), (16, 2, 1, True)]
)
@seeded
@given(shapes)
def test_deformable_samples_match_reference(channels, offset_group_count, stride, is_modulated, shape):
    geometry, x = make_square_geometry(3, stride), make_feature_map(shape, channels, torch.float16)
    out_shape = shape[0], *geometry.get_output_size(*shape[1:])
    offsets = 2 * make_feature_map(out_shape, 18 * offset_group_count, torch.float16, seed=1)
    offsets[:, 0], offsets[:, 3], offsets[:, 4:6] = 60000, -60000, -1
    mask = (
        make_feature_map(out_shape, 9 * offset_group_count, torch.float16, seed=2).sigmoid() if is_modulated else None
    )
    # Each output channel of this weight selects one tap of one channel.
    weight = torch.eye(9 * channels, device=KERNEL_DEVICE).view(-1, 3, 3, channels).permute(0, 3, 1, 2).double()
    expected = deform_conv2d(
        x.double(), offsets.double(), weight, stride=stride, padding=1, mask=mask.double() if is_modulated else None
    ).half()
    actual = make_poisoned_like(expected)
    sample_deformed(make_workspace(), x, offsets, mask, actual, geometry=geometry, group_count=1)
    assert_map_close(actual, expected)
