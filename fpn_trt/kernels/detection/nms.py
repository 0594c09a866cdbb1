"""Exact greedy NMS on many lists at once.

The mask kernel uses the whole GPU to fill a bit matrix: for each box, the higher-ranked boxes of its list that overlap
it. The reduce kernel then resolves each list in one program. Greedy NMS is the unique fixed point of "keep a box unless
a kept, higher-ranked box overlaps it". Iterating that rule on a tile converges in as many iterations as the longest
chain of overlaps, instead of one iteration per box.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.mma_layout import INTERPRETED
from fpn_trt.kernels.detection.box_decode import BoxCandidates
from fpn_trt.kernels.detection.box_io import load_box
from fpn_trt.kernels.detection.nms_gather import gather_detections
from fpn_trt.kernels.detection.sort_keys import (
    EMPTY_KEY,
    CandidateLists,
    get_programs_per_list,
    sort_lists,
    unpack_index,
)
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import BatchedDetections
from fpn_trt.utils.arithmetic import ceil_div

REDUCE_BLOCK_M = 512  # Boxes per tile.
MASK_PROGRAMS_PER_SM = 20  # Gives each tile of an RPN's five lists its own program.
SEQUENTIAL_BLOCK_M = 32
MAX_MATRIX_CAPACITY = 16384  # A longer list of mixed labels gets no overlap matrix, which would exceed 32 MiB.


@triton.jit
def _find_overlaps(
    boxes_ptr: tl.tensor, labels_ptr: tl.tensor, slots_m: tl.tensor, slots_n: tl.tensor,
    valid_m: tl.tensor, valid_n: tl.tensor, iou_thresh: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the (n, m) flags of whether two boxes have an IoU above `iou_thresh`, and the same label if any."""
    x1_m, y1_m, x2_m, y2_m = load_box(boxes_ptr + slots_m * 4, valid_m)
    x1_n, y1_n, x2_n, y2_n = load_box(boxes_ptr + slots_n * 4, valid_n)
    overlap_w = tl.minimum(x2_m[None, :], x2_n[:, None]) - tl.maximum(x1_m[None, :], x1_n[:, None])
    overlap_h = tl.minimum(y2_m[None, :], y2_n[:, None]) - tl.maximum(y1_m[None, :], y1_n[:, None])
    intersection = tl.maximum(overlap_w, 0) * tl.maximum(overlap_h, 0)
    area_m, area_n = (x2_m - x1_m) * (y2_m - y1_m), (x2_n - x1_n) * (y2_n - y1_n)
    union = area_m[None, :] + area_n[:, None] - intersection
    overlaps = intersection > iou_thresh * union
    if labels_ptr is not None:
        labels_m = tl.load(labels_ptr + slots_m, mask=valid_m, other=0)
        labels_n = tl.load(labels_ptr + slots_n, mask=valid_n, other=0)
        overlaps &= labels_m[None, :] == labels_n[:, None]
    return overlaps


@triton.jit
def _nms_mask_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, boxes_ptr: tl.tensor, labels_ptr: tl.tensor,
    overlaps_ptr: tl.tensor, kept_counts_ptr: tl.tensor,
    iou_thresh: tl.float32,
    CAPACITY: tl.constexpr, LISTS_PER_IMAGE: tl.constexpr, NUM_WORDS: tl.constexpr, HAS_SORTED_SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Fill the (lists, NUM_WORDS, 32 * NUM_WORDS) int32 overlap matrix, and zero the reduce kernel's output counts.

    Bit b of [w, i] is set if box 32 * w + b ranks above box i and overlaps it. Unless `labels_ptr` is None, the two
    boxes must also have the same label. Only the 32 x 32 tiles of the lower triangle are written.
    """
    list_index, bit = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    list_offset = list_index * CAPACITY
    pdl_wait_and_trigger(USE_PDL)
    if (list_index % LISTS_PER_IMAGE == 0) & (tl.program_id(1) == 0):
        tl.store(kept_counts_ptr + list_index // LISTS_PER_IMAGE, 0)
    count = tl.load(counts_ptr + list_index)
    word_count, tile_id = tl.cdiv(count, 32), tl.program_id(1)
    while 2 * tile_id < word_count * (word_count + 1):
        # Rows r and `word_count - 1 - r` of the triangle have `word_count + 1` tiles together.
        row, word = tile_id // (word_count + 1), tile_id % (word_count + 1)
        row, word = tl.where(word > row, word_count - 1 - row, row), tl.where(word > row, word - row - 1, word)
        offs_m, offs_n = row * 32 + bit, word * 32 + bit
        valid_m, valid_n = offs_m < count, offs_n < count
        if HAS_SORTED_SLOTS:
            slots_m, slots_n = list_offset + offs_m, list_offset + offs_n
        else:
            image_offset = list_index // LISTS_PER_IMAGE * (LISTS_PER_IMAGE * CAPACITY)
            slots_m = image_offset + unpack_index(tl.load(keys_ptr + list_offset + offs_m, mask=valid_m, other=0))
            slots_n = image_offset + unpack_index(tl.load(keys_ptr + list_offset + offs_n, mask=valid_n, other=0))
        overlaps = _find_overlaps(boxes_ptr, labels_ptr, slots_m, slots_n, valid_m, valid_n, iou_thresh)
        bits = tl.sum(overlaps.to(tl.int32) << bit[:, None], axis=0)
        bits &= tl.where(word == row, ~(-1 << bit), -1)
        tl.store(overlaps_ptr + (list_index * NUM_WORDS + word) * (32 * NUM_WORDS) + offs_m, bits)
        tile_id += tl.num_programs(1)


@triton.jit
def _pack_bits(flags: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Pack `BLOCK_M` booleans into `BLOCK_M // 32` int32 words."""
    return tl.sum(tl.reshape(flags.to(tl.int32), [BLOCK_M // 32, 32]) << tl.arange(0, 32)[None, :], axis=1)


@triton.jit
def _has_no_common_bit(overlaps: tl.tensor, keep_bits: tl.tensor) -> tl.tensor:
    """Return, for each column of the (words, boxes) `overlaps`, whether it is disjoint from `keep_bits`."""
    common = (overlaps & keep_bits[:, None]).to(tl.uint32)
    if INTERPRETED:
        any_common = tl.max(common, axis=0)  # The interpreter would run an OR reduction in Python.
    else:
        # The move hides the comparison from LLVM, which would otherwise compare each word, at three times the cost.
        any_common = tl.reduce_or(common, axis=0)
        any_common = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [any_common], tl.uint32, True, 1)
    return any_common == 0


# Without vector loads, each thread holds the words of one box, and a warp packs one word with one instruction.
@triton.jit(do_not_specialize_on_alignment=["overlaps_ptr"])
def _nms_reduce_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, overlaps_ptr: tl.tensor, keep_bits_ptr: tl.tensor,
    kept_keys_ptr: tl.tensor, kept_counts_ptr: tl.tensor,
    CAPACITY: tl.constexpr, LISTS_PER_IMAGE: tl.constexpr, NUM_WORDS: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Resolve one list tile by tile, and append the first `LIMIT` kept keys to its image's list.

    `keep_bits_ptr` is (lists, NUM_WORDS) scratch memory that holds the result of the previous tiles.
    """
    list_index = tl.program_id(0).to(tl.int64)
    batch_index = list_index // LISTS_PER_IMAGE
    overlaps_ptr += list_index * (32 * NUM_WORDS * NUM_WORDS)
    keep_bits_ptr += list_index * NUM_WORDS
    pdl_wait_and_trigger(USE_PDL)
    count = tl.load(counts_ptr + list_index)
    offs_word = tl.arange(0, BLOCK_M // 32)
    start_m, kept_count = 0, 0
    while (start_m < count) & (kept_count < LIMIT):
        offs_m = start_m + tl.arange(0, BLOCK_M)
        keys = tl.load(keys_ptr + list_index * CAPACITY + offs_m, mask=offs_m < count, other=EMPTY_KEY)
        eligible, start_word = tl.full([BLOCK_M], True, tl.int1), 0
        while start_word < start_m // 32:
            ptrs = overlaps_ptr + (start_word + offs_word)[:, None] * (32 * NUM_WORDS) + offs_m[None, :]
            overlaps = tl.load(ptrs, mask=(offs_m < count)[None, :])
            eligible &= _has_no_common_bit(overlaps, tl.load(keep_bits_ptr + start_word + offs_word))
            start_word += BLOCK_M // 32
        tile_words = start_word + offs_word
        initialized = (offs_m < count)[None, :] & (tile_words[:, None] * 32 <= offs_m[None, :])
        ptrs = overlaps_ptr + tile_words[:, None] * (32 * NUM_WORDS) + offs_m[None, :]
        overlaps = tl.load(ptrs, mask=initialized, other=0)
        eligible &= keys != EMPTY_KEY
        keep, changed = eligible, 1
        while changed > 0:
            # Two iterations for each test of convergence, which costs about as much as one.
            keep = eligible & _has_no_common_bit(overlaps, _pack_bits(keep, BLOCK_M))
            next_keep = eligible & _has_no_common_bit(overlaps, _pack_bits(keep, BLOCK_M))
            changed = tl.max((next_keep != keep).to(tl.int32))
            keep = next_keep
        tl.store(keep_bits_ptr + tile_words, _pack_bits(keep, BLOCK_M), mask=tile_words < NUM_WORDS)
        tl.debug_barrier()  # Other threads of this program load these bits for the next tile.
        append_count = tl.minimum(tl.sum(keep.to(tl.int32)), LIMIT - kept_count)
        position = tl.cumsum(keep.to(tl.int32), 0) - 1
        out_offset = batch_index * LISTS_PER_IMAGE * LIMIT
        out_offset += tl.atomic_add(kept_counts_ptr + batch_index, append_count, sem="relaxed")
        tl.store(kept_keys_ptr + out_offset + position, keys, mask=keep & (position < append_count))
        kept_count += append_count
        start_m += BLOCK_M


@triton.jit
def _nms_sequential_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, boxes_ptr: tl.tensor, labels_ptr: tl.tensor,
    kept_keys_ptr: tl.tensor, kept_counts_ptr: tl.tensor,
    iou_thresh: tl.float32,
    CAPACITY: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Resolve one image's only list without an overlap matrix, by comparing each tile with the boxes kept so far."""
    batch_index, offs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_M)
    kept_keys_ptr += batch_index * LIMIT
    slot_offset = batch_index * CAPACITY
    pdl_wait_and_trigger(USE_PDL)
    count = tl.load(counts_ptr + batch_index)
    start_m, kept_count = 0, 0
    while (start_m < count) & (kept_count < LIMIT):
        eligible = start_m + offs < count
        keys = tl.load(keys_ptr + slot_offset + start_m + offs, mask=eligible, other=EMPTY_KEY)
        slots, start_n = slot_offset + unpack_index(keys), 0
        while start_n < kept_count:
            valid_n = start_n + offs < kept_count
            slots_n = slot_offset + unpack_index(tl.load(kept_keys_ptr + start_n + offs, mask=valid_n, other=0))
            by_kept = _find_overlaps(boxes_ptr, labels_ptr, slots, slots_n, eligible, valid_n, iou_thresh)
            eligible &= tl.max((by_kept & valid_n[:, None]).to(tl.int32), axis=0) == 0
            start_n += BLOCK_M
        suppresses = _find_overlaps(boxes_ptr, labels_ptr, slots, slots, eligible, eligible, iou_thresh)
        suppresses &= offs[:, None] < offs[None, :]
        keep, changed = eligible, 1
        while changed > 0:
            next_keep = eligible & (tl.max((suppresses & keep[:, None]).to(tl.int32), axis=0) == 0)
            changed = tl.max((next_keep != keep).to(tl.int32))
            keep = next_keep
        out_index = kept_count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(kept_keys_ptr + out_index, keys, mask=keep & (out_index < LIMIT))
        tl.debug_barrier()  # Other threads of this program load these keys for the next tile.
        kept_count += tl.sum(keep.to(tl.int32))
        start_m += BLOCK_M
    tl.store(kept_counts_ptr + batch_index, tl.minimum(kept_count, LIMIT))


def batched_nms(
    workspace: Workspace, candidates: BoxCandidates, image_info: Tensor, *, iou_thresh: float, limit: int
) -> BatchedDetections:
    """Run NMS within each list and label of `candidates`, and return each image's `limit` highest-scoring boxes."""
    capacity, batch_size = candidates.lists.capacity, len(candidates.boxes)
    lists = candidates.lists if candidates.is_sorted else sort_lists(workspace, candidates.lists, capacity)
    lists_per_image, limit_per_list = len(lists) // batch_size, min(limit, capacity)
    if candidates.has_mixed_labels and capacity > MAX_MATRIX_CAPACITY:
        kept = CandidateLists.allocate(workspace, batch_size, limit_per_list)
        workspace.launch(
            _nms_sequential_kernel, (batch_size,), lists.keys, lists.counts, candidates.boxes, candidates.labels,
            kept.keys, kept.counts,
            iou_thresh=float(iou_thresh), CAPACITY=capacity, LIMIT=limit_per_list, BLOCK_M=SEQUENTIAL_BLOCK_M,
            num_warps=8,
        )  # fmt: skip
        return gather_detections(workspace, kept, candidates, image_info, limit_per_list)
    word_count = ceil_div(capacity, 32)
    overlaps = workspace.empty((len(lists), word_count, 32 * word_count), torch.int32)
    keep_bits = workspace.empty((len(lists), word_count), torch.int32)
    kept = CandidateLists.allocate(workspace, batch_size, lists_per_image * limit_per_list)
    tile_count = word_count * (word_count + 1) // 2
    grid = len(lists), get_programs_per_list(workspace, len(lists), tile_count, MASK_PROGRAMS_PER_SM)
    workspace.launch(
        _nms_mask_kernel, grid, lists.keys, lists.counts, candidates.boxes,
        candidates.labels if candidates.has_mixed_labels else None, overlaps, kept.counts,
        iou_thresh=float(iou_thresh),
        CAPACITY=capacity, LISTS_PER_IMAGE=lists_per_image, NUM_WORDS=word_count, HAS_SORTED_SLOTS=candidates.is_sorted,
        num_warps=1,
    )  # fmt: skip
    workspace.launch(
        _nms_reduce_kernel, (len(lists),), lists.keys, lists.counts, overlaps, keep_bits, kept.keys, kept.counts,
        CAPACITY=capacity, LISTS_PER_IMAGE=lists_per_image, NUM_WORDS=word_count, LIMIT=limit_per_list,
        BLOCK_M=REDUCE_BLOCK_M,
        num_warps=REDUCE_BLOCK_M // 32,
    )  # fmt: skip
    workspace.release(overlaps)
    return gather_detections(workspace, kept, candidates, image_info, min(limit, kept.capacity))
