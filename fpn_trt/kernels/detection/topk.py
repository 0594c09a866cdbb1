"""The exact top k of each pyramid level, without sorting the level.

A level's scores are partitioned into a few thousand strided groups, and a first pass reduces each group to its maximum
key. If k of those maxima reach a lower bound, then so does every key of the top k, and few others do. A second pass
therefore collects slightly more than k keys, and only those are sorted. The group count is odd, so that one
high-scoring class or anchor is distributed over all groups.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.copy import allocate_filled
from fpn_trt.kernels.detection.sort_keys import (
    EMPTY_KEY,
    INT32_MAX,
    CandidateLists,
    append_keys,
    pack_key,
    sort_lists,
    unpack_score,
)
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.pyramid import Pyramid, select_feature_map
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

MAX_EXTRA_GROUPS = 64  # The search for the lower bound stops once at most k + MAX_EXTRA_GROUPS groups reach it.
SCAN_BLOCK_N = 256
MAX_BISECTED_LOGIT, MAX_BISECTION_STEPS = tl.constexpr(16.0), tl.constexpr(12)


@triton.jit(do_not_specialize=["capacity"])
def _topk_scan_kernel(
    logits_ptrs: tl.tuple, centerness_ptrs: tl.tuple, group_max_ptr: tl.tensor, bounds_ptr: tl.tensor,
    enabled_ptr: tl.tensor, out_keys_ptr: tl.tensor, out_counts_ptr: tl.tensor,
    heights: tl.tuple, widths: tl.tuple, score_thresh: tl.float32, logit_thresh: tl.float32, capacity: tl.int32,
    APPLY_SIGMOID: tl.constexpr, C: tl.constexpr, NUM_CLASSES: tl.constexpr, NUM_GROUPS: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr, CENTERNESS_PIXEL_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Scan one tile of a level's scores, viewed as a matrix with one column per group.

    If `bounds_ptr` is None, update each group's maximum key. Otherwise append the keys that reach the level's bound.
    """
    pid_m, pid_n, list_index = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    level, batch_index = list_index % len(logits_ptrs), list_index // len(logits_ptrs)
    logits_ptr, height, width = select_feature_map(logits_ptrs, heights, widths, level, batch_index, PIXEL_STRIDE)
    score_count = height * width * C
    pdl_wait_and_trigger(USE_PDL)
    if enabled_ptr is not None:
        score_count *= tl.load(enabled_ptr + batch_index)
    if pid_m * BLOCK_M * NUM_GROUPS + pid_n * BLOCK_N < score_count:
        offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        index = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None] * NUM_GROUPS + offs_n[None, :]
        valid = (index < score_count) & (offs_n < NUM_GROUPS)[None, :]
        pixel = (index.to(tl.uint32) // C).to(tl.int32)
        channel = index - pixel * C
        scores = tl.load(logits_ptr + (index + pixel * (PIXEL_STRIDE - C)), mask=valid, other=0).to(tl.float32)
        if APPLY_SIGMOID:
            # Most tiles have no logit above the threshold, and this test is far cheaper than the sigmoid.
            if tl.max((valid & (scores > logit_thresh)).to(tl.int32)) == 0:
                return
            scores = tl.sigmoid(scores)
            if centerness_ptrs is not None:
                centerness_ptr, _, _ = select_feature_map(
                    centerness_ptrs, heights, widths, level, batch_index, CENTERNESS_PIXEL_STRIDE
                )
                ptrs = centerness_ptr + pixel * CENTERNESS_PIXEL_STRIDE + channel // NUM_CLASSES
                scores = tl.sqrt(scores * tl.sigmoid(tl.load(ptrs, mask=valid, other=0).to(tl.float32)))
            valid &= scores > score_thresh
        keys = tl.where(valid, pack_key(scores, index), EMPTY_KEY)
        if bounds_ptr is None:
            tile_max = tl.max(keys, axis=0)
            group_max_ptrs = group_max_ptr + list_index * NUM_GROUPS + offs_n
            tl.atomic_max(group_max_ptrs, tile_max, mask=tile_max > EMPTY_KEY, sem="relaxed")
        else:
            keys = tl.reshape(keys, [BLOCK_M * BLOCK_N])
            list_ptr = out_keys_ptr + list_index.to(tl.int64) * capacity
            append_keys(list_ptr, out_counts_ptr + list_index, keys, keys >= tl.load(bounds_ptr + list_index))


@triton.jit(do_not_specialize=["k"])
def _topk_bound_kernel(
    group_max_ptr: tl.tensor, bounds_ptr: tl.tensor, out_counts_ptr: tl.tensor,
    k: tl.int32,
    NUM_GROUPS: tl.constexpr, MAX_EXTRA_GROUPS: tl.constexpr, BISECT_LOGITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Find one list's lower bound by binary search from the most significant bit, and zero its output count.

    `BISECT_LOGITS` first bisects the usual range of logits in FP32, which takes fewer and cheaper steps, but cannot
    separate ties. Invariant: at least k group maxima reach `bound`, or `bound` is the lowest valid key.
    """
    list_index, offs = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    pdl_wait_and_trigger(USE_PDL)
    tl.store(out_counts_ptr + list_index, 0)
    group_max = tl.load(group_max_ptr + list_index * NUM_GROUPS + offs, mask=offs < NUM_GROUPS, other=EMPTY_KEY)
    bound = tl.full([], EMPTY_KEY + 1, tl.int64)
    count = tl.sum((group_max >= bound).to(tl.int32))
    if BISECT_LOGITS:
        scores = tl.where(group_max >= bound, unpack_score(group_max), float("-inf"))
        scores = tl.where(scores != scores, float("inf"), scores)
        low, high, step_count = -MAX_BISECTED_LOGIT, MAX_BISECTED_LOGIT, 0
        while (count > k + MAX_EXTRA_GROUPS) & (step_count < MAX_BISECTION_STEPS):
            middle = 0.5 * (low + high)
            middle_count = tl.sum((scores >= middle).to(tl.int32))
            low, high = tl.where(middle_count >= k, middle, low), tl.where(middle_count >= k, high, middle)
            count = tl.where(middle_count >= k, middle_count, count)
            bound = tl.where(middle_count >= k, pack_key(middle, tl.full([], INT32_MAX, tl.int32)), bound)
            step_count += 1
    step = tl.full([], 2**62, tl.int64)
    if count > k + MAX_EXTRA_GROUPS:
        nonnegative_count = tl.sum((group_max >= 0).to(tl.int32))
        bound = tl.where(nonnegative_count >= k, 0, tl.full([], EMPTY_KEY + 1, tl.int64))
        count = tl.where(nonnegative_count >= k, nonnegative_count, count)
    while (count > k + MAX_EXTRA_GROUPS) & (step > 0):
        trial_count = tl.sum((group_max >= bound + step).to(tl.int32))
        bound = tl.where(trial_count >= k, bound + step, bound)
        count = tl.where(trial_count >= k, trial_count, count)
        step >>= 1
    tl.store(bounds_ptr + list_index, bound)


def select_top_k(
    workspace: Workspace, logits: Pyramid, k: int, *, num_classes: int = 1, score_thresh: float | None = None,
    centerness: Pyramid | None = None, enabled: Tensor | None = None,
) -> CandidateLists:  # fmt: skip
    """Return one sorted list for each image and level, whose keys index that level's flattened (H, W, C) scores.

    If `score_thresh` is None, the scores are the logits. Otherwise they are the sigmoids above `score_thresh`, combined
    with any `centerness` by a geometric mean, as in FCOS. `enabled` has an int32 flag, 0 or 1, for each image: the
    lists of a disabled one are empty.
    """
    list_count, max_score_count = logits.batch_size * len(logits), logits.max_pixel_count * logits.channels
    bound_block_size = min(16384, triton.next_power_of_2(max(k, 64) * (4 if logits.channels < 64 else 16)))
    group_count = bound_block_size - 3
    group_size, block_m = ceil_div(max_score_count, group_count), 4 if logits.channels < 64 else 8
    group_max = allocate_filled(workspace, (list_count, group_count), torch.int64, EMPTY_KEY.value)
    bounds = workspace.empty((list_count,), torch.int64)
    capacity = min(max_score_count, (k + MAX_EXTRA_GROUPS) * group_size)
    candidates = CandidateLists.allocate(workspace, list_count, capacity)
    min_probability = min((score_thresh or 0) ** (2 if centerness else 1), 0.999)  # Of the class alone.
    logit_thresh = math.log(min_probability / (1 - min_probability)) - 0.01 if min_probability else -math.inf

    def launch_scan(bounds: Tensor | None) -> None:
        grid = ceil_div(group_size, block_m), ceil_div(group_count, SCAN_BLOCK_N), list_count
        workspace.launch(
            _topk_scan_kernel, grid, logits.maps, centerness.maps if centerness else None, group_max, bounds,
            enabled, candidates.keys, candidates.counts,
            heights=logits.heights, widths=logits.widths, score_thresh=float(score_thresh or 0),
            logit_thresh=logit_thresh, capacity=capacity,
            APPLY_SIGMOID=score_thresh is not None, C=logits.channels, NUM_CLASSES=num_classes, NUM_GROUPS=group_count,
            PIXEL_STRIDE=logits.pixel_stride, CENTERNESS_PIXEL_STRIDE=centerness.pixel_stride if centerness else 0,
            BLOCK_M=block_m, BLOCK_N=SCAN_BLOCK_N,
        )  # fmt: skip

    launch_scan(None)
    workspace.launch(
        _topk_bound_kernel, (list_count,), group_max, bounds, candidates.counts,
        k=k, NUM_GROUPS=group_count, MAX_EXTRA_GROUPS=MAX_EXTRA_GROUPS, BISECT_LOGITS=score_thresh is None,
        BLOCK_SIZE=bound_block_size,
        num_warps=8 if bound_block_size <= 4096 else 16,
    )  # fmt: skip
    launch_scan(bounds)
    output = sort_lists(workspace, candidates, k)
    workspace.release(candidates.keys)
    return output
