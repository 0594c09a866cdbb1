"""Decode each keypoint: the argmax of its heatmap after a bicubic resize to its box.

The resize is two matrix products, row_weights @ heatmap @ column_weights. One program per keypoint computes the resized
heatmap tile by tile on the tensor cores and keeps only the running maximum, so even a box as large as the image needs
no intermediate buffer. In a large box, it skips the tiles that cannot hold the maximum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.detection.box_io import load_box
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import BatchedDetections

FILTER_RADIUS = tl.constexpr(2)  # The bicubic filter reads this far outside the heatmap, whose edge is replicated.
# The negative weights of one resized pixel sum to at most (1.375^2 - 1) / 2 = 0.4453. The rest covers rounding errors.
MAX_OVERSHOOT = tl.constexpr(0.45)


@triton.jit
def _compute_bicubic_weights(
    out_index: tl.tensor, in_index: tl.tensor, out_size: tl.tensor, IN_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the weight of input pixel `in_index` in output pixel `out_index`, by Keys's kernel with a = -0.75."""
    d = tl.abs(IN_SIZE / out_size * (out_index + 0.5) - 0.5 - in_index)
    return tl.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, tl.where(d < 2, ((-0.75 * d + 3.75) * d - 6) * d + 3, 0))


@triton.jit
def _split_fp16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split FP32 `x` into a high and a low FP16 term, whose sum has nearly FP32 precision."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _dot_split_fp16(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Return the FP32 matrix product of two results of `_split_fp16`, omitting the low x low term."""
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])))


@triton.jit
def _compute_support_range(
    is_peak: tl.tensor, offs_k: tl.tensor, ratio: tl.tensor, out_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a half-open range of resized pixels that includes each one whose filter reads a pixel of `is_peak`."""
    first, last = tl.min(tl.where(is_peak, offs_k, 2**16)), tl.max(tl.where(is_peak, offs_k, -(2**16)))
    start, end = (first + 0.5 - FILTER_RADIUS) * ratio - 1, (last + 0.5 + FILTER_RADIUS) * ratio + 1
    return tl.minimum(tl.maximum(start, 0), out_size).to(tl.int32), tl.minimum(end, out_size)


@triton.jit
def _find_search_region(
    heatmap: tl.tensor, offs_k: tl.tensor, out_h: tl.tensor, out_w: tl.tensor, HEATMAP_SIZE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the top, bottom, left and right of a region of the resized `heatmap` that holds all of its maxima.

    The resized pixel nearest to the heatmap's peak gives a lower bound on the maximum. A resized pixel can reach that
    bound only if its filter reads a value above a threshold, since its overshoot is limited.
    """
    offs_y, offs_x, ratio_y, ratio_x = offs_k[:, None], offs_k[None, :], out_h / HEATMAP_SIZE, out_w / HEATMAP_SIZE
    flat_index = (offs_y + FILTER_RADIUS) * heatmap.shape[1] + offs_x + FILTER_RADIUS
    peak = tl.min(tl.where(heatmap == tl.max(heatmap), flat_index, 2**30))
    y = tl.floor((peak // heatmap.shape[1] - FILTER_RADIUS + 0.5) * ratio_y)
    x = tl.floor((peak % heatmap.shape[1] - FILTER_RADIUS + 0.5) * ratio_x)
    weights_y = _compute_bicubic_weights(tl.minimum(tl.maximum(y, 0), out_h - 1), offs_y, out_h, HEATMAP_SIZE)
    weights_x = _compute_bicubic_weights(tl.minimum(tl.maximum(x, 0), out_w - 1), offs_x, out_w, HEATMAP_SIZE)
    lower_bound = tl.sum(heatmap * weights_y * weights_x) - 0.1  # A margin for rounding, with values up to 1024.
    is_below = heatmap < (lower_bound + MAX_OVERSHOOT * tl.min(heatmap)) / (1 + MAX_OVERSHOOT)  # False for NaN.
    is_peak = 1 - is_below.to(tl.int32)
    top, bottom = _compute_support_range(tl.max(is_peak, axis=1) > 0, offs_k, ratio_y, out_h)
    left, right = _compute_support_range(tl.max(is_peak, axis=0) > 0, offs_k, ratio_x, out_w)
    return top, bottom, left, right


@triton.jit
def _decode_keypoints_kernel(
    heatmaps_ptr: tl.tensor, boxes_ptr: tl.tensor, counts_ptr: tl.tensor, image_info_ptr: tl.tensor,
    out_keypoints_ptr: tl.tensor, out_scores_ptr: tl.tensor,
    NUM_ROIS: tl.constexpr, NUM_KEYPOINTS: tl.constexpr, HEATMAP_SIZE: tl.constexpr, APPLY_SOFTMAX: tl.constexpr,
    TILE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Decode one keypoint. The padded heatmap is one (BLOCK_K, BLOCK_K) tile, and ties go to the lowest flat index."""
    pid = tl.program_id(0)
    roi = pid // NUM_KEYPOINTS
    batch_index = roi // NUM_ROIS
    pdl_wait_and_trigger(USE_PDL)
    x1, y1, x2, y2 = load_box(boxes_ptr + roi * 4, roi % NUM_ROIS < tl.load(counts_ptr + batch_index))
    box_w, box_h = tl.maximum(x2 - x1, 1), tl.maximum(y2 - y1, 1)
    out_w, out_h = tl.ceil(box_w), tl.ceil(box_h)
    offs_k, offs_tile = tl.arange(0, BLOCK_K) - FILTER_RADIUS, tl.arange(0, TILE_SIZE)
    clamped_k = tl.minimum(tl.maximum(offs_k, 0), HEATMAP_SIZE - 1)
    heatmap_ptr = heatmaps_ptr + pid * HEATMAP_SIZE * HEATMAP_SIZE
    heatmap = tl.load(heatmap_ptr + clamped_k[:, None] * HEATMAP_SIZE + clamped_k[None, :]).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(heatmap)), 1e-30) / 1024  # Brings a heatmap of any magnitude into FP16's range.
    start_y, end_y, left, end_x = 0, out_h, 0, out_w
    if out_h * out_w > 2 * TILE_SIZE * TILE_SIZE:
        start_y, end_y, left, end_x = _find_search_region(heatmap / scale, offs_k, out_h, out_w, HEATMAP_SIZE)
    split_heatmap = _split_fp16(heatmap / scale)
    running_max = tl.full([TILE_SIZE, TILE_SIZE], float("-inf"), tl.float32)
    max_tile_offset = tl.zeros([TILE_SIZE, TILE_SIZE], tl.int32)
    while start_y < end_y:
        y = start_y + offs_tile[:, None]
        row_weights = _split_fp16(_compute_bicubic_weights(y, offs_k[None, :], out_h, HEATMAP_SIZE))
        resized_rows = _split_fp16(_dot_split_fp16(row_weights, split_heatmap))
        start_x = left
        while start_x < end_x:
            x = start_x + offs_tile[None, :]
            column_weights = _split_fp16(_compute_bicubic_weights(x, offs_k[:, None], out_w, HEATMAP_SIZE))
            values = _dot_split_fp16(resized_rows, column_weights)
            is_greater = (values > running_max) & (y < out_h) & (x < out_w)
            running_max = tl.where(is_greater, values, running_max)
            max_tile_offset = tl.where(is_greater, start_y * out_w.to(tl.int32) + start_x, max_tile_offset)
            start_x += TILE_SIZE
        start_y += TILE_SIZE
    score = tl.max(running_max)
    flat_index = max_tile_offset + offs_tile[:, None] * out_w.to(tl.int32) + offs_tile[None, :]
    argmax = tl.min(tl.where(running_max == score, flat_index, 0x7FFFFFFF))
    score *= scale
    column, row = argmax % out_w.to(tl.int32), argmax // out_w.to(tl.int32)
    keypoint_ptr = out_keypoints_ptr + pid * 3
    tl.store(keypoint_ptr, ((column + 0.5) * (box_w / out_w) + x1) * tl.load(image_info_ptr + batch_index * 4 + 3))
    tl.store(keypoint_ptr + 1, ((row + 0.5) * (box_h / out_h) + y1) * tl.load(image_info_ptr + batch_index * 4 + 2))
    tl.store(keypoint_ptr + 2, 1.0)
    if APPLY_SOFTMAX:
        in_bounds = (offs_k == clamped_k)[:, None] & (offs_k == clamped_k)[None, :]
        score = 1 / tl.sum(tl.where(in_bounds, tl.exp(heatmap - score), 0))
    tl.store(out_scores_ptr + pid, score)


def decode_keypoints(
    workspace: Workspace, heatmaps: Tensor, detections: BatchedDetections, image_info: Tensor, *, apply_softmax: bool
) -> tuple[Tensor, Tensor]:
    """Return (batch, rois, keypoints, 3) keypoints in the original image, and their (batch, rois, keypoints) scores.

    `heatmaps` is (batch * rois, keypoints, S, S). A score is the maximum of the resized heatmap. With `apply_softmax`,
    it is the exponential of that maximum divided by the sum of the exponentials of the S x S heatmap.
    """
    batch_size, roi_count = detections.scores.shape
    _, keypoint_count, heatmap_size, _ = heatmaps.shape
    keypoints = workspace.empty((batch_size, roi_count, keypoint_count, 3), torch.float32)
    scores = workspace.empty((batch_size, roi_count, keypoint_count), torch.float32)
    block_k = max(16, triton.next_power_of_2(heatmap_size + 2 * FILTER_RADIUS.value))
    large_tile_fits_shared_memory = workspace.device_info.supports_tensor_cores and block_k <= 64
    workspace.launch(
        _decode_keypoints_kernel, (scores.numel(),), heatmaps.contiguous(), detections.boxes, detections.counts,
        image_info, keypoints, scores,
        NUM_ROIS=roi_count, NUM_KEYPOINTS=keypoint_count, HEATMAP_SIZE=heatmap_size, APPLY_SOFTMAX=apply_softmax,
        TILE_SIZE=64 if large_tile_fits_shared_memory else 16, BLOCK_K=block_k,
        num_warps=4,
    )  # fmt: skip
    return keypoints, scores
