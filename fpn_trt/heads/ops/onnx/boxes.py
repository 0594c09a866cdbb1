"""Arithmetic on FP32 (batch, 4, ...) boxes."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fpn_trt.graph.builder import SymbolicTensor, concat, reshape_along_axis
from fpn_trt.heads.ops.interface import compute_distances
from fpn_trt.schema.spec import BoxCoding
from fpn_trt.utils.aliases import Size


def reshape_per_coordinate(values: ArrayLike, boxes: SymbolicTensor) -> np.ndarray:
    """Reshape `values`, one for each coordinate, to broadcast along axis 1 of `boxes`."""
    return reshape_along_axis(values, 1, len(boxes.shape))


def take_boxes(boxes: SymbolicTensor, indices: SymbolicTensor) -> SymbolicTensor:
    """Gather `boxes` at (batch, ...) `indices`, which index the flattened axes after the coordinate axis."""
    indices = indices[:, None]
    return boxes.take(indices + reshape_per_coordinate(range(4), indices) * math.prod(boxes.shape[2:]))


def clip_boxes(corners: SymbolicTensor, image_size: Size) -> SymbolicTensor:
    """Clip `corners`, whose axis 1 alternates between x and y, to the image."""
    return corners.clamp(0, reshape_per_coordinate(image_size[::-1] * (corners.shape[1] // 2), corners))


def get_shorter_side(boxes: SymbolicTensor) -> SymbolicTensor:
    """Return the minimum of each box's width and height."""
    return (boxes[:, 2] - boxes[:, 0]).minimum(boxes[:, 3] - boxes[:, 1])


def decode_boxes(
    boxes: SymbolicTensor, deltas: SymbolicTensor, coding: BoxCoding, image_size: Size
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Apply (batch, 4, ...) `deltas` to `boxes`. Return the new boxes, and which reach the minimum size."""
    size, deltas = boxes[:, 2:] - boxes[:, :2], deltas.to(np.float32)
    center = boxes[:, :2] + 0.5 * size
    if coding.kind != "deltas":
        distances = compute_distances(deltas, coding)
        low, high = center - distances[:, :2] * size, center + distances[:, 2:] * size
    else:
        deltas /= reshape_per_coordinate(coding.weights, deltas)
        center, log_size = center + deltas[:, :2] * size, deltas[:, 2:].minimum(coding.max_log_size)
        log_size = log_size if coding.min_log_size is None else log_size.maximum(coding.min_log_size)
        half_size = 0.5 * log_size.exp() * size
        low, high = center - half_size, center + half_size
    decoded = concat([low, high], 1)
    decoded = clip_boxes(decoded, image_size) if coding.clip else decoded
    # A runtime's Min and Max may not propagate NaN, so NaN deltas are rejected explicitly.
    return decoded, (get_shorter_side(decoded) >= coding.min_kept_size) & (deltas.abs().sum(1)[:, 0] >= 0)


def exceeds_iou(boxes_a: SymbolicTensor, boxes_b: SymbolicTensor, iou_thresh: float) -> SymbolicTensor:
    """Return whether the IoU of two broadcast sets of boxes is above `iou_thresh`. An all-zero box overlaps nothing."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = ([boxes[:, i] for i in range(4)] for boxes in (boxes_a, boxes_b))
    intersection = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu() * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    return intersection > iou_thresh * ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection)
