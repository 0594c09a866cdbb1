"""Compare a Detectron2 model's heads with this package's, on random feature maps.

Detectron2 is often installed from a clone and edited in place, and has changed much since its last release. Its
classes and functions still count as builtin in both cases, so only their results reveal a difference.
"""

from functools import partial
from typing import Any

import torch

from fpn_trt.frameworks.detectron2 import settings
from fpn_trt.frameworks.detectron2.conventions import as_detections
from fpn_trt.frameworks.parity import (
    ORIGINAL_SIZE,
    RESIZED_SIZE,
    NoiseBackbone,
    compare_on_noise,
    describe_difference,
    reduce_limits,
    run_own_heads,
)
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.utils.text import escape_text

KNOWN_FIELDS = {"pred_boxes", "scores", "pred_classes", "pred_masks", "pred_keypoints", "pred_keypoint_heatmaps"}


def find_parity_error(model: Any, definition: DetectorDefinition) -> str | None:
    """Return how the heads of the snapshot `model` differ from those of `definition` beyond rounding, or None."""
    return compare_on_noise(partial(_compare_heads, model, definition))


def _compare_heads(model: Any, definition: DetectorDefinition, peak: float) -> tuple[str | None, bool]:
    """Return the difference on noise of amplitude `peak`, if any, and whether a score is saturated."""
    spec = reduce_limits(definition.spec)
    noise, image = (
        NoiseBackbone(spec.features, spec.preprocessing, peak),
        torch.zeros(spec.preprocessing.channels, *RESIZED_SIZE, dtype=torch.float32),
    )
    heads = snapshot_module(model, {model.backbone: noise}, keep_hooks=False)
    settings.apply_spec(heads, spec)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            (output,) = heads([{"image": image, "height": ORIGINAL_SIZE[0], "width": ORIGINAL_SIZE[1]}])
            names, expected = {*output, *output["instances"].get_fields()}, as_detections(output["instances"])
        except Exception as error:  # Edited code may need more than an image, or return something else.
            return f"fails on a plain image ({type(error).__name__}: {escape_text(error):.100})", False
        actual = run_own_heads(definition.networks, spec, noise)
    extra_fields = names - KNOWN_FIELDS - {"instances", "sem_seg", "panoptic_seg"}
    return describe_difference(actual, expected, extra_fields, "Detectron2")
