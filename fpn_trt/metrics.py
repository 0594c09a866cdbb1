"""Metrics for the agreement of two models' feature maps and detections, used by `verify` and the INT8 check."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fpn_trt.utils.aliases import Detections, LevelMaps
from fpn_trt.utils.text import format_count

CONFIDENT_SCORE = 0.5
MIN_AGREEMENT = 0.98
MAX_INT8_LEVEL_ERROR = 0.1  # Applies when there are fewer than `MIN_DETECTION_COUNT` detections.
MIN_DETECTION_COUNT = 50  # With fewer detections, one mismatch is not significant.
SCORE_THRESH_MARGIN = 0.05  # Rounding may remove a detection whose score is this close to `score_thresh`.
MATCH_IOU = 0.5  # The minimum IoU of two matched boxes.
MAX_SCORE_DRIFT, MIN_MASK_IOU, MAX_KEYPOINT_DISTANCE = 0.05, 0.85, 0.05


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual - expected‖ / ‖expected‖, or infinity if the shapes differ or a value is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    expected = expected.double()
    error = ((actual.to(expected) - expected).norm() / expected.norm().clamp(min=1e-30)).item()
    return error if math.isfinite(error) else math.inf


def compute_level_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: compute_relative_error(actual[name], level) for name, level in expected.items()}


def compute_max_level_errors(actual: LevelMaps, expected: LevelMaps) -> dict[str, float]:
    """Return, for each level, the largest relative error among the maps that `actual` has for it."""
    return {
        name: max(compute_relative_error(tensor, expected[name][key]) for key, tensor in maps.items())
        for name, maps in actual.items()
    }


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (N, M) IoUs of (N, 4) and (M, 4) boxes.

    Unlike in torchvision, equal zero-area boxes have an IoU of 1, and a non-finite box has 0.
    """
    a, b = first[:, None], second[None]
    intersections = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    is_equal = ((a - b).abs() < 0.5).all(-1)  # Within half a pixel, for degenerate boxes.
    return torch.where(is_equal & (areas < 1), 1.0, (intersections / (areas - intersections)).nan_to_num(0.0, 0.0, 0.0))


class _Match(NamedTuple):
    """A reference detection's score and its differences from its match. `iou` is 0 if it is unmatched."""

    score: float
    iou: float = 0.0
    score_drift: float | None = None
    mask_iou: float | None = None
    keypoint_distance: float | None = None


class Agreement(NamedTuple):
    """The agreement among detections that score at least `min_score`. The last three fields are means over matches."""

    min_score: float
    ious: tuple[float, ...]  # The IoU of each reference detection with its match.
    extra_count: int  # Actual detections that match no reference detection.
    non_finite_count: int  # Actual results that contain NaN or infinity.
    score_drift: float | None
    mask_iou: float | None
    keypoint_distance: float | None  # As a fraction of the box's diagonal.

    @property
    def reference_count(self) -> int:
        return len(self.ious)

    def get_match_rate(self, iou: float) -> float:
        """Return the fraction of reference detections that are matched at `iou`, or NaN if there are none."""
        return sum(overlap >= iou for overlap in self.ious) / self.reference_count if self.ious else math.nan

    def get_match_rates(self) -> dict[str, float]:
        return {str(iou): self.get_match_rate(iou) for iou in (0.5, 0.75, 0.9) if self.ious}

    def find_failures(self, min_agreement: float) -> dict[str, str]:
        """Return a message for each result key ("boxes", "scores", "masks", "keypoints") that is out of tolerance."""
        count, missed_count = self.reference_count, sum(overlap < MATCH_IOU for overlap in self.ious)
        max_mismatch_count = max((1 - min_agreement) * count + 1e-9, 1 < count < MIN_DETECTION_COUNT)
        failures = defaultdict[str, list[str]](list)
        if self.non_finite_count:
            failures["boxes"].append(f"found NaN or infinity in {format_count(self.non_finite_count, 'result')}")
        if not count:
            failures["boxes"].append("the reference detects nothing in these images, so nothing could be compared")
        if missed_count > max_mismatch_count:
            failures["boxes"].append(
                f"{missed_count} of {format_count(count, 'detection')} not matched (needed: {min_agreement:.1%})"
            )
        if self.extra_count > max_mismatch_count:
            failures["boxes"].append(
                f"{format_count(self.extra_count, 'extra detection')} beside the reference's {count}"
            )
        if (self.score_drift or 0) > MAX_SCORE_DRIFT:
            failures["scores"].append(
                f"scores differ by {self.score_drift:.3f} on average (allowed: {MAX_SCORE_DRIFT})"
            )
        if self.mask_iou is not None and self.mask_iou < MIN_MASK_IOU:
            failures["masks"].append(f"masks have a mean IoU of {self.mask_iou:.3f} (needed: {MIN_MASK_IOU})")
        if (distance := self.keypoint_distance or 0) > MAX_KEYPOINT_DISTANCE:
            failures["keypoints"].append(
                f"keypoints are off by {distance:.1%} of their boxes (allowed: {MAX_KEYPOINT_DISTANCE:.0%})"
            )
        return {key: "; ".join(messages) for key, messages in failures.items()}


class AgreementAccumulator:
    """Accumulates an `Agreement` one image at a time, and stores only a few scalars per detection."""

    def __init__(self) -> None:
        self.image_count, self._non_finite_count, self._matches, self._extra_scores = (
            0,
            0,
            list[_Match](),
            list[float](),
        )
        self._level_errors = defaultdict[str, list[float]](list)

    def add_level_errors(self, errors: Mapping[str, float]) -> None:
        for name, error in errors.items():
            self._level_errors[name].append(error)

    def get_mean_level_errors(self) -> dict[str, float]:
        """Return each level's relative error, averaged over the images."""
        return {name: sum(errors) / len(errors) for name, errors in self._level_errors.items()}

    def add(self, actual: Detections, expected: Detections) -> None:
        """Match one image's detections one to one within each label.

        In order of descending score, each `expected` detection takes the unmatched `actual` one with the highest IoU. A
        match may have any score, so that 0.49 against 0.51 is not a miss.
        """
        self.image_count += 1
        self._non_finite_count += not all(
            value.sum().isfinite() for value in actual.values() if isinstance(value, Tensor)
        )
        expected_boxes, expected_scores = expected["boxes"].cpu().float(), expected["scores"].cpu()
        same_label = expected["labels"].cpu()[:, None] == actual["labels"].cpu()
        pairwise_ious = box_iou(expected_boxes, actual["boxes"].cpu().float()) * same_label
        ious = torch.nn.functional.pad(pairwise_ious, (0, 1)).numpy()  # `argmax` needs at least one column.
        unmatched_scores = dict(enumerate(actual["scores"].tolist()))
        for row in expected_scores.argsort(descending=True, stable=True).tolist():
            score, column = expected_scores[row].item(), int(ious[row].argmax())
            if (iou := float(ious[row, column])) < MATCH_IOU:
                self._matches.append(_Match(score))
                continue
            ious[:, column] = 0
            score_drift = abs(unmatched_scores.pop(column) - score)
            mask_iou = _compute_mask_iou(actual, column, expected, row)
            keypoint_distance = _compute_keypoint_distance(actual, column, expected, row)
            self._matches.append(_Match(score, iou, score_drift, mask_iou, keypoint_distance))
        self._extra_scores += unmatched_scores.values()

    def compute_agreement(self, score_thresh: float = 0.0, min_score: float | None = None) -> Agreement:
        """Return the agreement among the detections that score at least `min_score`.

        The default selects the confident detections or, if the reference has none, its top three or so per image.
        """
        if min_score is None:
            scores = sorted((match.score for match in self._matches), reverse=True)
            min_score = max(CONFIDENT_SCORE, score_thresh + SCORE_THRESH_MARGIN)
            if scores and scores[0] < min_score:
                min_score = scores[min(3 * self.image_count - 1, (len(scores) - 1) // 2)]
        matches = [match for match in self._matches if match.score >= min_score]
        columns = ([match[index] for match in matches if match[index] is not None] for index in (2, 3, 4))
        means = [sum(values) / len(values) if values else None for values in columns]  # type: ignore[arg-type]
        extra_count = sum(not score < min_score for score in self._extra_scores)
        return Agreement(min_score, tuple(match.iou for match in matches), extra_count, self._non_finite_count, *means)


def _compute_mask_iou(actual: Detections, actual_index: int, expected: Detections, expected_index: int) -> float | None:
    """Return the soft IoU of two masks' probabilities, so that pixels near 0.5 do not count as errors.

    If `expected` has boolean masks, as Detectron2's are, the actual mask is thresholded too.
    """
    if "masks" not in expected or "masks" not in actual:
        return 0.0 if "masks" in expected else None
    actual_mask, expected_mask = actual["masks"][actual_index], expected["masks"][expected_index].float()
    actual_mask = (actual_mask >= 0.5 if expected["masks"].dtype == torch.bool else actual_mask).to(expected_mask)
    return ((actual_mask.minimum(expected_mask).sum() + 1) / (actual_mask.maximum(expected_mask).sum() + 1)).item()


def _compute_keypoint_distance(
    actual: Detections, actual_index: int, expected: Detections, expected_index: int
) -> float | None:
    """Return the mean distance between two detections' keypoints, as a fraction of the expected box's diagonal."""
    if (
        "keypoints" not in expected
        or "keypoints" not in actual
        or actual["keypoints"].shape[1:] != expected["keypoints"].shape[1:]
    ):
        return 1.0 if "keypoints" in expected else None
    expected_points, box = (
        expected["keypoints"][expected_index, :, :2].float(),
        expected["boxes"][expected_index].float(),
    )
    distances = (actual["keypoints"][actual_index, :, :2].to(expected_points) - expected_points).norm(dim=1)
    return (distances / (box[2:] - box[:2]).clamp(min=1).norm()).mean().item()


def compute_agreement(
    actual: Iterable[Detections], expected: Iterable[Detections], min_score: float | None = None
) -> Agreement:
    accumulator = AgreementAccumulator()
    for actual_result, expected_result in zip(actual, expected, strict=True):
        accumulator.add(actual_result, expected_result)
    return accumulator.compute_agreement(min_score=min_score)
