"""The weights of depthwise, group and transposed convolutions, in the forms that their kernels take.

Each class wraps a `ConvParams`, which holds the epilogue.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from fpn_trt.kernels.conv.params import ConvGeometry, ConvParams
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.arithmetic import ceil_div

CHANNEL_ALIGNMENT = 8  # The depthwise and group kernels need channel counts that are multiples of this.
MAX_DEPTHWISE_KERNEL_W = 9  # The input row of a wider kernel does not fit in registers.
WINDOW_SIZE = 32  # The channels up to which narrow groups are merged.


@dataclass(frozen=True)
class DepthwiseParams:
    conv: ConvParams
    weight_by_tap: Tensor  # (kernel_h * kernel_w, channels).

    @classmethod
    def from_conv(cls, conv: ConvParams) -> Self:
        return cls(conv, conv.weight.T.contiguous())

    def get_output_shape(self, x: Tensor) -> tuple[int, int, int, int]:
        return self.conv.get_output_shape(x)


@dataclass(frozen=True)
class GroupConvParams:
    """A convolution with several groups, as dense convolutions on windows of channels.

    A window holds whole groups, and its weight is block-diagonal. The window `i` writes the `out_step` channels from
    `i * out_step`. It reads `conv.in_channels` channels from `i * in_step`, or the last ones if there are too few.
    """

    conv: ConvParams
    in_step: int
    out_step: int

    @classmethod
    def from_conv(cls, conv: ConvParams, group_count: int) -> Self:
        """`conv.in_channels` is that of one group."""
        group_in, group_out, device = conv.in_channels, conv.out_channels // group_count, conv.weight.device
        aligned_count = CHANNEL_ALIGNMENT // math.gcd(CHANNEL_ALIGNMENT, group_in, group_out)
        merged_count = min(
            group_count, aligned_count * max(1, WINDOW_SIZE // max(group_in, group_out) // aligned_count)
        )
        in_step, in_channels = merged_count * group_in, group_count * group_in
        window_size = min(in_channels, ceil_div(in_step, WINDOW_SIZE) * WINDOW_SIZE)
        groups = torch.arange(conv.out_channels, device=device) // group_out
        window_starts = (groups // merged_count * in_step).clamp(max=in_channels - window_size)
        columns = (groups * group_in - window_starts)[:, None, None] + torch.arange(group_in, device=device)
        by_tap = conv.weight.unflatten(1, (-1, group_in))
        weight = by_tap.new_zeros(*by_tap.shape[:2], window_size).scatter_(2, columns.expand_as(by_tap), by_tap)
        return cls(replace(conv, weight=weight.flatten(1)), in_step, merged_count * group_out)

    @cached_property
    def fp16_operand_weight(self) -> Tensor:
        """The weight in FP16, which holds INT8 values exactly, in the channel order of `vectors_to_operand`.

        The host computes it, because a kernel may read weights before its PDL wait.
        """
        weight = self.conv.weight
        return replace(self.conv, weight=weight.cpu().half()).operand_order_weight.to(weight.device)

    def get_output_shape(self, x: Tensor) -> tuple[int, int, int, int]:
        return self.conv.get_output_shape(x)


@dataclass(frozen=True)
class TransposedConvParams:
    """A transposed convolution, as a convolution that computes a `stride` x `stride` block of pixels as channels."""

    conv: ConvParams  # Its output channels are ordered by row in the block, column in the block, and channel.
    stride: int
    crop: Size  # The rows and columns before the output's first pixel.
    size_offset: Size  # The output's size, less `stride` times the input's.

    @classmethod
    def from_conv(cls, conv: ConvParams, output_padding: Size) -> Self:
        """`conv.geometry` has the transposed convolution's attributes, with a dilation of 1."""
        kernel_h, kernel_w, stride, _, top, left, bottom, right = conv.geometry
        taps_h, taps_w = ceil_div(kernel_h, stride), ceil_div(kernel_w, stride)
        weight = conv.weight.unflatten(1, (kernel_h, kernel_w, -1))
        weight = functional.pad(weight, (0, 0, 0, -kernel_w % stride, 0, -kernel_h % stride))
        weight = weight.reshape(len(weight), taps_h, stride, taps_w, stride, -1).flip(1, 3).permute(2, 4, 0, 1, 3, 5)
        extent_h, extent_w = kernel_h - bottom + output_padding[0], kernel_w - right + output_padding[1]
        pads = taps_h - 1, taps_w - 1, max(0, extent_h - 1) // stride, max(0, extent_w - 1) // stride
        blocks = replace(
            conv, weight=weight.flatten(3).flatten(0, 2).contiguous(), bias_scale=conv.bias_scale.repeat(1, stride**2),
            geometry=ConvGeometry(taps_h, taps_w, 1, 1, *pads),
        )  # fmt: skip
        return cls(blocks, stride, (top, left), (extent_h - top - stride, extent_w - left - stride))

    def get_output_shape(self, x: Tensor) -> tuple[int, int, int, int]:
        height, width = (
            self.stride * size + offset for size, offset in zip(x.shape[2:], self.size_offset, strict=True)
        )
        return len(x), self.conv.out_channels // self.stride**2, height, width


type VariantParams = DepthwiseParams | GroupConvParams | TransposedConvParams
