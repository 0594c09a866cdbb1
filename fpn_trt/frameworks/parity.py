"""Run this package's heads on random feature maps, and compare the results with those of a framework."""

import math
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.executors.interface import InputFormat
from fpn_trt.frontend.networks import run_on_levels
from fpn_trt.graph.probes import make_probe_noise
from fpn_trt.heads.detect import run_detection_heads
from fpn_trt.heads.ops.interface import BoxNetwork, FeatureLevel, FeatureMaps
from fpn_trt.heads.ops.torch_ops import TorchOps
from fpn_trt.heads.roi_heads import paste_masks
from fpn_trt.metrics import compute_agreement
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec, FeatureSpec
from fpn_trt.utils.aliases import Detections

RESIZED_SIZE, ORIGINAL_SIZE = (120, 160), (90, 120)
BOXES = [(4, 6, 150, 110), (20, 10, 61, 93), (70, 55, 155, 88), (101, 8, 124, 30), (0, 70, 48, 120), (33, 41, 97, 99)]
NOISE_PEAKS = 4.0, 0.5, 0.06  # Tried in order. Scores that round to 1 tie, and either side may break a tie.
SATURATED_SCORE = 0.9999


class NoiseBackbone(nn.Module):
    """A backbone that returns constant noise. It does not pad to a square, which would only take longer."""

    def __init__(self, features: FeatureSpec, preprocessing: Preprocessing, peak: float) -> None:
        super().__init__()
        self.size_divisibility, self.padding_constraints = preprocessing.divisor, dict[str, int]()
        self.padded_size = Preprocessing(divisor=preprocessing.divisor).get_padded_size([RESIZED_SIZE])
        self.levels = dict[str, Tensor]()
        for level in features.levels:
            size = (math.ceil(dim / (level.stride or dim)) for dim in self.padded_size)
            self.levels[level.name] = make_probe_noise((1, level.channels, *size), peak)

    def forward(self, _: Tensor) -> dict[str, Tensor]:
        return {name: level.clone() for name, level in self.levels.items()}


def reduce_limits(spec: DetectorSpec) -> DetectorSpec:
    """Return `spec` with low limits and no score threshold, so that it gives a few boxes."""
    spec = spec.replace_field("anchors.top_k", 50).replace_field("detections.score_thresh", 0)
    spec = spec.replace_field("detections.limit", 4 if spec.keypoints else 12)
    return spec.replace_field("proposals.limit", 32) if spec.proposals else spec


def run_own_heads(networks: Any, spec: DetectorSpec, noise: NoiseBackbone) -> Detections:
    """Run `TorchOps` around the modules that `networks` are traced from."""
    anchor_levels, ops = [noise.levels[level.name].clone() for level in spec.anchor_levels], TorchOps()
    maps = FeatureMaps(
        {level.name: FeatureLevel(noise.levels[level.name], level.stride or 0) for level in spec.pooled_levels},
        run_on_levels(networks["levels"].module, anchor_levels, list(spec.get_prediction_channels())),
        noise.padded_size,
        torch.tensor(
            [[*RESIZED_SIZE, ORIGINAL_SIZE[0] / RESIZED_SIZE[0], ORIGINAL_SIZE[1] / RESIZED_SIZE[1]]],
            dtype=torch.float32,
        ),
    )
    box_networks = {
        name: BoxNetwork(InputFormat(spec.features.select_levels(pooling.levels)[0].channels), networks[name].module)
        for name, pooling in spec.poolings.items()
    }
    results = run_detection_heads(ops, maps, box_networks, spec)
    detections = {key: rows[0, : results.detections.counts[0]] for key, rows in results.fields.items()}
    if spec.masks:
        detections["masks"] = paste_masks(ops, spec.masks, detections["masks"], detections["boxes"], ORIGINAL_SIZE)
    return detections


def compare_on_noise(
    compare: Callable[[float], tuple[str | None, bool]], *, has_stable_ties: bool = True
) -> str | None:
    """Return the difference that `compare` finds at the highest of `NOISE_PEAKS` that saturates no score.

    If all saturate, the difference at the lowest counts only if the framework `has_stable_ties`.
    """
    for peak in NOISE_PEAKS:
        error_text, saturated = compare(peak)
        if not (error_text and saturated):
            return error_text
    return error_text if has_stable_ties else None


def describe_difference(
    actual: Detections, expected: Detections, extra_fields: Set[str], library: str
) -> tuple[str | None, bool]:
    """Return how the `expected` results of `library`, with its `extra_fields`, differ, and if a score saturates."""
    if extra_fields:
        return f"also returns {min(extra_fields)}, so its {library} has been changed", False
    agreement = compute_agreement([actual], [expected], min_score=0)
    unmatched_count = agreement.extra_count + sum(iou < 0.95 for iou in agreement.ious)
    differs = {
        "boxes": unmatched_count > 2,  # A tie at the limit accounts for two.
        "scores": (agreement.score_drift or 0) > 1e-3,
        "masks": agreement.mask_iou is not None and agreement.mask_iou < 0.95,
        "keypoints": (agreement.keypoint_distance or 0) > 0.02,
    }
    error_text = next((f"gives other {key} than an unchanged {library} does" for key in differs if differs[key]), None)
    return error_text, bool((expected["scores"] > SATURATED_SCORE).any())
