"""OpenCV's bilinear resize of uint8 images, `INTER_LINEAR`, bit for bit. Its weights are 11-bit fixed point."""

import triton
import triton.language as tl


@triton.jit
def _to_fixed_point(weight: tl.tensor) -> tl.tensor:
    """Return `2048 * weight` as int32, with ties rounded to even: an FP32 sum above 2**23 has no fraction."""
    return (weight * 2048 + 8388608.0).to(tl.int32) - 8388608


@triton.jit
def _compute_taps(
    out_index: tl.tensor, in_size: tl.tensor, out_size: tl.tensor, CLAMP_COORDINATE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the two input pixels of `out_index`, and their weights. OpenCV computes the coordinate in FP64."""
    scale = 1 / (out_size.to(tl.float64) / in_size.to(tl.float64))
    coordinate = ((out_index.to(tl.float64) + 0.5) * scale - 0.5).to(tl.float32)
    if CLAMP_COORDINATE:
        coordinate = tl.minimum(tl.maximum(coordinate, 0), (in_size - 1).to(tl.float32))
    fraction, low = coordinate - tl.floor(coordinate), tl.floor(coordinate).to(tl.int32)
    low, high = tl.maximum(low, 0), tl.minimum(low + 1, in_size - 1)
    return low, high, _to_fixed_point(1 - fraction), _to_fixed_point(fraction)


@triton.jit
def sample_fixed_point(
    channel_ptrs: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor,
    stride_h: tl.tensor, stride_w: tl.tensor, in_h: tl.tensor, in_w: tl.tensor, out_h: tl.tensor, out_w: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the resized bytes at (y, x) as FP32. `channel_ptrs` points to the channels of the image's first pixel."""
    y0, y1, weight_y0, weight_y1 = _compute_taps(y, in_h, out_h, False)
    x0, x1, weight_x0, weight_x1 = _compute_taps(x, in_w, out_w, True)
    row0_ptrs, row1_ptrs = channel_ptrs + y0.to(tl.int64) * stride_h, channel_ptrs + y1.to(tl.int64) * stride_h
    row0 = weight_x0 * tl.load(row0_ptrs + x0 * stride_w, mask=mask, other=0).to(tl.int32)
    row0 += weight_x1 * tl.load(row0_ptrs + x1 * stride_w, mask=mask, other=0).to(tl.int32)
    row1 = weight_x0 * tl.load(row1_ptrs + x0 * stride_w, mask=mask, other=0).to(tl.int32)
    row1 += weight_x1 * tl.load(row1_ptrs + x1 * stride_w, mask=mask, other=0).to(tl.int32)
    return (((weight_y0 * (row0 >> 4) >> 16) + (weight_y1 * (row1 >> 4) >> 16) + 2) >> 2).to(tl.float32)
