"""One launch of each convolution variant and extended epilogue, for compiling them ahead of time."""

import torch

from fpn_trt.kernels.conv.deform_sample import sample_deformed
from fpn_trt.kernels.conv.depthwise import run_depthwise
from fpn_trt.kernels.conv.dispatch import conv2d
from fpn_trt.kernels.conv.group_conv import run_group_conv
from fpn_trt.kernels.conv.operands import ConvOperands
from fpn_trt.kernels.conv.params import Activation, ConvGeometry, ConvParams
from fpn_trt.kernels.conv.variant_params import DepthwiseParams, GroupConvParams


def _make_conv(in_channels, out_channels, size, stride=1, dtype=torch.float16, **fields):
    weight = torch.zeros(out_channels, in_channels * size**2, dtype=dtype)
    geometry = ConvGeometry(size, size, stride, 1, *[size // 2] * 4)
    return ConvParams(weight, torch.zeros(2, out_channels), geometry, False, dtype, **fields)


def launch_conv_variants(workspace):
    """The transposed convolution is left out, because mask and keypoint heads launch it."""

    def make_map(channels, dtype=torch.float16):
        return workspace.empty_feature_map((1, channels, 8, 8), dtype)

    for size, stride, name, dtype in (
        (3, 1, "hard_swish", torch.float16),
        (5, 2, "silu", torch.int8),
        (7, 1, "mish", torch.float16),
    ):
        params = DepthwiseParams.from_conv(_make_conv(1, 96, size, stride, dtype, activation=Activation(name)))
        run_depthwise(workspace, params, make_map(96, dtype), make_map(96, dtype))
    for group_size, dtype in (8, torch.int8), (64, torch.float16):
        params = GroupConvParams.from_conv(_make_conv(group_size, 256, 3, dtype=dtype), 256 // group_size)
        run_group_conv(workspace, params, make_map(256, dtype), make_map(256, dtype))
    geometry = _make_conv(1, 1, 3).geometry
    sample_deformed(
        workspace, make_map(128), make_map(18), make_map(9), make_map(1152), geometry=geometry, group_count=1
    )
    # The two linear layers of a ConvNeXt block.
    expand, reduce = (
        _make_conv(768, 3072, 1, activation=Activation("gelu")),
        _make_conv(3072, 768, 1, has_channel_scale=True),
    )
    conv2d(workspace, ConvOperands([expand], [make_map(768)], [make_map(3072)]))
    conv2d(workspace, ConvOperands([reduce], [make_map(3072)], [make_map(768)], make_map(768)))
