"""The steps for `kernels.layers`. Like those in `steps`, they import their kernels when they run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fpn_trt.executors.native.steps import RunContext
from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.layers.params import Expression, OperandLayout, SqueezeExciteParams
from fpn_trt.utils.aliases import Size


class Operand(NamedTuple):
    """A map that a kernel reads in place, through any slice, nearest-neighbor resize and concatenation."""

    source: str | Tensor  # A name or a constant.
    channels: tuple[int, int] | None = None  # The start and the stop of a slice.
    resize: str | Size | None = None  # The name of the resized shape, or the factors of the height and the width.
    first_channel: int | None = None  # See `OperandLayout`.

    @property
    def inputs(self) -> list[str]:
        return [item for item in (self.source, self.resize) if isinstance(item, str)]

    def get_view(self, context: RunContext) -> Tensor:
        """Return the map before any resize, with a channel stride of 1."""
        x = context.values[self.source] if isinstance(self.source, str) else self.source
        x = x[:, slice(*self.channels)] if self.channels else x
        if isinstance(self.resize, str):  # A dimension that is resized to 1 broadcasts its first pixel.
            height, width = (1 if size == 1 else None for size in self.get_size(context, x))
            x = x[:, :, :height, :width]
        x = x if 1 in (x.shape[1], x.stride(1)) else x.contiguous(memory_format=torch.channels_last)
        return x.view(torch.uint8) if x.dtype == torch.bool else x

    def get_size(self, context: RunContext, view: Tensor) -> Sequence[int]:
        """Return the height and the width after any resize."""
        if isinstance(self.resize, str):
            return context.values[self.resize].tolist()[2:]
        return [size * factor for size, factor in zip(view.shape[2:], self.resize or (1, 1), strict=True)]


@dataclass(frozen=True)
class Elementwise:
    """See `kernels.layers.elementwise`."""

    expression: Expression
    operands: tuple[Operand, ...]
    outputs: tuple[str]
    channels: int
    dtype: torch.dtype

    @property
    def inputs(self) -> Sequence[str]:
        return [name for operand in self.operands for name in operand.inputs]

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.layers.elementwise import run_elementwise

        views = [operand.get_view(context) for operand in self.operands]
        shapes = ((len(x), *operand.get_size(context, x)) for operand, x in zip(self.operands, views, strict=True))
        batch_size, height, width = torch.broadcast_shapes(*shapes)
        shape = batch_size, self.channels, height, width
        output = context.allocate_output(self.outputs[0], shape, self.dtype, self._find_alias(context))
        layouts = [OperandLayout(operand.first_channel, operand.resize is not None) for operand in self.operands]
        run_elementwise(context.workspace, self.expression, views, layouts, output)

    def _find_alias(self, context: RunContext) -> str | None:
        """Return a dead input of which each element is read only by the thread that would overwrite it."""
        remapped = {name for operand in self.operands if operand[1:] != (None,) * 3 for name in operand.inputs}
        return next((name for name in self.inputs if name in context.last_uses and name not in remapped), None)


@dataclass(frozen=True)
class LayerNorm:
    """See `kernels.layers.layer_norm`."""

    bias_scale: Tensor
    inputs: tuple[str]
    outputs: tuple[str]
    epsilon: float
    dtype: torch.dtype

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.layers.layer_norm import layer_norm

        x = context.get_feature_map(self.inputs[0])
        output = context.allocate_output(self.outputs[0], x.shape, self.dtype, self.inputs[0])
        layer_norm(context.workspace, x, self.bias_scale, output, epsilon=self.epsilon)


@dataclass(frozen=True)
class SqueezeExcite:
    """See `kernels.layers.squeeze_excite`."""

    params: SqueezeExciteParams
    inputs: tuple[str]
    outputs: tuple[str]
    dtype: torch.dtype

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.layers.squeeze_excite import squeeze_excite

        x = context.get_feature_map(self.inputs[0])
        output = context.allocate_output(self.outputs[0], x.shape, self.dtype, self.inputs[0])
        squeeze_excite(context.workspace, self.params, x, output)


@dataclass(frozen=True)
class Pooling:
    """See `kernels.layers.pooling`."""

    operand: Operand
    outputs: tuple[str]
    geometry: ConvGeometry
    is_max: bool
    count_padding: bool
    ceil_mode: bool

    @property
    def inputs(self) -> Sequence[str]:
        return self.operand.inputs

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.layers.pooling import pool2d

        x, geometry = self.operand.get_view(context), self.geometry
        if self.ceil_mode:  # A window may extend past the padding, but must start before the end of the map.
            geometry = geometry._replace(
                pad_bottom=min(geometry.pad_bottom + geometry.stride, geometry.kernel_h) - 1,
                pad_right=min(geometry.pad_right + geometry.stride, geometry.kernel_w) - 1,
            )
        shape = *x.shape[:2], *geometry.get_output_size(*x.shape[2:])
        output = context.allocate_output(self.outputs[0], shape, x.dtype)
        pool2d(context.workspace, x, output, self.geometry, is_max=self.is_max, count_padding=self.count_padding)


@dataclass(frozen=True)
class SpaceToDepth:
    """See `kernels.layers.pooling.space_to_depth`."""

    inputs: tuple[str]
    outputs: tuple[str]
    patch_size: int

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.layers.pooling import space_to_depth

        batch_size, channels, height, width = (x := context.get_feature_map(self.inputs[0])).shape
        shape = batch_size, channels * self.patch_size**2, height // self.patch_size, width // self.patch_size
        space_to_depth(context.workspace, x, context.allocate_output(self.outputs[0], shape, x.dtype), self.patch_size)
