"""Compare a standalone graph or engine with its model, before the file is written.

Export has no real images, and a trained model may detect nothing in a synthetic one. The comparison therefore sets the
graph's score threshold to 0, which changes one constant. Rounding can then admit one proposal whose classes fill the
results, so a mismatch on one image is retried on the next. An incorrect graph fails on all of them.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpn_trt.data.synthetic import generate_scene
from fpn_trt.errors import AccuracyError
from fpn_trt.graph.ir import Graph
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.heads.ops.onnx.onnx_ops import SCORE_THRESH_NAME
from fpn_trt.metrics import AgreementAccumulator
from fpn_trt.standalone.client import decode_outputs
from fpn_trt.standalone.metadata import ModelMetadata
from fpn_trt.utils.aliases import Detections, Precision
from fpn_trt.utils.text import format_count

type BatchFunction = Callable[[Tensor], Mapping[str, Tensor]]  # Maps a batch to the file's outputs, by name.
type DetectFunction = Callable[[Tensor], Detections]  # Maps a CPU image to its detections, on the CPU.
TEST_IMAGE_COUNT = 6
TIE_RTOL = 1e-4  # Scores within this relative difference are tied: rounding determines their order.


class Tolerance(NamedTuple):
    top_fraction: float  # The highest-scoring detections that are compared. Rounding adds and removes lower ones.
    min_match_rate: float  # Of the compared detections.
    max_score_drift: float
    compare_branches: bool = True  # Whether masks and keypoints are compared too.


TOLERANCES = {
    "fp32": Tolerance(top_fraction=1, min_match_rate=0.9, max_score_drift=0.01),
    "fp16": Tolerance(top_fraction=0.5, min_match_rate=0.8, max_score_drift=0.1),
    "int8": Tolerance(top_fraction=0.25, min_match_rate=0.5, max_score_drift=0.5, compare_branches=False),
}


def make_ort_runner(graph: Graph) -> BatchFunction:
    session, output_names = OrtSession(graph), graph.output_names
    return lambda images: dict(zip(output_names, session(images), strict=True))


def make_test_images(metadata: ModelMetadata) -> list[Tensor]:
    """Return synthetic (channels, *metadata.size) images. They have noise, since uniform areas give tied scores."""
    channels, (height, width) = metadata.spec.preprocessing.channels, metadata.size
    noise = torch.rand(channels, height, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    images = (generate_scene(seed, max(height, 32), max(width, 32))[0] for seed in range(TEST_IMAGE_COUNT))
    return [0.95 * image.repeat(channels, 1, 1)[:channels, :height, :width] + 0.05 * noise for image in images]


def replace_score_threshold(graph: Graph, score_thresh: float) -> Graph:
    """Return a copy of the standalone `graph` that uses `score_thresh`."""
    graph = graph.copy()
    graph.add_constant(SCORE_THRESH_NAME, np.array(score_thresh, np.float32))
    return graph


def make_unthresholded_detector(graph: Graph, metadata: ModelMetadata) -> DetectFunction:
    """Return a memoized function that runs `graph` on ONNX Runtime, with a score threshold of 0."""
    run_batch = make_ort_runner(replace_score_threshold(graph, 0))
    return cache(lambda image: decode_outputs(metadata, run_batch(image[None]), 0, metadata.size))


def _compute_score_drift(actual: Detections, expected: Detections) -> float:
    """Return the mean relative difference of the sorted scores, which is independent of how NMS breaks ties."""
    count = min(len(actual["scores"]), len(expected["scores"]))
    actual_scores, expected_scores = (item["scores"][:count].cpu().clamp(min=1e-12) for item in (actual, expected))
    return (actual_scores / expected_scores).log().abs().sum().item() / max(count, 1)


def find_mismatches(actual: Detections, expected: Detections, tolerance: Tolerance) -> list[str]:
    """Return a message for each bound of `tolerance` that `actual` exceeds. Tied detections are not matched."""
    scores = expected["scores"]
    actual_count, expected_count = len(actual["scores"]), len(scores)
    is_compared = ((scores[:, None] - scores).abs() <= TIE_RTOL * scores).sum(1) == 1
    is_compared[math.ceil(tolerance.top_fraction * expected_count) :] = False
    accumulator = AgreementAccumulator()
    accumulator.add(actual, {key: value[is_compared] for key, value in expected.items()})
    agreement = accumulator.compute_agreement(min_score=0)._replace(extra_count=0, score_drift=None)
    if not tolerance.compare_branches:
        agreement = agreement._replace(mask_iou=None, keypoint_distance=None)

    messages: list[str] = []
    if agreement.reference_count or agreement.non_finite_count:
        messages += agreement.find_failures(tolerance.min_match_rate).values()
    if not (drift := _compute_score_drift(actual, expected)) <= tolerance.max_score_drift:  # NaN fails too.
        messages.append(
            f"the sorted scores differ by {drift:.1%} on average (allowed: {tolerance.max_score_drift:.0%})"
        )
    if abs(actual_count - expected_count) > 2 + (1 - tolerance.min_match_rate) * expected_count:
        messages.append(f"got {format_count(actual_count, 'detection')} instead of {expected_count}")
    return messages


def _is_informative(expected: Detections) -> bool:
    """Return whether the top boxes are at least 2 pixels wide and high, by their median.

    One degenerate box at the image border can fill the results with its classes, which tests little of the graph.
    """
    min_dims = (expected["boxes"][:, 2:] - expected["boxes"][:, :2]).amin(dim=1)
    return len(min_dims) > 0 and bool(min_dims[: len(min_dims) // 2 + 1].median() >= 2)


def require_matching_detections(
    description: str,
    detect_actual: DetectFunction,
    detect_expected: DetectFunction,
    images: list[Tensor],
    precision: Precision,
    advice: str,
) -> None:
    """Raise `AccuracyError` unless both functions agree on one informative image, or on any if none is informative.

    The message starts with `description` and ends with `advice`.
    """
    informative: list[list[str]] = []
    uninformative: list[list[str]] = []
    for image in images:
        expected = detect_expected(image)
        mismatches = find_mismatches(detect_actual(image), expected, TOLERANCES[precision])
        if not _is_informative(expected):
            uninformative.append(mismatches)
        elif mismatches:
            informative.append(mismatches)
        else:
            return
    if all(mismatch_lists := informative or uninformative):
        raise AccuracyError(
            f"{description} fails on {len(mismatch_lists)} synthetic images. On the first, "
            f"{'; '.join(mismatch_lists[0])}. Nothing was written. {advice}"
        )
