"""The heads' operations in PyTorch, one image at a time: for the CPU, and for GPUs on which Triton cannot run.

Results are padded only to the largest count in the batch. `torchvision.ops` is imported on first use, since that takes
longer than loading a bundle.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad
from torch.nn.utils.rnn import pad_sequence

from fpn_trt.executors.interface import InputFormat
from fpn_trt.heads.ops.interface import FeatureLevel, compute_distances, compute_mean
from fpn_trt.heads.ops.roi_align_cpu import roi_align as roi_align_cpu
from fpn_trt.schema.spec import AnchorSpec, BoxCoding, BoxStage, KeypointStage, PoolingSpec, SelectionSpec
from fpn_trt.utils.aliases import BatchedDetections, Size

type _TopK = list[list[tuple[Tensor, Tensor]]]  # For each image and level: the scores and their indices.


class _Candidates(NamedTuple):
    """One image's NMS candidates."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    groups: Tensor  # Only boxes of the same group suppress each other.
    source_indices: Tensor  # The anchor or proposal that each box was decoded from.

    def select_rows(self, index: Tensor) -> "_Candidates":
        """Return the rows that `index`, a boolean mask or an integer tensor, selects."""
        return _Candidates(*(field[index] for field in self))


def _decode_boxes(boxes: Tensor, deltas: Tensor, coding: BoxCoding, image_info: Tensor) -> tuple[Tensor, Tensor]:
    """Apply (count, 4) `deltas` to one image's `boxes`. Return the new boxes, and which reach the minimum size."""
    size, deltas = boxes[:, 2:] - boxes[:, :2], deltas.float()
    center = boxes[:, :2] + 0.5 * size
    if coding.kind != "deltas":
        distances = compute_distances(deltas, coding)
        low, high = center - distances[:, :2] * size, center + distances[:, 2:] * size
    else:
        deltas = deltas / deltas.new_tensor(coding.weights)
        center, half_size = (
            center + deltas[:, :2] * size,
            0.5 * deltas[:, 2:].clamp(coding.min_log_size, coding.max_log_size).exp() * size,
        )
        low, high = center - half_size, center + half_size
    if coding.clip:
        low, high = (corner.clamp(min=0).minimum(image_info[:2].flip(0)) for corner in (low, high))
    return torch.cat([low, high], dim=1), (high - low >= coding.min_kept_size).all(dim=1)


def compute_probabilities(logits: Sequence[Tensor], stage: BoxStage) -> Tensor:
    """Return the FP32 class probabilities of `logits`, which has one tensor for each stage of a cascade."""
    if stage.average_logits:
        return compute_mean([stage_logits.float() for stage_logits in logits]).softmax(-1)
    return compute_mean([stage_logits.float().softmax(-1) for stage_logits in logits])


def _reduce_regression(outputs: Tensor, anchors: AnchorSpec, level: int) -> Tensor:
    """Return the FP32 (count, 4) deltas for the (count, 4 * bins) regression `outputs` of `level`."""
    deltas = outputs.float() * anchors.delta_scales[level] if anchors.delta_scales else outputs.float()
    if anchors.bins == 1:
        return deltas
    return (deltas.unflatten(1, (4, -1)).softmax(2) * torch.arange(anchors.bins, device=deltas.device)).sum(2)


def _scale_to_original(boxes: Tensor, image_info: Tensor, *, clip: bool) -> Tensor:
    """Map `boxes` from the resized image to the original one. `image_info` must broadcast against `boxes`."""
    scales = image_info[..., [3, 2, 3, 2]]
    scaled = boxes * scales
    return scaled.clamp(min=0).minimum((image_info[..., [1, 0, 1, 0]] * scales).round()) if clip else scaled


def _pad_to_batch(images: list[_Candidates], image_info: Tensor, *, clip: bool) -> BatchedDetections:
    """Stack the boxes of `images`, padded to at least one row so that no network receives an empty batch."""
    boxes, scores, labels, _, source_indices = (
        pad_sequence([*tensors, tensors[0].new_zeros(1, *tensors[0].shape[1:])], batch_first=True)[:-1]
        for tensors in zip(*images, strict=True)
    )
    counts = torch.tensor([len(image.scores) for image in images], dtype=torch.int32, device=image_info.device)
    original_boxes = _scale_to_original(boxes, image_info[: len(images), None], clip=clip)
    return BatchedDetections(boxes, original_boxes, scores, labels, source_indices, counts)


def _select_top_k(scores: Tensor, k: int, score_thresh: float | None) -> tuple[Tensor, Tensor]:
    """Return the `k` highest of the 1D `scores` above any `score_thresh`, and their indices, in a stable order."""
    if score_thresh is None:
        indices = torch.arange(len(scores), device=scores.device)
    else:
        indices = (scores > score_thresh).nonzero()[:, 0]
    if len(indices) > k:  # Only the few scores that reach the k-th highest need the stable sort.
        remaining = scores[indices]
        indices = indices[~(remaining < remaining.nan_to_num(torch.inf).topk(k).values[-1])]
    sorted_scores, order = scores[indices].sort(descending=True, stable=True)
    return sorted_scores[:k], indices[order[:k]]


def _compute_sampling_grid(
    low: float, high: float, image_size: int, mask_size: int, device: torch.device
) -> tuple[slice, Tensor]:
    """Return the pixels of a mask's support on one axis, and the `grid_sample` coordinates of their centers.

    The support extends half a mask cell beyond [low, high].
    """
    margin = (high - low) / (2 * mask_size)
    start = min(max(math.floor(low - margin), 0), image_size)
    end = min(max(math.ceil(high + margin), start), image_size) if high > low else start
    return slice(start, end), (torch.arange(start, end, dtype=torch.float32, device=device) + 0.5 - low) / (
        high - low
    ) * 2 - 1


class TorchOps:
    """Implements `HeadOps`."""

    def top_k(
        self, logits: list[Tensor], k: int, num_classes: int, score_thresh: float | None,
        centerness: list[Tensor] | None,
    ) -> _TopK:  # fmt: skip
        levels = []
        for index, level in enumerate(logits):
            scores = level.float() if score_thresh is None else level.float().sigmoid()
            if centerness:
                scores = (scores * centerness[index].float().sigmoid().repeat_interleave(num_classes, dim=1)).sqrt()
            levels.append([_select_top_k(image.permute(1, 2, 0).flatten(), k, score_thresh) for image in scores])
        return [list(image) for image in zip(*levels, strict=True)]

    def decode_anchors(
        self, top_k: _TopK, deltas: list[Tensor], anchors: AnchorSpec, anchor_strides: list[Size], image_info: Tensor,
        num_classes: int, score_thresh: float | None, centerness: list[Tensor] | None = None,
    ) -> list[_Candidates]:  # fmt: skip
        images, cell_anchors = [], image_info.new_tensor(anchors.cells)
        for image, levels in enumerate(top_k):
            level_candidates = []
            for level, ((scores, indices), (stride_y, stride_x)) in enumerate(zip(levels, anchor_strides, strict=True)):
                pixel, anchor = (
                    indices // num_classes // anchors.anchors_per_cell,
                    indices // num_classes % anchors.anchors_per_cell,
                )
                y, x, labels = pixel // deltas[level].shape[3], pixel % deltas[level].shape[3], indices % num_classes
                shifts = torch.stack(
                    [(x.float() + anchors.offset) * stride_x, (y.float() + anchors.offset) * stride_y] * 2, dim=1
                )
                anchor_boxes = cell_anchors[level, anchor] + shifts
                outputs = deltas[level][image].unflatten(0, (-1, 4 * anchors.bins))[anchor, :, y, x]
                anchor_deltas = _reduce_regression(outputs, anchors, level)
                if centerness:
                    scores = scores * centerness[level][image, anchor, y, x].float().sigmoid()
                boxes, valid = _decode_boxes(anchor_boxes, anchor_deltas, anchors.coding, image_info[image])
                groups = labels if score_thresh is None else torch.full_like(labels, level)
                valid = valid if score_thresh is None else valid & (scores.sigmoid() >= score_thresh)
                level_candidates.append(_Candidates(boxes, scores, labels, groups, indices).select_rows(valid))
            images.append(_Candidates(*map(torch.cat, zip(*level_candidates, strict=True))))
        return images

    def refine_boxes(
        self, deltas: Tensor, proposals: BatchedDetections, coding: BoxCoding, image_info: Tensor
    ) -> BatchedDetections:
        refined, deltas = torch.zeros_like(proposals.boxes), deltas.unflatten(0, proposals.boxes.shape[:2])
        for image, count in enumerate(proposals.counts.tolist()):
            boxes = proposals.boxes[image, :count]
            boxes, valid = _decode_boxes(boxes, deltas[image, :count], coding, image_info[image])
            refined[image, :count] = boxes.where(valid[:, None], 0)
        return proposals._replace(boxes=refined)

    def decode_classes(
        self, logits: Sequence[Tensor], deltas: Tensor, proposals: BatchedDetections, stage: BoxStage,
        image_info: Tensor,
        score_thresh: float,
    ) -> list[_Candidates]:  # fmt: skip
        images, first_label, shape = [], int(stage.background == "first"), proposals.boxes.shape[:2]
        scores, deltas = compute_probabilities(logits, stage).unflatten(0, shape), deltas.reshape(*shape, -1, 4)
        foreground_scores = scores[..., first_label : first_label + scores.shape[2] - 1]
        for image, count in enumerate(proposals.counts.tolist()):
            rows, labels = (foreground_scores[image, :count] > score_thresh).nonzero().unbind(1)
            labels = labels + first_label
            class_deltas = deltas[image, rows, 0 if stage.class_agnostic else labels]
            boxes, valid = _decode_boxes(proposals.boxes[image, rows], class_deltas, stage.coding, image_info[image])
            images.append(_Candidates(boxes, scores[image, rows, labels], labels, labels, rows).select_rows(valid))
        return images

    def batched_nms(
        self, candidates: list[_Candidates], selection: SelectionSpec, image_info: Tensor
    ) -> BatchedDetections:
        from torchvision.ops import batched_nms

        images = []
        for image, image_info_row in zip(candidates, image_info, strict=False):
            # NMS gets ranks instead of scores, so that ties go to the earlier box. Unclipped boxes are shifted, since
            # `batched_nms` separates the groups on the assumption that no coordinate is negative.
            image = image.select_rows(image.scores.argsort(descending=True, stable=True))
            ranks = -torch.arange(len(image.scores), dtype=torch.float32, device=image_info.device)
            shift = image.boxes.min().clamp(max=0) if len(ranks) else 0
            keep = batched_nms(image.boxes - shift, ranks, image.groups, selection.nms_thresh)
            image = image.select_rows(keep[: selection.limit])
            if selection.clip:
                boxes = _scale_to_original(image.boxes, image_info_row, clip=True)
                image = image.select_rows((boxes[:, 2:] > boxes[:, :2]).all(dim=1))
            images.append(image)
        return _pad_to_batch(images, image_info, clip=selection.clip)

    def roi_align(
        self, levels: list[FeatureLevel], pooling: PoolingSpec, rois: BatchedDetections, input_format: InputFormat
    ) -> Tensor:
        from torchvision.ops import box_area, roi_align

        align_rois = roi_align if rois.boxes.is_cuda else roi_align_cpu
        (batch_size, row_count, _), boxes = rois.boxes.shape, rois.boxes.flatten(0, 1)
        min_level, max_level = (levels[index].stride.bit_length() - 1 for index in (0, -1))
        target_levels = pooling.canonical_level + (box_area(boxes).sqrt() / pooling.canonical_size).log2()
        level_indices = (target_levels + 1e-6).floor().clamp(min_level, max_level) - min_level
        roi_indices = torch.arange(batch_size * row_count, device=boxes.device)
        valid = roi_indices % row_count < rois.counts[roi_indices // row_count]
        indexed_boxes = torch.column_stack([roi_indices // row_count, boxes])
        output = boxes.new_zeros(len(boxes), input_format.channels, *pooling.size)
        for index, level in enumerate(levels):
            if len(rows := (valid & (level_indices == index)).nonzero()[:, 0]):
                pooled = align_rois(
                    level.tensor.float(), indexed_boxes[rows], pooling.size, 1 / level.stride, pooling.samples,
                    aligned=pooling.aligned,
                )  # fmt: skip
                value_scale = level.scale / input_format.scale
                output[rows] = pooled if value_scale == 1 else pooled * value_scale
        return (output.round_().clamp_(-128, 127) if input_format.dtype == torch.int8 else output).to(
            input_format.dtype
        )

    def select_masks(self, logits: Tensor, detections: BatchedDetections) -> Tensor:
        channels = detections.labels.flatten() * (logits.shape[1] > 1)
        selected = logits[torch.arange(len(logits), device=logits.device), channels]
        return selected.float().sigmoid().view(*detections.labels.shape, 1, *selected.shape[1:])

    def find_keypoints(
        self, heatmaps: Tensor, detections: BatchedDetections, stage: KeypointStage, image_info: Tensor
    ) -> tuple[Tensor, Tensor]:
        heatmaps = heatmaps.float().unflatten(0, detections.labels.shape)
        keypoints, scores = image_info.new_ones(*heatmaps.shape[:3], 3), image_info.new_zeros(heatmaps.shape[:3])
        box_sizes = (detections.boxes[..., 2:] - detections.boxes[..., :2]).clamp(min=1)
        resized_sizes = box_sizes.ceil().int().tolist()
        for image, count in enumerate(detections.counts.tolist()):
            for row, (width, height) in enumerate(resized_sizes[image][:count]):
                resized = interpolate(heatmaps[image, row, :, None], (height, width), mode="bicubic")
                scores[image, row], argmax = resized.flatten(1).max(dim=1)
                pixel_size = box_sizes[image, row] / box_sizes[image, row].ceil()
                offsets = (torch.stack([argmax % width, argmax // width], dim=1).float() + 0.5) * pixel_size
                keypoints[image, row, :, :2] = (offsets + detections.boxes[image, row, :2]) * image_info[image, [3, 2]]
        if stage.scores == "probability":
            scores = 1 / (heatmaps - scores[..., None, None]).exp().sum(dim=(3, 4))
        return keypoints, scores

    def paste_resized(self, masks: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        """Pad each mask with one zero on each side, expand its box by the same ratio, and resize the mask to it."""
        output, mask_size = masks.new_zeros(len(masks), 1, *image_size), masks.shape[-1]
        centers = (boxes[:, 2:] + boxes[:, :2]) * 0.5
        half_sizes = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((mask_size + 2) / mask_size)
        expanded = torch.cat([centers - half_sizes, centers + half_sizes], dim=1).long().tolist()
        for target, mask, (left, top, right, bottom) in zip(output, pad(masks, (1, 1, 1, 1)), expanded, strict=True):
            resized = interpolate(mask[None], (max(bottom - top + 1, 1), max(right - left + 1, 1)), mode="bilinear")
            region = target[0, max(top, 0) : max(bottom + 1, 0), max(left, 0) : max(right + 1, 0)]
            region.copy_(resized[0, 0, max(-top, 0) :, max(-left, 0) :][: region.shape[0], : region.shape[1]])
        return output

    def paste_sampled(self, masks: Tensor, boxes: Tensor, image_size: Size, threshold: float | None) -> Tensor:
        output = masks.new_zeros(len(masks), 1, *image_size, dtype=torch.float32 if threshold is None else torch.bool)
        for target, mask, (x1, y1, x2, y2) in zip(output, masks, boxes.tolist(), strict=True):
            rows, y = _compute_sampling_grid(y1, y2, image_size[0], mask.shape[-1], mask.device)
            columns, x = _compute_sampling_grid(x1, x2, image_size[1], mask.shape[-1], mask.device)
            if len(y) and len(x):
                grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)
                values = grid_sample(mask[None], grid[None], align_corners=False)[0]
                target[:, rows, columns] = values if threshold is None else values >= threshold
        return output
