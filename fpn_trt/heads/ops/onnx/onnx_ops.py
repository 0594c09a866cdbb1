"""`HeadOps` as ONNX nodes. Mask pasting is omitted: a standalone file outputs each box's low-resolution mask."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from fpn_trt.errors import ModelError
from fpn_trt.executors.interface import InputFormat
from fpn_trt.graph.builder import SymbolicTensor, concat, reshape_along_axis
from fpn_trt.heads.ops.interface import compute_mean
from fpn_trt.heads.ops.onnx import nms
from fpn_trt.heads.ops.onnx.boxes import clip_boxes, decode_boxes, get_shorter_side, reshape_per_coordinate, take_boxes
from fpn_trt.heads.ops.onnx.cutoff import mark_top_k
from fpn_trt.heads.ops.onnx.keypoints import find_peaks
from fpn_trt.heads.ops.onnx.roi_align import LevelAtlas, roi_align
from fpn_trt.heads.ops.onnx.topk import MAX_K, get_lowest_score, select_top_k
from fpn_trt.schema.spec import AnchorSpec, BoxCoding, BoxStage, KeypointStage, PoolingSpec, SelectionSpec
from fpn_trt.utils.aliases import Size

SCORE_THRESH_NAME = "score_thresh"  # The name of the score threshold's constant in the graph.
MAX_CANDIDATES = 2**24  # FP32 represents every integer up to this one.
MAX_TABLE_ROWS = 2**16  # Of anchors in a table of all of them. NMS compares each with every kept box.
# Each limit's name in torchvision, followed by its config keys in Detectron2 and MMDetection.
_PRE_NMS_SETTING = "rpn_pre_nms_top_n_test (Detectron2: MODEL.RPN.PRE_NMS_TOPK_TEST; MMDetection: nms_pre)"
_POST_NMS_SETTING = "rpn_post_nms_top_n_test (Detectron2: MODEL.RPN.POST_NMS_TOPK_TEST; MMDetection: max_per_img)"
_CANDIDATES_SETTING = "topk_candidates (Detectron2: MODEL.RETINANET.TOPK_CANDIDATES_TEST; MMDetection: nms_pre)"
_DETECTIONS_SETTING = "detections_per_img (Detectron2: TEST.DETECTIONS_PER_IMAGE; MMDetection: max_per_img)"


# Each level's sorted (batch, levels, k) scores and indices or, for a larger k than TopK allows, a list with all of each
# level's (batch, anchors * classes) scores, in which those outside the top k are the lowest score.
type TopK = tuple[SymbolicTensor, SymbolicTensor] | list[SymbolicTensor]


class SymbolicDetections(NamedTuple):
    """A batch's boxes in descending score order. Where `valid` is false, all other fields are zeros."""

    boxes: SymbolicTensor  # (batch, 4, rows).
    original_boxes: SymbolicTensor  # A standalone file does not resize, so only clipping changes these.
    scores: SymbolicTensor
    labels: SymbolicTensor
    valid: SymbolicTensor


def _get_image_size(image_info: Tensor) -> Size:
    """Return the height and width that all images of a standalone file have."""
    return int(image_info[0, 0]), int(image_info[0, 1])


def _to_channels_last(maps: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
    """Transpose NCHW `maps` to NHWC, in their common dtype."""
    dtype = np.result_type(*(level.dtype for level in maps))
    return [level.to(dtype).permute(0, 2, 3, 1) for level in maps]


def _gather_predictions(maps: Sequence[SymbolicTensor], anchor_index: SymbolicTensor, width: int) -> SymbolicTensor:
    """Return the FP32 (batch, width, levels, k) values of `maps` at the (batch, levels, k) `anchor_index`."""
    flat_maps = [level.flatten() for level in _to_channels_last(maps)]
    level_offsets = np.cumsum([0, *(level.shape[1] for level in flat_maps[:-1])])
    offsets = (width * anchor_index + reshape_along_axis(level_offsets, 1, 3))[:, None]
    return concat(flat_maps, 1).take(offsets + reshape_per_coordinate(range(width), offsets)).to(np.float32)


def _reduce_regression(outputs: SymbolicTensor, anchors: AnchorSpec) -> SymbolicTensor:
    """Return the (batch, 4, levels, k) deltas for the (batch, 4 * bins, levels, k) regression `outputs`."""
    deltas = outputs * reshape_along_axis(anchors.delta_scales, 2, 4) if anchors.delta_scales else outputs
    return _reduce_bins(deltas, anchors.bins)


def _reduce_bins(deltas: SymbolicTensor, bin_count: int) -> SymbolicTensor:
    """Return the expected bin index for each of the four groups along axis 1 of `deltas`, unless `bin_count` is 1."""
    if bin_count == 1:
        return deltas
    logits = deltas.reshape(-1, 4, bin_count, *deltas.shape[2:]).permute(0, 1, 3, 4, 2)
    return (logits.softmax() * np.arange(bin_count)).sum(4)[..., 0]


def _check_top_k_limit(k: int, description: str, setting: str) -> None:
    """Raise `ModelError` if TensorRT cannot select `k` items. `setting` is the name of the setting that lowers `k`."""
    if k > MAX_K:
        raise ModelError(
            f"the model keeps {k} {description}, but a standalone file can keep at most {MAX_K}, which is the limit of "
            f"TensorRT's TopK; lower {setting}, or use a .fpn bundle, which has no such limit."
        )


def _exceeds_score_thresh(scores: SymbolicTensor, score_thresh: float) -> SymbolicTensor:
    return scores > scores.builder.add_constant(score_thresh, np.float32, SCORE_THRESH_NAME)


def _to_probabilities(scores: SymbolicTensor, *, is_product: bool) -> SymbolicTensor:
    """Convert logits or, with `is_product`, products of a class's probability and the centerness."""
    return scores.relu().sqrt() if is_product else scores.sigmoid()


def _list_by_anchor(maps: Sequence[SymbolicTensor], width: int) -> list[SymbolicTensor]:
    """Return each of the NCHW `maps` as FP32 (batch, anchors, width) values."""
    levels = (level.to(np.float32).flatten() for level in _to_channels_last(maps))
    return [level.reshape(-1, level.shape[1] // width, width) for level in levels]


def _decode_all_anchors(
    deltas: list[SymbolicTensor], anchors: AnchorSpec, anchor_strides: list[Size], image_size: Size
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Return the (batch, 4, anchors, 1) boxes of all levels, and which are valid.

    The anchors are a constant. With constant indices that were broadcast over the batch and gathered, TensorRT gave
    wrong detections for the second image.
    """
    level_anchors = []
    for level, cell, strides in zip(deltas, anchors.cells, anchor_strides, strict=True):
        positions = (np.indices(level.shape[2:]).reshape(2, -1).T + anchors.offset) * strides
        level_anchors.append((positions[:, None, [1, 0, 1, 0]] + cell).reshape(-1, 4))
    levels = _list_by_anchor(deltas, 4 * anchors.bins)
    if anchors.delta_scales:
        levels = [level * scale for level, scale in zip(levels, anchors.delta_scales, strict=True)]
    outputs = concat(levels, 1).permute(0, 2, 1)[..., None]
    reference_boxes = outputs.as_operand(np.concat(level_anchors).T[None, ..., None])
    return decode_boxes(reference_boxes, _reduce_bins(outputs, anchors.bins), anchors.coding, image_size)


def _make_anchor_table(
    level_scores: list[SymbolicTensor], boxes: SymbolicTensor, is_valid_box: SymbolicTensor,
    centerness: list[SymbolicTensor] | None,
) -> nms.CandidateTable:  # fmt: skip
    """Return a table with a row for each of the `boxes` of all anchors, and a column for each class."""
    scores, row_count = concat(level_scores, 1), boxes.shape[2]
    scores = scores.reshape(-1, row_count, scores.shape[1] // row_count)
    valid = nms.is_valid_score(scores) & is_valid_box
    if centerness:
        scores *= concat(_list_by_anchor(centerness, 1), 1).sigmoid()
    labels = 0 * valid.to(np.int32) + np.arange(scores.shape[2])
    return nms.CandidateTable(*nms.mask_candidates(valid, boxes, scores), labels)


class OnnxOps:
    def __init__(self, *, use_fp16: bool) -> None:
        """With `use_fp16`, the overlap matrices of NMS, which hold only 0 and 1, are FP16."""
        self._overlap_dtype: DTypeLike = np.float16 if use_fp16 else np.float32
        self._atlases: dict[tuple[str, ...], LevelAtlas] = {}

    def top_k(
        self,
        logits: list[SymbolicTensor],
        k: int,
        num_classes: int,
        score_thresh: float | None,
        centerness: list[SymbolicTensor] | None,
    ) -> TopK:
        level_scores = [level.flatten() for level in _to_channels_last(logits)]
        for index, level in enumerate(_to_channels_last(centerness) if centerness else []):
            weights = level.flatten().to(np.float32).sigmoid()[..., None]
            class_scores = level_scores[index].reshape(*weights.shape[:2], num_classes).to(np.float32).sigmoid()
            level_scores[index] = (class_scores * weights).flatten()
        k = min(k, max(level.shape[1] for level in level_scores))
        pair_count = sum(level.shape[1] for level in level_scores)
        fits_table = pair_count < MAX_CANDIDATES and pair_count // num_classes <= MAX_TABLE_ROWS
        if k > MAX_K and score_thresh is not None and fits_table:
            levels = [_to_probabilities(level.to(np.float32), is_product=bool(centerness)) for level in level_scores]
            levels = [level.where(_exceeds_score_thresh(level, score_thresh), -1) for level in levels]
            return [level.where(mark_top_k(level, k), get_lowest_score(level)) for level in levels]
        setting = _PRE_NMS_SETTING if score_thresh is None else _CANDIDATES_SETTING
        _check_top_k_limit(k, "anchors of each level", setting)
        scores, indices = select_top_k(level_scores, k)
        valid, scores = nms.is_valid_score(scores), scores.to(np.float32)
        if score_thresh is not None:
            scores = _to_probabilities(scores, is_product=bool(centerness))
            valid &= _exceeds_score_thresh(scores, score_thresh)
        return scores.where(valid, get_lowest_score(scores)), indices

    def decode_anchors(
        self, top_k: TopK, deltas: list[SymbolicTensor], anchors: AnchorSpec, anchor_strides: list[Size],
        image_info: Tensor, num_classes: int, score_thresh: float | None,
        centerness: list[SymbolicTensor] | None = None,
    ) -> nms.CandidateLists | nms.CandidateTable:  # fmt: skip
        if isinstance(top_k, list):
            boxes, valid = _decode_all_anchors(deltas, anchors, anchor_strides, _get_image_size(image_info))
            return _make_anchor_table(top_k, boxes, valid, centerness)
        scores, indices = top_k
        anchor_index, labels = divmod(indices, num_classes)
        pixel, anchor_in_cell = divmod(anchor_index, anchors.anchors_per_cell)
        y, x = divmod(pixel, reshape_along_axis([level.shape[3] for level in deltas], 1, 3))
        strides = np.array(anchor_strides).T[[1, 0, 1, 0], :, None]
        shifts = (concat([x[:, None], y[:, None]] * 2, 1).to(np.float32) + anchors.offset) * strides
        cell_anchor_index = anchor_in_cell + anchors.anchors_per_cell * reshape_along_axis(range(len(deltas)), 1, 3)
        cell_anchors = cell_anchor_index.gather_rows(np.reshape(anchors.cells, (-1, 4))).permute(0, 3, 1, 2)
        anchor_deltas = _reduce_regression(_gather_predictions(deltas, anchor_index, 4 * anchors.bins), anchors)
        boxes, valid = decode_boxes(cell_anchors + shifts, anchor_deltas, anchors.coding, _get_image_size(image_info))
        valid &= nms.is_valid_score(scores)
        if centerness:
            scores *= _gather_predictions(centerness, anchor_index, 1)[:, 0].sigmoid()
        if score_thresh is not None:
            valid = valid & (scores.sigmoid() >= score_thresh) if score_thresh else valid
            return nms.CandidateLists(*nms.mask_candidates(valid, boxes, scores))
        boxes, scores = nms.mask_candidates(valid, boxes, scores)
        return nms.CandidateTable(boxes.flatten(2)[..., None], scores.flatten()[..., None], labels.flatten()[..., None])

    def refine_boxes(
        self, deltas: SymbolicTensor, proposals: SymbolicDetections, coding: BoxCoding, image_info: Tensor
    ) -> SymbolicDetections:
        deltas = deltas.reshape(*proposals.valid.shape, 4).permute(0, 2, 1)
        boxes, valid = decode_boxes(proposals.boxes, deltas, coding, _get_image_size(image_info))
        return proposals._replace(boxes=boxes.where((valid & proposals.valid)[:, None], 0))

    def decode_classes(
        self, logits: Sequence[SymbolicTensor], deltas: SymbolicTensor, proposals: SymbolicDetections, stage: BoxStage,
        image_info: Tensor, score_thresh: float,
    ) -> nms.CandidateTable:  # fmt: skip
        first_label, foreground_count = int(stage.background == "first"), logits[0].shape[1] - 1
        shape = proposals.valid.shape
        if shape[1] * foreground_count > MAX_CANDIDATES:
            raise ModelError(
                f"the model scores {shape[1]} proposals for {foreground_count} classes, but a standalone file supports "
                f"at most {MAX_CANDIDATES} (proposal, class) pairs; lower {_POST_NMS_SETTING}, or use a .fpn bundle."
            )
        logits = [stage_logits.to(np.float32) for stage_logits in logits]
        logits = [compute_mean(logits)] if stage.average_logits else logits
        scores = compute_mean([stage_logits.softmax() for stage_logits in logits])
        scores = scores.reshape(*shape, foreground_count + 1)[..., first_label : first_label + foreground_count]
        deltas = deltas.reshape(*shape, deltas.shape[1] // 4, 4).permute(0, 3, 1, 2)
        deltas = deltas if stage.class_agnostic else deltas[..., first_label:]
        boxes, valid = decode_boxes(proposals.boxes[..., None], deltas, stage.coding, _get_image_size(image_info))
        labels = 0 * proposals.labels[..., None] + np.arange(first_label, first_label + foreground_count)
        valid = valid & proposals.valid[..., None] & _exceeds_score_thresh(scores, score_thresh)
        return nms.CandidateTable(*nms.mask_candidates(valid, boxes, scores), labels)

    def batched_nms(
        self, candidates: nms.CandidateLists | nms.CandidateTable, selection: SelectionSpec, image_info: Tensor
    ) -> SymbolicDetections:
        limit, image_size = min(selection.limit, math.prod(candidates.scores.shape[1:])), _get_image_size(image_info)
        if isinstance(candidates, nms.CandidateLists):
            _check_top_k_limit(limit, "proposals", _POST_NMS_SETTING)
            scores, indices = nms.suppress_lists(candidates, selection.nms_thresh, limit, self._overlap_dtype)
        else:
            _check_top_k_limit(limit, "detections", _DETECTIONS_SETTING)
            scores, indices = nms.suppress_table(candidates, selection.nms_thresh, limit, self._overlap_dtype)
        if selection.clip:
            min_sizes = get_shorter_side(clip_boxes(take_boxes(candidates.boxes, indices), image_size))
            scores, order = scores.where(min_sizes > 0, get_lowest_score(scores)).top_k(limit)
            indices = indices.take(order)
        valid = nms.is_valid_score(scores)
        boxes = take_boxes(candidates.boxes, indices).where(valid[:, None], 0)
        labels = (
            candidates.labels.take(indices).where(valid, 0)
            if isinstance(candidates, nms.CandidateTable)
            else 0 * indices
        )
        original_boxes = clip_boxes(boxes, image_size) if selection.clip else boxes
        return SymbolicDetections(boxes, original_boxes, scores.where(valid, 0), labels, valid)

    def roi_align(
        self, levels: list[Any], pooling: PoolingSpec, rois: SymbolicDetections, input_format: InputFormat
    ) -> SymbolicTensor:
        if (key := tuple(level.tensor.name for level in levels)) not in self._atlases:
            self._atlases[key] = LevelAtlas.from_levels(
                [level.tensor for level in levels], [level.stride for level in levels]
            )
        dtype = np.float16 if input_format.dtype == torch.float16 else np.float32
        return roi_align(self._atlases[key], rois.boxes, pooling, dtype)

    def select_masks(self, logits: SymbolicTensor, detections: SymbolicDetections) -> SymbolicTensor:
        (_, class_count, *mask_size), shape = logits.shape, detections.valid.shape
        if class_count > 1:
            offsets = (detections.labels + class_count * np.arange(shape[1]))[..., None] * math.prod(mask_size)
            logits = logits.reshape(*shape, class_count, *mask_size).take(offsets + np.arange(math.prod(mask_size)))
        masks = logits.reshape(*shape, 1, *mask_size).to(np.float32).sigmoid()
        return masks.where(detections.valid[..., None, None, None], 0)

    def find_keypoints(
        self, heatmaps: SymbolicTensor, detections: SymbolicDetections, stage: KeypointStage, image_info: Tensor
    ) -> tuple[SymbolicTensor, SymbolicTensor]:
        """Return (batch, rows, keypoints, 2) keypoints, which have no visibility flag, and their scores."""
        heatmaps = heatmaps.to(np.float32).reshape(*detections.valid.shape, *heatmaps.shape[1:])
        valid = detections.valid[..., None]
        keypoints, scores = find_peaks(heatmaps, detections.boxes, detections.valid)
        scores = scores.where(valid, 0)
        if stage.scores == "probability":
            scores = (1 / (heatmaps.flatten(3) - scores[..., None]).exp().sum(3)[..., 0]).where(valid, 0)
        return keypoints.where(valid[..., None], 0), scores
