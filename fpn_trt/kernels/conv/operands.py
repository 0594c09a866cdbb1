"""The operands of one convolution launch, which the portable kernel and the Hopper kernel share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fpn_trt.kernels.conv.params import BottleneckParams, ConvParams
from fpn_trt.kernels.launch.grouped import pack_sizes


class TileRange(NamedTuple):
    """The row tiles that one launch computes. They are numbered over all maps, and none spans two maps."""

    map_offsets: Sequence[int]  # The first tile of each map.
    first: int
    count: int  # type: ignore[assignment]
    reverse_order: int


class BottleneckOperands(NamedTuple):
    """A fused bottleneck and its channels-last maps."""

    params: BottleneckParams
    x: Tensor  # The 3x3's input.
    residual: Tensor  # The block's input, which may alias `output`.
    output: Tensor
    next_output: Tensor | None  # Of `params.next_reduce`.


class ConvOperands(NamedTuple):
    """Convolutions of one signature, each with its input and output. All maps are channels-last, with one batch size.

    A single convolution may add `residual`, which may alias its output. With `upsample_residual` that is first resized
    to the output's size, and with `downsample` it first goes through that 1x1 convolution. `predictors` are FP16 1x1
    convolutions to 16 or 32 channels, one after each of `convs`: `outputs` are theirs, and the maps between are never
    stored. With `out_nchw`, `outputs` are contiguous NCHW tensors of any float type.
    """

    convs: Sequence[ConvParams]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    residual: Tensor | None = None
    upsample_residual: bool = False
    downsample: ConvParams | None = None
    predictors: Sequence[ConvParams] = ()
    out_nchw: bool = False

    def get_common_arguments(self, tiles: TileRange) -> dict[str, Any]:
        """Return the arguments that both kernels take."""
        residual_h, residual_w = (0, 0) if self.residual is None else self.residual.shape[2:]
        return {
            "bias_scale_ptrs": tuple(conv.bias_scale for conv in self.convs),
            "residual_ptr": self.residual,
            "downsample_bias_scale_ptr": self.downsample and self.downsample.bias_scale,
            "predictor_w_ptrs": tuple(conv.weight for conv in self.predictors) or None,
            "predictor_bias_ptrs": tuple(conv.bias_scale for conv in self.predictors) or None,
            "tile_offsets": pack_sizes(tiles.map_offsets),
            "out_heights": pack_sizes(output.shape[2] for output in self.outputs),
            "out_widths": pack_sizes(output.shape[3] for output in self.outputs),
            "batch_size": self.inputs[0].shape[0],
            "residual_h": residual_h,
            "residual_w": residual_w,
            "residual_scale": self.convs[0].residual_scale,
            "first_tile": tiles.first,
            "reverse_order": tiles.reverse_order,
            "ACTIVATE_FIRST": self.convs[0].activates_before_residual,
            **self.convs[0].activation_arguments,
        }
