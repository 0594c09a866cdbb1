"""`evaluate`: COCO metrics for one detector, or for several side by side."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from fpn_trt.batch.image_job import detect_images
from fpn_trt.data import coco
from fpn_trt.data.categories import LabelMap, LabelNumbering, LabelSpace, format_label_map, map_row_labels, match_labels
from fpn_trt.data.coco_images import AnnotatedImages
from fpn_trt.errors import InputError
from fpn_trt.frameworks.import_model import find_model, get_backbone
from fpn_trt.measure.average_precision import (
    COCO_KEYPOINT_COUNT,
    ClassScore,
    CocoScorer,
    ThresholdScore,
    compute_jackknife,
    compute_margin,
)
from fpn_trt.measure.baseline import EagerDetector
from fpn_trt.measure.evaluate_swapped import SwappedEagerDetector
from fpn_trt.measure.targets import MeasurementTarget, find_runtime_info, open_target
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.detector import Detector
from fpn_trt.runtime.info import RuntimeInfo
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.progress import make_progress_bar
from fpn_trt.utils.text import escape_text, format_count

log = logging.getLogger(__name__)
EvaluationTarget = MeasurementTarget | nn.Module


class Evaluable(Protocol):
    """What `evaluate` needs to run a `Detector` or a PyTorch model."""

    preprocessing: Preprocessing
    has_masks: bool
    has_keypoints: bool

    @property
    def device(self) -> torch.device: ...

    def open_stream(self) -> InferenceStream: ...


@dataclass(frozen=True)
class Score:
    """One detector's metrics for one `kind` of result: "bbox", "segm" or "keypoints". AP and AR are in points."""

    detector: str
    kind: str
    ap: float
    ap50: float
    ap75: float
    ap_by_size: dict[str, float]  # For each of "small", "medium" and "large" that has annotations.
    ar: float  # At COCO's limit of 100 detections, or 20 for keypoints.
    at_threshold: ThresholdScore  # At the detector's `score_thresh`.
    best_f1: ThresholdScore  # The best among that threshold and all higher ones.
    classes: list[ClassScore]
    difference: float | None = None  # From the first detector's AP.
    margin: float | None = None  # The half-width of the 95% interval on `difference`.


@dataclass(frozen=True)
class Evaluation:
    images: int
    scores: list[Score]
    labels: dict[str, LabelMap]  # For each detector, the category id of each label.
    runtimes: dict[str, RuntimeInfo | None]  # For each detector. None for a model with no compiled part.


def evaluate(
    detectors: EvaluationTarget | Sequence[EvaluationTarget] | Mapping[str, EvaluationTarget],
    images: PathLike,
    annotations: PathLike,
    *,
    upright: bool | None = None,
    labels: LabelNumbering | None = None,
) -> Evaluation:
    """Measure box metrics, and mask or keypoint metrics where both the detector and the annotations have them.

    A PyTorch model runs its own code in FP32, on its compiled backbone if it has one. The first of `detectors` is the
    baseline of the others. `upright` says whether the images were annotated after EXIF rotation, if their sizes do not
    determine that. `labels` says whether labels are the category "ids" or follow the categories' "order", if both fit.
    """
    ground_truth = coco.read_annotations(annotations)
    annotated_images, targets = AnnotatedImages(images, ground_truth, upright), _name_targets(detectors)
    evaluation = Evaluation(len(ground_truth.images), [], {}, {})
    baselines = dict[str, tuple[float, np.ndarray]]()  # By IoU type: the first AP, and its jackknife.
    for name, target in targets:
        evaluable, detector, evaluation.runtimes[name] = _open_evaluable(target)
        label_map = evaluation.labels[name] = match_detector_labels(detector, name, ground_truth, labels)
        rows = map_row_labels(_detect_all(evaluable, annotated_images), label_map)
        iou_types, score_thresh = _select_iou_types(evaluable, rows, ground_truth), detector.score_thresh
        del evaluable, detector  # Free a loaded bundle's memory before the next one loads.
        for iou_type in iou_types:
            scorer = CocoScorer(ground_truth, rows, iou_type, by_size=True)
            score = _make_score(name, iou_type, scorer, score_thresh)
            if len(targets) > 1:
                jackknife = compute_jackknife(scorer.compute_ap, range(evaluation.images))
                if iou_type in baselines:
                    baseline_ap, baseline_jackknife = baselines[iou_type]
                    margin = compute_margin(baseline_jackknife, jackknife)
                    score = replace(score, difference=scorer.ap - baseline_ap, margin=margin)
                baselines.setdefault(iou_type, (scorer.ap, jackknife))
            evaluation.scores.append(score)
    return evaluation


def match_detector_labels(
    detector: Detector, name: str, annotations: coco.Annotations, numbering: LabelNumbering | None
) -> LabelMap:
    """Return the category id of each of the labels of `detector`, and log the mapping under `name`."""
    label_space = LabelSpace(
        detector.num_classes,
        detector.class_names,
        zero_is_foreground=not detector.has_background_label,
        contiguous=detector.contiguous_labels,
    )
    label_map = match_labels(label_space, annotations, numbering)
    log.info("Label -> category for %s: %s.", escape_text(name), format_label_map(label_map, annotations.categories))
    return label_map


def _name_targets(detectors: Any) -> list[tuple[str, EvaluationTarget]]:
    if isinstance(detectors, Mapping):
        return list(detectors.items())
    targets = detectors if isinstance(detectors, list | tuple) else [detectors]
    return [
        (str(target) if isinstance(target, str | os.PathLike) else f"detector {index}", target)
        for index, target in enumerate(targets)
    ]


def _open_evaluable(target: EvaluationTarget) -> tuple[Evaluable, Detector, RuntimeInfo | None]:
    """Return what runs `target`, a `Detector` that has its classes and settings, and its runtime info."""
    if isinstance(target, Detector | str | os.PathLike):
        detector = open_target(target)
        return detector, detector, detector.get_runtime_info()
    model = find_model(target)
    backbone = get_backbone(model)
    is_swapped = backbone is not model and isinstance(backbone, CompiledBackbone)
    evaluable = SwappedEagerDetector(model, backbone) if is_swapped else EagerDetector(model)  # type: ignore[arg-type]
    return evaluable, evaluable.described, find_runtime_info(model)


def _detect_all(detector: Evaluable, images: AnnotatedImages) -> list[coco.Row]:
    """Return the detections as COCO results, whose `image_id` is an index into `images`."""
    rows = list[coco.Row]()
    with closing(detect_images(detector, range(len(images)), images.open)) as results:  # type: ignore[arg-type]
        for index, image_rows, error in make_progress_bar("Evaluating", results, len(images)):
            if error:
                raise InputError(f"{error} Leaving it out would change the AP.")
            rows += [row | {"image_id": index} for row in image_rows]
    return rows


def _select_iou_types(detector: Evaluable, rows: list[coco.Row], annotations: coco.Annotations) -> list[str]:
    """Return the pycocotools IoU types that both `rows` and `annotations` have data for."""
    iou_types = ["bbox"]
    if (detector.has_masks or (rows and "segmentation" in rows[0])) and any(masks := annotations.get_masks()):
        iou_types.append("segm")
        if missing_count := masks.count(None):
            log.warning(
                "Mask AP ignores %d of %s with no usable mask.", missing_count, format_count(len(masks), "annotation")
            )
    keypoint_counts = {len(item.keypoints) / 3 for item in annotations.annotations if item.keypoints}
    if detector.has_keypoints and keypoint_counts:
        if keypoint_counts | {len(row["keypoints"]) // 3 for row in rows} == {COCO_KEYPOINT_COUNT}:
            iou_types.append("keypoints")
        else:
            log.warning(
                "There is no keypoint AP, which needs COCO's %d keypoints in the model and the annotations.",
                COCO_KEYPOINT_COUNT,
            )
    return iou_types


def _make_score(name: str, iou_type: str, scorer: CocoScorer, score_thresh: float) -> Score:
    at_threshold, best_f1 = scorer.compute_threshold_scores(score_thresh)
    return Score(
        detector=name,
        kind=iou_type,
        ap=scorer.ap,
        ap50=scorer.ap50,
        ap75=scorer.ap75,
        ap_by_size=scorer.get_ap_by_size(),
        ar=scorer.ar,
        at_threshold=at_threshold,
        best_f1=best_f1,
        classes=scorer.get_class_scores(),
    )
