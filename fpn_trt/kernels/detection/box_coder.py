"""Load regression outputs and apply them to boxes, in FP32, inside a kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from fpn_trt.kernels.detection.box_io import load_box


class BoxCoderParams(NamedTuple):
    """The constants of a `BoxCoding`."""

    kind: str
    weight_x: float
    weight_y: float
    weight_w: float
    weight_h: float
    min_log_size: float | None
    max_log_size: float
    clip: bool
    min_size: float


@triton.jit
def _load_expectation(
    ptrs: tl.tensor, scale: tl.tensor, valid: tl.tensor, NUM_BINS: tl.constexpr, BLOCK_BINS: tl.constexpr
) -> tl.tensor:
    """Return the expected index under the softmax of `scale` times the `NUM_BINS` logits at each of `ptrs`."""
    offs = tl.arange(0, BLOCK_BINS)[None, :]
    logits = tl.load(ptrs[:, None] + offs, mask=valid[:, None] & (offs < NUM_BINS), other=0).to(tl.float32)
    logits = tl.where(offs < NUM_BINS, logits * scale, float("-inf"))
    numerator = tl.exp(logits - tl.max(logits, axis=1)[:, None])
    return tl.sum(numerator * offs, axis=1) / tl.sum(numerator, axis=1)


@triton.jit
def load_anchor_deltas(
    ptrs: tl.tensor, level: tl.tensor, valid: tl.tensor,
    DELTA_SCALES: tl.constexpr, NUM_LEVELS: tl.constexpr, NUM_BINS: tl.constexpr, BLOCK_BINS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return four deltas from the `4 * NUM_BINS` outputs at each of `ptrs`, which any `DELTA_SCALES[level]` scales."""
    scale = 1.0
    if DELTA_SCALES is not None:
        for i in tl.static_range(NUM_LEVELS):
            scale = tl.where(level == i, DELTA_SCALES[i], scale)
    if NUM_BINS > 1:
        dx = _load_expectation(ptrs, scale, valid, NUM_BINS, BLOCK_BINS)
        dy = _load_expectation(ptrs + NUM_BINS, scale, valid, NUM_BINS, BLOCK_BINS)
        dw = _load_expectation(ptrs + 2 * NUM_BINS, scale, valid, NUM_BINS, BLOCK_BINS)
        dh = _load_expectation(ptrs + 3 * NUM_BINS, scale, valid, NUM_BINS, BLOCK_BINS)
    else:
        dx, dy, dw, dh = load_box(ptrs, valid)
        if DELTA_SCALES is not None:
            dx, dy, dw, dh = dx * scale, dy * scale, dw * scale, dh * scale
    return dx, dy, dw, dh


@triton.jit
def _decode_axis(
    low: tl.tensor, high: tl.tensor, delta_0: tl.tensor, delta_1: tl.tensor, image_size: tl.tensor,
    CENTER_WEIGHT: tl.constexpr, SIZE_WEIGHT: tl.constexpr, CODER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Apply two deltas to the interval [low, high]: a center offset and a log size, or two edge distances."""
    KIND: tl.constexpr = CODER[0]
    MIN_LOG_SIZE: tl.constexpr = CODER[5]
    MAX_LOG_SIZE: tl.constexpr = CODER[6]
    CLIP: tl.constexpr = CODER[7]
    # `tl.minimum` and `tl.maximum` would turn NaN into a valid coordinate, so this clamps with comparisons.
    size = high - low
    center = low + 0.5 * size
    if KIND == "distances":
        low, high = center - tl.where(delta_0 < 0, 0, delta_0) * size, center + tl.where(delta_1 < 0, 0, delta_1) * size
    elif KIND == "signed distances":
        low, high = center - delta_0 * size, center + delta_1 * size
    elif KIND == "log distances":
        low, high = center - tl.exp(delta_0) * size, center + tl.exp(delta_1) * size
    else:
        center += delta_0 / CENTER_WEIGHT * size
        log_size = delta_1 / SIZE_WEIGHT
        if MIN_LOG_SIZE is not None:
            log_size = tl.where(log_size < MIN_LOG_SIZE, MIN_LOG_SIZE, log_size)
        half_size = 0.5 * tl.exp(tl.where(log_size > MAX_LOG_SIZE, MAX_LOG_SIZE, log_size)) * size
        low, high = center - half_size, center + half_size
    if CLIP:
        low = tl.where(low < 0, 0, tl.where(low > image_size, image_size, low))
        high = tl.where(high < 0, 0, tl.where(high > image_size, image_size, high))
    return low, high


@triton.jit
def decode_box(
    x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor,
    deltas: tl.tuple, image_info_ptr: tl.tensor, valid: tl.tensor,
    CODER: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Apply four `deltas`. Return the coordinates, and `valid` without the boxes below the minimum size.

    `CODER` holds the fields of a `BoxCoderParams`, and `image_info_ptr` points to one image's row.
    """
    MIN_SIZE: tl.constexpr = CODER[8]
    dx, dy, dw, dh = deltas
    x1, x2 = _decode_axis(x1, x2, dx, dw, tl.load(image_info_ptr + 1), CODER[1], CODER[3], CODER)
    y1, y2 = _decode_axis(y1, y2, dy, dh, tl.load(image_info_ptr), CODER[2], CODER[4], CODER)
    return x1, y1, x2, y2, valid & (x2 - x1 >= MIN_SIZE) & (y2 - y1 >= MIN_SIZE)
