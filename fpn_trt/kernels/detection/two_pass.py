"""Decide on the device which images need a second pass with a larger top k, and merge the results of both passes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.detection.sort_keys import CandidateLists, unpack_score
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import BatchedDetections
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_SIZE = 1024


@triton.jit
def _find_incomplete_kernel(
    keys_ptr: tl.tensor, key_counts_ptr: tl.tensor, scores_ptr: tl.tensor, counts_ptr: tl.tensor, out_ptr: tl.tensor,
    K: tl.constexpr, NUM_LEVELS: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    batch_index, level = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_LEVELS)
    list_index = batch_index * NUM_LEVELS + level
    pdl_wait_and_trigger(USE_PDL)
    is_truncated = tl.load(key_counts_ptr + list_index, mask=level < NUM_LEVELS, other=0) == K
    lowest_scores = unpack_score(tl.load(keys_ptr + list_index * K + K - 1, mask=is_truncated, other=0))
    last_score = tl.load(scores_ptr + batch_index * LIMIT + LIMIT - 1)
    last_score = tl.where(tl.load(counts_ptr + batch_index) == LIMIT, last_score, float("-inf"))
    tl.store(out_ptr + batch_index, tl.max((is_truncated & (lowest_scores >= last_score)).to(tl.int32)))


def find_incomplete_images(workspace: Workspace, top_k: CandidateLists, detections: BatchedDetections) -> Tensor:
    """Return an int32 flag for each image, which is zero only if a longer `top_k` gives the same `detections`.

    That holds if no level's list is full, or if `detections` is full and its last score exceeds each full list's.
    """
    batch_size, limit = detections.scores.shape
    level_count, flags = len(top_k) // batch_size, workspace.empty((batch_size,), torch.int32)
    workspace.launch(
        _find_incomplete_kernel, (batch_size,), top_k.keys, top_k.counts, detections.scores, detections.counts, flags,
        K=top_k.capacity, NUM_LEVELS=level_count, LIMIT=limit, BLOCK_LEVELS=max(2, triton.next_power_of_2(level_count)),
        num_warps=1,
    )  # fmt: skip
    return flags


@triton.jit
def _overwrite_detections_kernel(
    target_ptrs: tl.tuple, source_ptrs: tl.tuple, enabled_ptr: tl.tensor,
    ELEMENTS_PER_IMAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    offs, batch_index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), tl.program_id(1).to(tl.int64)
    pdl_wait_and_trigger(USE_PDL)
    if tl.load(enabled_ptr + batch_index) != 0:
        for i in tl.static_range(len(target_ptrs)):
            field_offs, mask = batch_index * ELEMENTS_PER_IMAGE[i] + offs, offs < ELEMENTS_PER_IMAGE[i]
            tl.store(target_ptrs[i] + field_offs, tl.load(source_ptrs[i] + field_offs, mask=mask), mask=mask)


def overwrite_detections(
    workspace: Workspace, target: BatchedDetections, source: BatchedDetections, enabled: Tensor
) -> None:
    """Copy each field of `source` to `target`, for the images whose flag in the int32 `enabled` is not zero."""
    element_counts = tuple(field.shape[1:].numel() for field in target)
    grid = ceil_div(max(element_counts), BLOCK_SIZE), len(enabled)
    workspace.launch(
        _overwrite_detections_kernel, grid, tuple(target), tuple(source), enabled,
        ELEMENTS_PER_IMAGE=element_counts, BLOCK_SIZE=BLOCK_SIZE,
    )  # fmt: skip
