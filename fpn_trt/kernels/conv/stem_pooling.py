"""The 3x3 max pool and the ReLU that the stem kernels apply to FP16 rows of their convolution."""

import triton
import triton.language as tl

from fpn_trt.kernels.conv.mma_layout import downcast_output


@triton.jit
def get_upper_bound(in_bounds: tl.tensor) -> tl.tensor:
    """Return a bound that clamps padding to at most 0, which the ReLU after the pool ignores. `min` beats `where`."""
    return tl.where(in_bounds, float("inf"), 0.0).to(tl.float16)


@triton.jit
def pool_rows(above: tl.tensor, middle: tl.tensor, below: tl.tensor, column_bound: tl.tensor) -> tl.tensor:
    """Return the maximum of three (columns, channels) tiles."""
    return tl.minimum(tl.maximum(tl.maximum(above, below), middle), column_bound).to(tl.float16)


@triton.jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    """Return each window's left and center columns: the rows r and r + 8 of `tile`, which one thread holds."""
    pairs = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 3, 1)
    return pairs.reshape(tile.shape[0] // 2, tile.shape[1], 2).split()


@triton.jit
def finish_output(maximum: tl.tensor, offset: tl.tensor, multiplier: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the ReLU of each window's `maximum`. An INT8 result is `(value + offset) * multiplier`."""
    output = tl.maximum(maximum, tl.cast(0, tl.float16)).to(tl.float16)
    if tl.int8 == DTYPE:
        output = downcast_output((output.to(tl.float32) + offset) * multiplier, False, tl.int8)
    return output
