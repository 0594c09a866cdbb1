"""Compare an MMDetection model's heads with this package's on random feature maps, to notice a fork or an edit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from fpn_trt.frameworks import parity
from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frameworks.mmdetection import settings
from fpn_trt.frameworks.mmdetection.conventions import as_detections
from fpn_trt.frameworks.mmdetection.convert import get_first_stage
from fpn_trt.frameworks.mmdetection.hybrid import RPN_STAGE, list_stages
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.text import escape_text

_KNOWN_FIELDS = {"bboxes", "scores", "labels", "masks"}
_METAINFO = {
    "img_shape": parity.RESIZED_SIZE,
    "ori_shape": parity.ORIGINAL_SIZE,
    "scale_factor": [parity.RESIZED_SIZE[axis] / parity.ORIGINAL_SIZE[axis] for axis in (1, 0)],
}


class _NoiseLevels(parity.NoiseBackbone):
    def forward(self, images: Tensor) -> Any:
        return tuple(super().forward(images).values())


def find_parity_error(model: Any, definition: DetectorDefinition) -> str | None:
    """Return how the heads of the snapshot `model` differ from those of `definition` beyond rounding, or None.

    Saturated scores tie, and MMDetection's sort is not stable, so only an amplitude that saturates none is conclusive.
    """
    return parity.compare_on_noise(partial(_compare_heads, model, definition), has_stable_ties=False)


def find_stage_errors(source: ImportedDetector) -> dict[str, str]:
    """Return the reason, by path, for each builtin stage of `source` whose replacement gives other results."""
    reasons = {
        stage.path: parity.compare_on_noise(partial(_compare_stage, source, stage), has_stable_ties=False)
        for stage in list_stages(source)
    }
    return {path: reason for path, reason in reasons.items() if reason}


def _drop_empty_boxes(detections: Detections) -> Detections:
    """An RoI head keeps empty boxes, whose masks depend on the device in MMDetection."""
    is_nonempty = (detections["boxes"][:, 2:] > detections["boxes"][:, :2]).all(dim=1)
    return {key: value[is_nonempty] for key, value in detections.items()}


def _compare_heads(model: Any, definition: DetectorDefinition, peak: float) -> tuple[str | None, bool]:
    """Return the difference on noise of amplitude `peak`, if any, and whether a score is saturated."""
    spec = parity.reduce_limits(definition.spec)
    noise = _NoiseLevels(spec.features, spec.preprocessing, peak)
    heads = snapshot_module(model, {model.backbone: noise}, keep_hooks=False)
    heads.neck = None
    settings.apply_spec(heads, spec)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            (output,) = heads(torch.zeros(1, 3, *noise.padded_size), [DetDataSample(metainfo=_METAINFO)], "predict")
            extra_fields, expected = {*output.pred_instances.keys()} - _KNOWN_FIELDS, as_detections(output)
        except Exception as error:  # Edited code may need more than an image, or return something else.
            return f"fails on a plain image ({type(error).__name__}: {escape_text(error):.100})", False
        actual = parity.run_own_heads(definition.networks, spec, noise)
        anchor_logits = get_first_stage(heads)(tuple(noise.levels.values()))[0]
    actual, expected = _drop_empty_boxes(actual), _drop_empty_boxes(expected)
    error_text, is_saturated = parity.describe_difference(actual, expected, extra_fields, "MMDetection")
    # MMDetection ranks anchors by their sigmoids, whose ties do not show in an R-CNN's or FCOS's final scores.
    is_saturated |= any(level.sigmoid().max() > parity.SATURATED_SCORE for level in anchor_logits)
    return error_text, is_saturated and not extra_fields


def _compare_stage(source: ImportedDetector, stage: Stage, peak: float) -> tuple[str | None, bool]:
    """As `_compare_heads`, for one stage."""
    features = source.backbone.features
    levels = tuple(parity.NoiseBackbone(features, source.backbone.preprocessing, peak).levels.values())
    owner = snapshot_module(stage.get_owner(source.model), keep_hooks=False)
    owner.test_cfg.update(
        {"nms_pre": 50, "max_per_img": 32} if stage is RPN_STAGE else {"score_thr": 0, "max_per_img": 12}
    )

    def run_method(method: Callable[..., Any]) -> InstanceData:
        copies = tuple(level.clone() for level in levels)
        if stage is RPN_STAGE:
            return method(copies, [DetDataSample(metainfo=_METAINFO)])[0]
        proposals = InstanceData(bboxes=torch.tensor(parity.BOXES, dtype=torch.float32))
        return method(copies, [_METAINFO], [proposals], owner.test_cfg, rescale=True)[0]

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            runner = StageRunner.from_modules(features, stage.get_networks(source))
            outputs = run_method(partial(stage.run, runner, owner)), run_method(stage.get_method(owner))
        except Exception as error:  # Custom code may give the stage other inputs than the backbone's levels.
            return f"fails on the backbone's levels ({type(error).__name__}: {escape_text(error):.100})", False
    actual, expected = (
        _drop_empty_boxes({"boxes": item.bboxes, "scores": item.scores, "labels": item.labels}) for item in outputs
    )
    return parity.describe_difference(actual, expected, {*outputs[1].keys()} - _KNOWN_FIELDS, "MMDetection")
