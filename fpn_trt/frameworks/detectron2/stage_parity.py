"""Compare each builtin stage of a Detectron2 model with custom modules with its replacement, as `parity_check` does."""

from functools import partial
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, ImageList, Instances

from fpn_trt.frameworks import parity
from fpn_trt.frameworks.detectron2 import parity_check, postprocess, settings
from fpn_trt.frameworks.detectron2.box_detector import convert_without_branches, has_only_custom_branches
from fpn_trt.frameworks.detectron2.conventions import as_detections
from fpn_trt.frameworks.detectron2.stages import BOX_STAGE, DENSE_STAGE, POSTPROCESS_STAGE, RPN_STAGE, list_stages
from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.graph.probes import make_probe_noise
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.text import escape_text


def find_stage_errors(source: ImportedDetector) -> dict[str, str]:
    """Return the reason, by path, for each stage of `source` whose replacement gives other results."""
    reasons = {stage.path: _find_stage_error(source, stage) for stage in list_stages(source)}
    if not any(reasons.values()) and has_only_custom_branches(source):
        reasons[""] = parity_check.find_parity_error(*convert_without_branches(source.model, source))
    return {path: reason for path, reason in reasons.items() if reason}


def _find_stage_error(source: ImportedDetector, stage: Stage) -> str | None:
    if stage is not POSTPROCESS_STAGE:
        return parity.compare_on_noise(partial(_compare_stage, source, stage))
    runner = StageRunner.from_modules(source.backbone.features, {})
    arguments = [dict(zip(("height", "width"), parity.ORIGINAL_SIZE, strict=True))], [parity.RESIZED_SIZE]
    try:
        with torch.autocast("cpu", enabled=False):
            functions = partial(postprocess.postprocess_batch, runner), GeneralizedRCNN._postprocess
            outputs = [function([_make_raw_instances()], *arguments)[0] for function in functions]
        actual, expected = (_flatten_output(output) for output in outputs)
        # A probability may be within rounding error of the threshold.
        is_same = (actual.pop("pred_masks") != expected.pop("pred_masks")).sum() <= 2
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    except Exception:  # Edited code may also need other inputs, or return something else.
        is_same = False
    return None if is_same else "postprocesses in another way than an unchanged Detectron2 does"


def _make_raw_instances() -> Instances:
    """Return instances before postprocessing. One box needs clipping, one is thin, and one lies outside the image."""
    boxes = Boxes(torch.tensor([*parity.BOXES, (-9, -5, 170, 130), (8, 8, 8.5, 40), (165, 9, 180, 30)]))
    masks, keypoints = (make_probe_noise((len(boxes), *shape), 4.0) for shape in [(1, 14, 14), (2, 3)])
    fields = {"scores": torch.linspace(0.99, 0.01, len(boxes)), "pred_classes": torch.arange(len(boxes))}
    return Instances(
        parity.RESIZED_SIZE, pred_boxes=boxes, pred_masks=masks.sigmoid(), pred_keypoints=keypoints, **fields
    )


def _flatten_output(output: dict[str, Any]) -> dict[str, Any]:
    fields = output.pop("instances").get_fields()
    return output | fields | {"pred_boxes": fields["pred_boxes"].tensor}


def _compare_stage(source: ImportedDetector, stage: Stage, peak: float) -> tuple[str | None, bool]:
    noise = parity.NoiseBackbone(source.backbone.features, source.backbone.preprocessing, peak)
    model = snapshot_module(source.model, {source.model.backbone: noise}, keep_hooks=False)
    settings.set_thresholds(model, {"score_thresh": 0.0, "detections_per_img": 12})
    if stage is RPN_STAGE:
        model.proposal_generator.pre_nms_topk[False], model.proposal_generator.post_nms_topk[False] = 50, 32
    elif stage is DENSE_STAGE:
        model.test_topk_candidates = 50
    owner = stage.get_owner(model)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            runner = StageRunner.from_modules(source.backbone.features, stage.get_networks(source))
            methods = partial(stage.run, runner, owner), stage.get_method(owner)
            outputs = [method(*_make_arguments(stage, model)) for method in methods]
            (actual,), (expected,) = (output[0] if stage is RPN_STAGE else output for output in outputs)
            extra_fields = expected.get_fields().keys() - actual.get_fields().keys()
            return parity.describe_difference(
                _as_detections(actual), _as_detections(expected), extra_fields, "Detectron2"
            )
        except Exception as error:  # Custom code may give the stage other inputs than the backbone's levels.
            return f"fails on the backbone's levels ({type(error).__name__}: {escape_text(error):.100})", False


def _make_arguments(stage: Stage, model: Any) -> tuple[Any, ...]:
    """Return new arguments for the method of `stage`. The backbone of `model` is a `NoiseBackbone`."""
    size, batch = parity.RESIZED_SIZE, torch.zeros(1, 1, *model.backbone.padded_size)
    images, levels, boxes = ImageList(batch, [size]), model.backbone(batch), Boxes(torch.tensor(parity.BOXES))
    if stage is RPN_STAGE:
        return images, levels
    if stage is DENSE_STAGE:
        maps = [levels[name] for name in model.head_in_features]
        return images, maps, model.head(maps)
    scores = torch.linspace(0.9, 0.1, len(boxes))
    if stage is BOX_STAGE:
        return levels, [Instances(size, proposal_boxes=boxes, objectness_logits=scores)]
    labels = torch.arange(len(boxes)) % model.roi_heads.num_classes
    return levels, [Instances(size, pred_boxes=boxes, scores=scores, pred_classes=labels)]


def _as_detections(instances: Instances) -> Detections:
    if instances.has("proposal_boxes"):
        scores = instances.objectness_logits.sigmoid()
        return {"boxes": instances.proposal_boxes.tensor, "scores": scores, "labels": torch.zeros_like(scores).long()}
    detections = as_detections(instances)
    return detections | ({"masks": instances.pred_masks} if "masks" in detections else {})
