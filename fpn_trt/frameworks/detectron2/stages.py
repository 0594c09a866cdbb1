"""The builtin stages of a Detectron2 model that has custom modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from fpn_trt.errors import ModelError
from fpn_trt.frameworks.detectron2 import convert, postprocess, support
from fpn_trt.frameworks.detectron2.inputs import make_branch_fields, make_instances
from fpn_trt.frameworks.hybrid.runner import Levels, StageRunner
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.validation import translate_validation_errors


def _run_rpn(
    runner: StageRunner, rpn: Any, images: ImageList, features: Levels, gt_instances: None = None
) -> tuple[list[Instances], dict]:
    fields = convert.get_proposal_fields(rpn)
    logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
    proposals = runner.propose(fields, logits, deltas, images.tensor.shape[2:], images.image_sizes)
    return [
        Instances(size, proposal_boxes=Boxes(item["boxes"]), objectness_logits=item["scores"])
        for item, size in zip(proposals, images.image_sizes, strict=True)
    ], {}


def _run_box_stage(
    runner: StageRunner, heads: Any, features: Levels, proposals: list[Instances], targets: None = None
) -> list[Instances]:
    _, (_, delta_count), _ = runner.output_shapes["boxes"]
    fields = convert.get_box_fields(heads, class_agnostic=delta_count == 4, clip=False)
    boxes, sizes = [item.proposal_boxes.tensor for item in proposals], [item.image_size for item in proposals]
    return list(map(make_instances, runner.classify(fields, features, boxes, sizes), sizes))


def _run_branch(
    branch: str, runner: StageRunner, heads: Any, features: Levels, instances: list[Instances]
) -> list[Instances]:
    if fields := convert.get_branch_fields(branch, heads):
        detections = [{"boxes": item.pred_boxes.tensor, "labels": item.pred_classes} for item in instances]
        results = runner.run_branches(fields, features, detections, [item.image_size for item in instances])
        for item, result in zip(instances, results, strict=True):
            for name, value in make_branch_fields(result).items():
                item.set(name, value)
    return instances


def _run_dense_stage(
    runner: StageRunner, model: Any, images: ImageList, features: list[Tensor], predictions: Sequence[list[Tensor]]
) -> list[Instances]:
    fields = convert.get_dense_fields(model, clip=False)
    with translate_validation_errors("the model", ModelError):
        spec = DetectorSpec(architecture="", preprocessing=Preprocessing(), features=runner.features, **fields)
    detections = runner.detect_dense(spec, predictions, images.tensor.shape[2:], images.image_sizes)
    return list(map(make_instances, detections, images.image_sizes))


def _make_branch_stage(branch: str) -> Stage:
    children, build_networks = (f"{branch}_pooler", f"{branch}_head"), partial(convert.build_branch_networks, branch)
    return Stage(f"roi_heads._forward_{branch}", partial(_run_branch, branch), children, build_networks)


RPN_STAGE = Stage("proposal_generator.forward", _run_rpn, ("anchor_generator",))
BOX_STAGE = Stage(
    "roi_heads._forward_box",
    _run_box_stage,
    ("box_pooler", "box_head", "box_predictor"),
    convert.build_box_networks,
    ("test_score_thresh", "test_nms_thresh", "test_topk_per_image"),
)
DENSE_STAGE = Stage("forward_inference", _run_dense_stage, ("anchor_generator",))
POSTPROCESS_STAGE = Stage("inference", postprocess.run_inference)
_ROI_STAGES = {"box": BOX_STAGE} | {branch: _make_branch_stage(branch) for branch in support.BRANCH_HEAD_CLASSES}


def list_stages(source: ImportedDetector) -> list[Stage]:
    """Return the stages without a custom module. The head of an RPN or one-stage model is called, so it may be any."""
    model, paths = source.model, source.custom_modules.keys()
    if not isinstance(model, GeneralizedRCNN):
        is_builtin = support.is_builtin_method(model, DENSE_STAGE.path, *support.DETECTOR_CLASSES)
        blockers = paths & {DENSE_STAGE.path, "anchor_generator", "box2box_transform"}
        return [DENSE_STAGE] if is_builtin and not blockers and model.max_detections_per_image > 0 else []
    rpn_blockers = {
        f"proposal_generator{child}" for child in ("", ".forward", ".anchor_generator", ".box2box_transform")
    }
    stages = [] if paths & rpn_blockers else [RPN_STAGE]
    for prefix in support.list_builtin_roi_stages(model.roi_heads):
        if not any(path.startswith((f"roi_heads.{prefix}_", _ROI_STAGES[prefix].path)) for path in paths):
            stages.append(_ROI_STAGES[prefix])
    is_builtin = support.is_builtin_method(model, POSTPROCESS_STAGE.path, GeneralizedRCNN)
    if is_builtin and POSTPROCESS_STAGE.path not in paths:
        stages.append(POSTPROCESS_STAGE)
    return stages
