"""Rank the keys that NMS kept, and gather their boxes into each image's detections."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.detection.box_decode import BoxCandidates
from fpn_trt.kernels.detection.box_io import load_box, store_box
from fpn_trt.kernels.detection.sort_keys import (
    EMPTY_KEY,
    RANK_BLOCK_M,
    CandidateLists,
    compute_ranks,
    get_programs_per_list,
    unpack_index,
    unpack_score,
)
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import BatchedDetections
from fpn_trt.utils.arithmetic import ceil_div

GATHER_BLOCK_N = 1024


@triton.jit
def _nms_gather_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, boxes_ptr: tl.tensor, labels_ptr: tl.tensor, image_info_ptr: tl.tensor,
    out_boxes_ptr: tl.tensor, out_original_boxes_ptr: tl.tensor, out_scores_ptr: tl.tensor, out_labels_ptr: tl.tensor,
    out_proposal_indices_ptr: tl.tensor, out_counts_ptr: tl.tensor,
    CAPACITY: tl.constexpr, LIMIT: tl.constexpr, NUM_SLOTS: tl.constexpr, SLOTS_PER_PROPOSAL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rank one image's kept keys, and gather the first `LIMIT` into the outputs. Rows from its count on are zeroed."""
    batch_index = tl.program_id(0).to(tl.int64)
    pdl_wait_and_trigger(USE_PDL)
    keys_ptr += batch_index * CAPACITY
    count = tl.load(counts_ptr + batch_index)
    scale_y, scale_x = tl.load(image_info_ptr + batch_index * 4 + 2), tl.load(image_info_ptr + batch_index * 4 + 3)
    if tl.program_id(1) == 0:
        tl.store(out_counts_ptr + batch_index, tl.minimum(count, LIMIT))
    start_m = tl.program_id(1) * BLOCK_M
    while start_m < tl.maximum(count, LIMIT):
        offs_m = start_m + tl.arange(0, BLOCK_M)
        valid = offs_m < count
        keys = tl.load(keys_ptr + offs_m, mask=valid, other=EMPTY_KEY)
        slot = tl.where(valid, unpack_index(keys), 0)
        x1, y1, x2, y2 = load_box(boxes_ptr + (batch_index * NUM_SLOTS + slot) * 4, valid)
        labels = tl.load(labels_ptr + batch_index * NUM_SLOTS + slot, mask=valid, other=0)
        # The ranks come last, so that computing them hides the latency of the loads above.
        ranks = tl.where(valid, compute_ranks(keys_ptr, count, keys, LIMIT, BLOCK_N), offs_m)
        row, store_mask = batch_index * LIMIT + ranks, ranks < LIMIT
        store_box(out_boxes_ptr + row * 4, x1, y1, x2, y2, store_mask)
        store_box(out_original_boxes_ptr + row * 4, x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y, store_mask)
        tl.store(out_scores_ptr + row, tl.where(valid, unpack_score(keys), 0), mask=store_mask)
        tl.store(out_labels_ptr + row, labels, mask=store_mask)
        tl.store(out_proposal_indices_ptr + row, slot // SLOTS_PER_PROPOSAL, mask=store_mask)
        start_m += tl.num_programs(1) * BLOCK_M


def gather_detections(
    workspace: Workspace, kept: CandidateLists, candidates: BoxCandidates, image_info: Tensor, limit: int
) -> BatchedDetections:
    """Return the `limit` highest-scoring `candidates` that `kept`, with one unsorted list per image, refers to."""
    batch_size = len(kept)
    boxes, original_boxes = (workspace.empty((batch_size, limit, 4), torch.float32) for _ in range(2))
    scores = workspace.empty((batch_size, limit), torch.float32)
    labels, proposal_indices = (workspace.empty((batch_size, limit), torch.int64) for _ in range(2))
    output = BatchedDetections(
        boxes, original_boxes, scores, labels, proposal_indices, workspace.empty((batch_size,), torch.int32)
    )
    grid = batch_size, get_programs_per_list(workspace, batch_size, ceil_div(kept.capacity, RANK_BLOCK_M))
    workspace.launch(
        _nms_gather_kernel, grid, kept.keys, kept.counts, candidates.boxes, candidates.labels, image_info, *output,
        CAPACITY=kept.capacity, LIMIT=limit, NUM_SLOTS=candidates.boxes.shape[1],
        SLOTS_PER_PROPOSAL=candidates.slots_per_proposal,
        BLOCK_M=RANK_BLOCK_M, BLOCK_N=GATHER_BLOCK_N,
    )  # fmt: skip
    return output
