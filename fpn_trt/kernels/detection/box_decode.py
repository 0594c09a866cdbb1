"""Decode boxes in FP32: from the top anchors, between the stages of a cascade, and from classified proposals.

`image_info` is (batch, 4): each resized image's height and width, then the original size divided by each of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.copy import allocate_filled
from fpn_trt.kernels.detection.box_coder import BoxCoderParams, decode_box, load_anchor_deltas
from fpn_trt.kernels.detection.box_io import load_box, store_box, store_box_or_zeros
from fpn_trt.kernels.detection.sort_keys import (
    EMPTY_KEY,
    CandidateLists,
    append_keys,
    pack_key,
    unpack_index,
    unpack_score,
)
from fpn_trt.kernels.launch.grouped import pack_sizes, select_size
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.pyramid import Pyramid, select_feature_map
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import BatchedDetections, Size
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_SIZE = 128  # Boxes per program.


@dataclass(frozen=True)
class BoxCandidates:
    """The input of NMS. Each image has the same number of `lists`, whose keys index its slots.

    Unless `is_sorted`, slots that no key refers to are never read.
    """

    lists: CandidateLists
    boxes: Tensor  # (batch, slots, 4).
    labels: Tensor  # (batch, slots).
    is_sorted: bool = False  # If true, the lists and their slots are sorted, and each dropped box has `EMPTY_KEY`.
    has_mixed_labels: bool = False  # If true, one list holds several labels, which must not suppress each other.
    slots_per_proposal: int = 1  # The number of consecutive slots that are decoded from one proposal.


def _allocate_candidates(
    workspace: Workspace, counts: Tensor, batch_size: int, capacity: int
) -> tuple[CandidateLists, Tensor, Tensor]:
    """Return the `lists`, `boxes` and `labels` of a `BoxCandidates`, with one list for each element of `counts`."""
    slot_count = len(counts) // batch_size * capacity
    boxes = workspace.empty((batch_size, slot_count, 4), torch.float32)
    labels = workspace.empty((batch_size, slot_count), torch.int32)
    return CandidateLists(workspace.empty((len(counts), capacity), torch.int64), counts), boxes, labels


def _ensure_contiguous_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@triton.jit
def _decode_anchors_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, deltas_ptrs: tl.tuple, cell_anchors_ptr: tl.tensor,
    image_info_ptr: tl.tensor, centerness_ptrs: tl.tuple,
    out_keys_ptr: tl.tensor, out_counts_ptr: tl.tensor, out_boxes_ptr: tl.tensor, out_labels_ptr: tl.tensor,
    heights: tl.tuple, widths: tl.tuple, anchor_strides_y: tl.tuple, anchor_strides_x: tl.tuple,
    anchor_offset: tl.float32, score_thresh: tl.float32,
    K: tl.constexpr, NUM_ANCHORS: tl.constexpr, NUM_CLASSES: tl.constexpr, PIXEL_STRIDE: tl.constexpr,
    CENTERNESS_PIXEL_STRIDE: tl.constexpr, DELTA_SCALES: tl.constexpr, NUM_BINS: tl.constexpr,
    CODER: tl.constexpr, IS_RPN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, BLOCK_BINS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Decode one block of the top `K` keys of one image and level. Anchors are computed from the keys' indices."""
    list_index = tl.program_id(1)
    batch_index, level = list_index // len(deltas_ptrs), list_index % len(deltas_ptrs)
    offs = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    deltas_ptr, _, width = select_feature_map(deltas_ptrs, heights, widths, level, batch_index, PIXEL_STRIDE)
    pdl_wait_and_trigger(USE_PDL)
    valid = offs < tl.load(counts_ptr + list_index)
    keys = tl.load(keys_ptr + list_index * K + offs, mask=valid, other=0)
    index = tl.where(valid, unpack_index(keys), 0)
    pixel, anchor = index // NUM_CLASSES // NUM_ANCHORS, index // NUM_CLASSES % NUM_ANCHORS
    x = (pixel % width + anchor_offset) * select_size(anchor_strides_x, level)
    y = (pixel // width + anchor_offset) * select_size(anchor_strides_y, level)
    x1, y1, x2, y2 = load_box(cell_anchors_ptr + (level * NUM_ANCHORS + anchor) * 4, valid)
    ptrs = deltas_ptr + pixel * PIXEL_STRIDE + anchor * (4 * NUM_BINS)
    x1, y1, x2, y2 = x1 + x, y1 + y, x2 + x, y2 + y
    image_info_row_ptr = image_info_ptr + batch_index * 4
    deltas = load_anchor_deltas(ptrs, level, valid, DELTA_SCALES, len(deltas_ptrs), NUM_BINS, BLOCK_BINS)
    x1, y1, x2, y2, valid = decode_box(x1, y1, x2, y2, deltas, image_info_row_ptr, valid, CODER)
    store_box(out_boxes_ptr + (list_index * K + offs) * 4, x1, y1, x2, y2, offs < K)
    tl.store(out_labels_ptr + list_index * K + offs, index % NUM_CLASSES, mask=valid)
    scores = unpack_score(keys)
    if centerness_ptrs is not None:
        centerness_ptr, _, _ = select_feature_map(
            centerness_ptrs, heights, widths, level, batch_index, CENTERNESS_PIXEL_STRIDE
        )
        centerness = tl.load(centerness_ptr + pixel * CENTERNESS_PIXEL_STRIDE + anchor, mask=valid, other=0)
        scores *= tl.sigmoid(centerness.to(tl.float32))
    keys = pack_key(scores, level * K + offs)
    if IS_RPN:
        out_key_ptrs = out_keys_ptr + list_index * K + offs
        tl.store(out_key_ptrs, tl.where(valid & (tl.sigmoid(scores) >= score_thresh), keys, EMPTY_KEY), mask=offs < K)
    else:
        append_keys(out_keys_ptr + batch_index * len(deltas_ptrs) * K, out_counts_ptr + batch_index, keys, valid)


def decode_anchors(
    workspace: Workspace, top_k: CandidateLists, deltas: Pyramid, cell_anchors: Tensor, image_info: Tensor, *,
    anchor_strides: Sequence[Size], anchor_offset: float, coder: BoxCoderParams, num_classes: int = 1,
    score_thresh: float | None = None, delta_scales: tuple[float, ...] | None = None, bin_count: int = 1,
    centerness: Pyramid | None = None,
) -> BoxCandidates:  # fmt: skip
    """Decode the result of `select_top_k`. `cell_anchors` is (levels, anchors, 4), and `anchor_strides` is per level.

    If `score_thresh` is None, each image gets one list. Otherwise the scores are an RPN's logits: those whose sigmoid
    is below `score_thresh` are dropped, and each level keeps its own list. Scores are multiplied by the sigmoid of
    any `centerness`. `delta_scales` and `bin_count` are as in `AnchorSpec`.
    """
    batch_size, k = deltas.batch_size, top_k.capacity
    if score_thresh is None:
        counts = allocate_filled(workspace, (batch_size,), torch.int32, 0)
        buffers = _allocate_candidates(workspace, counts, batch_size, len(deltas) * k)
        output = BoxCandidates(*buffers, has_mixed_labels=True)
    else:
        output = BoxCandidates(*_allocate_candidates(workspace, top_k.counts, batch_size, k), is_sorted=True)
    strides_y, strides_x = map(pack_sizes, zip(*anchor_strides, strict=True))
    grid = ceil_div(k, BLOCK_SIZE), len(top_k)
    workspace.launch(
        _decode_anchors_kernel, grid, top_k.keys, top_k.counts, deltas.maps, cell_anchors, image_info,
        centerness.maps if centerness else None, output.lists.keys, output.lists.counts, output.boxes, output.labels,
        heights=deltas.heights, widths=deltas.widths, anchor_strides_y=strides_y, anchor_strides_x=strides_x,
        anchor_offset=float(anchor_offset), score_thresh=float(score_thresh or 0),
        K=k, NUM_ANCHORS=cell_anchors.shape[1], NUM_CLASSES=num_classes, PIXEL_STRIDE=deltas.pixel_stride,
        CENTERNESS_PIXEL_STRIDE=centerness.pixel_stride if centerness else 0, DELTA_SCALES=delta_scales,
        NUM_BINS=bin_count, CODER=tuple(coder), IS_RPN=score_thresh is not None,
        BLOCK_SIZE=BLOCK_SIZE, BLOCK_BINS=triton.next_power_of_2(bin_count),
    )  # fmt: skip
    return output


@triton.jit
def _refine_boxes_kernel(
    deltas_ptr: tl.tensor, proposals_ptr: tl.tensor, counts_ptr: tl.tensor, image_info_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_ROIS: tl.constexpr, DELTA_ROW_STRIDE: tl.constexpr, CODER: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    offs, batch_index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), tl.program_id(1).to(tl.int64)
    roi = batch_index * NUM_ROIS + offs
    pdl_wait_and_trigger(USE_PDL)
    valid = offs < tl.load(counts_ptr + batch_index)
    x1, y1, x2, y2 = load_box(proposals_ptr + roi * 4, valid)
    ptrs, image_info_row_ptr = deltas_ptr + roi * DELTA_ROW_STRIDE, image_info_ptr + batch_index * 4
    deltas = load_box(ptrs, valid)
    x1, y1, x2, y2, valid = decode_box(x1, y1, x2, y2, deltas, image_info_row_ptr, valid, CODER)
    store_box_or_zeros(out_ptr + roi * 4, x1, y1, x2, y2, valid, offs < NUM_ROIS)


def refine_boxes(
    workspace: Workspace, deltas: Tensor, proposals: BatchedDetections, image_info: Tensor, *, coder: BoxCoderParams
) -> Tensor:
    """Apply (batch * rois, 4) `deltas` to `proposals`. Return (batch, rois, 4) boxes, with zeros for invalid ones."""
    batch_size, roi_count, _ = proposals.boxes.shape
    deltas = _ensure_contiguous_rows(deltas)
    output = workspace.empty((batch_size, roi_count, 4), torch.float32)
    grid = ceil_div(roi_count, BLOCK_SIZE), batch_size
    workspace.launch(
        _refine_boxes_kernel, grid, deltas, proposals.boxes, proposals.counts, image_info, output,
        NUM_ROIS=roi_count, DELTA_ROW_STRIDE=deltas.stride(0), CODER=tuple(coder),
        BLOCK_SIZE=BLOCK_SIZE,
    )  # fmt: skip
    return output


@triton.jit
def _load_logits(row_ptr: tl.tensor, label: tl.tensor, NUM_FOREGROUND: tl.constexpr) -> tl.tensor:
    """Return the `NUM_FOREGROUND + 1` logits at `row_ptr` as FP32, padded with negative infinity."""
    return tl.load(row_ptr + label, mask=label <= NUM_FOREGROUND, other=float("-inf")).to(tl.float32)


@triton.jit
def _compute_softmax(logits: tl.tensor) -> tl.tensor:
    numerator = tl.exp(logits - tl.max(logits))
    return numerator / tl.sum(numerator)


@triton.jit
def _decode_classes_kernel(
    logits_ptrs: tl.tuple, deltas_ptr: tl.tensor, proposals_ptr: tl.tensor, counts_ptr: tl.tensor,
    image_info_ptr: tl.tensor,
    out_keys_ptr: tl.tensor, out_counts_ptr: tl.tensor, out_boxes_ptr: tl.tensor, out_labels_ptr: tl.tensor,
    score_thresh: tl.float32,
    NUM_ROIS: tl.constexpr, NUM_FOREGROUND: tl.constexpr, FIRST_LABEL: tl.constexpr, CODER: tl.constexpr,
    LOGIT_ROW_STRIDES: tl.constexpr, DELTA_ROW_STRIDE: tl.constexpr, DELTA_CLASS_STRIDE: tl.constexpr,
    AVERAGE_LOGITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Decode one proposal, with one class per block element. Most proposals are background, and load no deltas."""
    row, batch_index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    pdl_wait_and_trigger(USE_PDL)
    if row < tl.load(counts_ptr + batch_index):
        label, roi = tl.arange(0, BLOCK_SIZE), batch_index * NUM_ROIS + row
        scores = tl.zeros([BLOCK_SIZE], tl.float32)
        for stage in tl.static_range(len(logits_ptrs)):
            logits = _load_logits(logits_ptrs[stage] + roi * LOGIT_ROW_STRIDES[stage], label, NUM_FOREGROUND)
            scores += logits if AVERAGE_LOGITS else _compute_softmax(logits)
        scores *= 1 / len(logits_ptrs)
        if AVERAGE_LOGITS:
            scores = _compute_softmax(scores)
        valid = (scores > score_thresh) & (label >= FIRST_LABEL) & (label < FIRST_LABEL + NUM_FOREGROUND)
        x1, y1, x2, y2 = load_box(proposals_ptr + roi * 4 + label * 0, valid)
        ptrs = deltas_ptr + roi * DELTA_ROW_STRIDE + label * DELTA_CLASS_STRIDE
        image_info_row_ptr = image_info_ptr + batch_index * 4
        deltas = load_box(ptrs, valid)
        x1, y1, x2, y2, valid = decode_box(x1, y1, x2, y2, deltas, image_info_row_ptr, valid, CODER)
        slot = row * NUM_FOREGROUND + label - FIRST_LABEL
        store_box(out_boxes_ptr + (batch_index * NUM_ROIS * NUM_FOREGROUND + slot) * 4, x1, y1, x2, y2, valid)
        tl.store(out_labels_ptr + batch_index * NUM_ROIS * NUM_FOREGROUND + slot, label, mask=valid)
        list_index = batch_index * NUM_FOREGROUND + label - FIRST_LABEL
        out_index = tl.atomic_add(out_counts_ptr + list_index, 1, mask=valid, sem="relaxed")
        tl.store(out_keys_ptr + list_index * NUM_ROIS + out_index, pack_key(scores, slot), mask=valid)


def decode_classes(
    workspace: Workspace, logits: Sequence[Tensor], deltas: Tensor, proposals: BatchedDetections, image_info: Tensor, *,
    coder: BoxCoderParams, first_label: int, score_thresh: float, average_logits: bool = False,
) -> BoxCandidates:  # fmt: skip
    """Return one list for each image and foreground class. The background is the first logit or the last.

    `deltas` and each of `logits` have one row per proposal, and `deltas` is class-agnostic if it has four columns. A
    score is the mean of the softmaxes of `logits` or, with `average_logits`, the softmax of their mean.
    """
    batch_size, roi_count, _ = proposals.boxes.shape
    foreground_count = logits[0].shape[1] - 1
    logits, deltas = tuple(map(_ensure_contiguous_rows, logits)), _ensure_contiguous_rows(deltas)
    counts = allocate_filled(workspace, (batch_size * foreground_count,), torch.int32, 0)
    buffers = _allocate_candidates(workspace, counts, batch_size, roi_count)
    output = BoxCandidates(*buffers, slots_per_proposal=foreground_count)
    block_size = max(32, triton.next_power_of_2(foreground_count + 1))
    workspace.launch(
        _decode_classes_kernel, (roi_count, batch_size), logits, deltas, proposals.boxes, proposals.counts, image_info,
        output.lists.keys, output.lists.counts, output.boxes, output.labels,
        score_thresh=float(score_thresh),
        NUM_ROIS=roi_count, NUM_FOREGROUND=foreground_count, FIRST_LABEL=first_label, CODER=tuple(coder),
        LOGIT_ROW_STRIDES=tuple(stage.stride(0) for stage in logits), DELTA_ROW_STRIDE=deltas.stride(0),
        DELTA_CLASS_STRIDE=4 if deltas.shape[1] > 4 else 0, AVERAGE_LOGITS=average_logits,
        BLOCK_SIZE=block_size,
        num_warps=min(8, block_size // 32),
    )  # fmt: skip
    return output
