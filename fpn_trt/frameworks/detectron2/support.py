"""Check that a Detectron2 model can be compiled, and find its modules that run custom code at inference.

A head that differs only in its layers is traced, whatever its class.
"""

from collections.abc import Sequence
from typing import Any

from detectron2.layers import ROIAlign
from detectron2.modeling import box_regression, meta_arch, roi_heads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

from fpn_trt.errors import ModelError
from fpn_trt.frontend.customization import find_customization, find_hooked_modules, find_overrides
from fpn_trt.schema.spec import FeatureSpec

DETECTOR_CLASSES = (meta_arch.PanopticFPN, meta_arch.GeneralizedRCNN, meta_arch.RetinaNet, FCOS)
BRANCH_HEAD_CLASSES = {"mask": roi_heads.BaseMaskRCNNHead, "keypoint": roi_heads.BaseKeypointRCNNHead}
_ROI_HEADS_CLASSES = (CascadeROIHeads, roi_heads.StandardROIHeads)
type Reasons = dict[str, str | None]  # By path: how a module is customized, or None if it is builtin.


def require_supported(model: Any, caller: str) -> None:
    first_stage = getattr(model, "proposal_generator", model)
    if not isinstance(model, DETECTOR_CLASSES):
        reason = f"is a {type(model).__name__}"
    elif getattr(getattr(first_stage, "anchor_generator", None), "box_dim", 4) != 4:
        reason = "has rotated boxes"
    elif len(model.backbone.output_shape()) == 1:
        reason = "has one level and no FPN, as C4 and DC5 models do"
    elif first_stage is None:
        reason = "has no RPN, and takes its proposals from a file"
    else:
        return
    raise ModelError(
        f"{caller} takes Detectron2's Faster, Mask, Keypoint and Cascade R-CNN, Panoptic FPN, RetinaNet and FCOS, on "
        f"an FPN and with upright boxes, but this model {reason}. Use `compile_backbone`, which leaves the heads in "
        "PyTorch."
    )


def get_box_stages(heads: Any) -> list[tuple[Any, Any]]:
    """Return (head, predictor) for each stage of a cascade, or for the only stage."""
    if isinstance(heads, CascadeROIHeads):
        return list(zip(heads.box_head, heads.box_predictor, strict=True))[: heads.num_cascade_stages]
    return [(heads.box_head, heads.box_predictor)]


def find_custom_modules(model: Any, features: FeatureSpec) -> dict[str, str]:
    """Return the reason, by path, for each custom module outside the backbone. The model's own path is ''."""
    reasons: Reasons = {"": find_customization(model, *DETECTOR_CLASSES) or find_unsupported_format(model)}
    if not isinstance(model, meta_arch.GeneralizedRCNN):
        reasons |= _check_first_stage(model, "", "head", model.head_in_features, features)
        if model.max_detections_per_image < 1:
            reasons[""] = "has no limit on its detections"
        return {path: reason for path, reason in reasons.items() if reason}
    rpn, heads = model.proposal_generator, model.roi_heads
    reasons["proposal_generator"] = find_customization(rpn, RPN)
    reasons["roi_heads"] = find_customization(heads, *_ROI_HEADS_CLASSES)
    if not reasons["proposal_generator"]:
        reasons |= _check_first_stage(rpn, "proposal_generator.", "rpn_head", rpn.in_features, features)
    for prefix in list_builtin_roi_stages(heads):
        stage_reasons = _check_box_stage(heads, features) if prefix == "box" else _check_branch(heads, prefix, features)
        reasons |= {f"roi_heads.{path}": reason for path, reason in stage_reasons.items()}
    if not reasons["roi_heads"]:
        semantic = model.sem_seg_head if isinstance(model, meta_arch.PanopticFPN) else None
        if semantic is not None and not {*getattr(semantic, "in_features", [None])} <= {*heads.box_in_features}:
            reasons["sem_seg_head"] = "reads a level that the RoI heads do not"
    return {path: reason for path, reason in reasons.items() if reason}


def list_builtin_roi_stages(heads: Any) -> list[str]:
    """Return those of "box", "mask" and "keypoint" that `heads` has, and whose `_forward_` method is builtin."""
    prefixes = ["box", *(branch for branch in BRANCH_HEAD_CLASSES if getattr(heads, f"{branch}_on", False))]
    return [prefix for prefix in prefixes if is_builtin_method(heads, f"_forward_{prefix}", *_ROI_HEADS_CLASSES)]


def is_builtin_method(module: Any, name: str, *classes: type) -> bool:
    """Return whether `module` inherits one of `classes`, and its method `name` runs only Detectron2's code."""
    builtin_class = next((candidate for candidate in classes if isinstance(module, candidate)), None)
    return builtin_class is not None and not find_overrides(module, builtin_class, (name,))


def find_unsupported_format(model: Any) -> str | None:
    if len(model.pixel_mean) == 3 and getattr(model, "input_format", None) not in (None, "BGR", "RGB"):
        return f"takes {model.input_format} images"
    return None


def _get_strides(features: FeatureSpec, names: Sequence[str]) -> list[int | None]:
    strides = {level.name: level.stride for level in features.levels}
    return [strides.get(name) for name in names]


def _find_coder_customization(owner: Any) -> str | None:
    coder, coder_classes = (
        owner.box2box_transform,
        (box_regression.Box2BoxTransform, box_regression.Box2BoxTransformLinear),
    )
    if not getattr(coder, "normalize_by_size", True):
        return "does not normalize by size"
    return find_customization(coder, *coder_classes, entry_points=("apply_deltas",))


def _check_first_stage(owner: Any, prefix: str, head: str, names: Sequence[str], features: FeatureSpec) -> Reasons:
    anchors = owner.anchor_generator
    reason = find_customization(anchors, DefaultAnchorGenerator)
    if not reason and list(anchors.strides) != _get_strides(features, names):
        reason = f"has the strides {list(anchors.strides)}, which are not those of its levels"
    reasons = {f"{prefix}anchor_generator": reason, f"{prefix}box2box_transform": _find_coder_customization(owner)}
    return reasons | find_hooked_modules(getattr(owner, head), prefix + head)


def _find_pooler_customization(pooler: Any, names: Sequence[str], features: FeatureSpec) -> str | None:
    if reason := find_customization(pooler, ROIPooler):
        return reason
    if reason := next(filter(None, (find_customization(level, ROIAlign) for level in pooler.level_poolers)), None):
        return f"has a level that {reason}"
    is_ordered = [level.name for level in features.select_levels(tuple(names))] == list(names)
    if not is_ordered or [1 / level.spatial_scale for level in pooler.level_poolers] != _get_strides(features, names):
        return "has scales that are not those of its levels"
    if len({(level.sampling_ratio, level.aligned) for level in pooler.level_poolers}) > 1:
        return "samples its levels in different ways"
    return None


def _check_box_stage(heads: Any, features: FeatureSpec) -> Reasons:
    reasons: Reasons = {"box_pooler": _find_pooler_customization(heads.box_pooler, heads.box_in_features, features)}
    reasons |= find_hooked_modules(heads.box_head, "box_head") | find_hooked_modules(
        heads.box_predictor, "box_predictor"
    )
    for _, predictor in (stages := get_box_stages(heads)):
        reason = find_customization(predictor, roi_heads.FastRCNNOutputLayers, entry_points=("inference",))
        if not reason and getattr(predictor, "use_sigmoid_ce", False):
            reason = "scores with a sigmoid"
        if not reason and predictor is stages[-1][1] and predictor.test_topk_per_image < 1:
            reason = "has no limit on its detections"
        if reason:
            reasons["box_predictor"] = reason
        elif reason := _find_coder_customization(predictor):
            reasons["box_predictor.box2box_transform"] = reason
    return reasons


def _check_branch(heads: Any, branch: str, features: FeatureSpec) -> Reasons:
    pooler, names, head = (getattr(heads, f"{branch}_{suffix}") for suffix in ("pooler", "in_features", "head"))
    if reason := find_customization(head, BRANCH_HEAD_CLASSES[branch], allowed=("layers",)):
        return {f"{branch}_head": reason}  # Its pooler stays with it, and may be None.
    reasons: Reasons = {f"{branch}_pooler": _find_pooler_customization(pooler, names, features)}
    return reasons | find_hooked_modules(head, f"{branch}_head")
