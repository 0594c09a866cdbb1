"""The accuracy of a sweep's points, on all images or on a subset of them."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fpn_trt.data import coco
from fpn_trt.data.categories import LabelMap, map_row_labels
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.errors import InputError
from fpn_trt.measure.average_precision import CocoScorer
from fpn_trt.metrics import AgreementAccumulator, compute_agreement
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.text import format_count

FOLD_COUNT = 3
MIN_SPLIT_IMAGE_COUNT = 2 * FOLD_COUNT
_MATCH_IOU = 0.5


class Fold(NamedTuple):
    """The indices of the images that select a point, and of the others, which are scored at that point."""

    selection: list[int]
    held_out: list[int]


def make_folds(image_count: int) -> list[Fold]:
    """Hold out each image once, at random but reproducibly, since a dataset's order may follow its content."""
    if image_count < MIN_SPLIT_IMAGE_COUNT:
        raise InputError(
            f"max_ap_drop needs at least {MIN_SPLIT_IMAGE_COUNT} images, to hold out a third of them, but got "
            f"{image_count}; pass a few hundred for a useful interval."
        )
    indices = random.Random(0).sample(range(image_count), image_count)
    held_out_sets = [set(indices[offset::FOLD_COUNT]) for offset in range(FOLD_COUNT)]
    return [Fold(sorted(set(indices) - held_out), sorted(held_out)) for held_out in held_out_sets]


class PointAccuracy(NamedTuple):
    ap: float | None
    agreement: float
    # From image indices to the AP on them or, without annotations, to the agreement in percent.
    compute_on_subset: Callable[[Sequence[int]], float]


class AccuracyScorer:
    """Scores each point's detections against the reference's, and against any annotations."""

    def __init__(
        self,
        reference: list[HostDetections],
        score_thresh: float,
        annotations: coco.Annotations | None,
        label_map: LabelMap,
    ) -> None:
        self._annotations, self._label_map = annotations, label_map
        accumulator = AgreementAccumulator()
        for result in map(_to_tensors, reference):
            accumulator.add(result, result)
        self._min_score = accumulator.compute_agreement(score_thresh).min_score
        self._confident = [_to_tensors(item.take(np.flatnonzero(item.scores >= self._min_score))) for item in reference]
        self._confident_counts = np.array([len(result["scores"]) for result in self._confident])
        if not (annotations or self._confident_counts.any()):
            raise InputError(
                f"the bundle detects nothing in {format_count(len(reference), 'image')} in FP32, so there is no "
                "agreement to measure; pass images that contain its classes."
            )

    def require_objects(self, folds: Sequence[Fold]) -> None:
        """Raise an `InputError` if a fold would select on images with nothing to detect, where any drop is 0."""
        has_objects = self._confident_counts > 0
        if self._annotations:
            image_ids = {item.image_id for item in self._annotations.annotations if not item.iscrowd}
            has_objects = np.array([image.id in image_ids for image in self._annotations.images])
        if not all(has_objects[indices].any() for indices, _ in folds):
            raise InputError(
                f"max_ap_drop needs objects in both the selection and the held-out images, and only "
                f"{has_objects.sum()} of the {len(has_objects)} images have any; pass more images with objects."
            )

    def score(self, detections: list[HostDetections]) -> PointAccuracy:
        matched_counts = np.array(list(map(self._count_matches, detections, self._confident)))

        def compute_agreement_percent(image_indices: Sequence[int]) -> float:
            expected_count = self._confident_counts[list(image_indices)].sum()
            return float(100 * matched_counts[list(image_indices)].sum() / expected_count) if expected_count else 100.0

        agreement = compute_agreement_percent(range(len(detections))) / 100
        if self._annotations is None:
            return PointAccuracy(None, agreement, compute_agreement_percent)
        rows = [row for index, item in enumerate(detections) for row in coco.make_rows(item, (0, 0), image_id=index)]
        scorer = CocoScorer(self._annotations, map_row_labels(rows, self._label_map), "bbox")
        return PointAccuracy(scorer.ap, agreement, scorer.compute_ap)

    def _count_matches(self, actual: HostDetections, expected: Detections) -> int:
        ious = compute_agreement([_to_tensors(actual)], [expected], self._min_score).ious
        return sum(iou >= _MATCH_IOU for iou in ious)


def _to_tensors(detections: HostDetections) -> Detections:
    return {key: torch.from_numpy(getattr(detections, key)) for key in ("boxes", "labels", "scores")}
