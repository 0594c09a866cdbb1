"""Check that an MMDetection model can be compiled, and find the modules and settings that a spec cannot express.

A dense head or a mask head that differs only in its layers is traced, whatever its class.
"""

from inspect import getattr_static
from typing import Any

from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder, DistancePointBBoxCoder, MlvlPointGenerator
from torch import nn

from fpn_trt.errors import ModelError
from fpn_trt.frameworks.mmdetection import convert
from fpn_trt.frameworks.mmdetection.conventions import get_type_name, parse_pipeline
from fpn_trt.frontend.customization import (
    find_customization,
    find_hooked_modules,
    find_overrides,
    list_subclass_references,
)
from fpn_trt.schema.spec import FeatureSpec

type Reasons = dict[str, str | None]  # By path: how a module is customized, or None if it is builtin.
BOX_HEAD_PATH, MASK_HEAD_PATH = "roi_head.bbox_head", "roi_head.mask_head"
_DETECTOR_CLASSES = (models.TwoStageDetector, models.SingleStageDetector)
_ROI_HEAD_CLASSES = (models.CascadeRoIHead, models.StandardRoIHead)
# The names that MMDetection's inference code imports from mmcv and MMEngine.
_FOREIGN_NAMES = ("batched_nms", "InstanceData", "PixelData", "is_seq_of")
# Inference calls these methods from torch's and MMEngine's base classes, so no entry point leads to them.
_INHERITED_METHODS = ("__call__", "test_step", "_run_forward", "cast_data")
_NMS_KEYS = ("type", "iou_threshold", "iou_thr", "split_thr")


def require_supported(model: Any, caller: str) -> None:
    if not isinstance(model, _DETECTOR_CLASSES):
        reason = f"is a {type(model).__name__}"
    elif isinstance(model, models.TwoStageDetector) and not (
        model.with_rpn and model.with_roi_head and model.with_bbox
    ):
        reason = "lacks an RPN or a box head"
    else:
        return
    raise ModelError(
        f"{caller} takes MMDetection's one-stage detectors and R-CNNs, but this model {reason}. Use "
        "`compile_backbone`, which leaves the heads in PyTorch."
    )


def _find_override(instance: Any, entry_point: str, *classes: type, allowed: tuple[str, ...] = ()) -> str | None:
    if reason := find_customization(instance, *classes, entry_points=(entry_point,), allowed=_FOREIGN_NAMES + allowed):
        return reason
    builtin_class = next(candidate for candidate in classes if isinstance(instance, candidate))
    names = (name for name in _INHERITED_METHODS if name in dir(builtin_class))
    overrides = (name for name in names if getattr_static(instance, name) is not getattr_static(builtin_class, name))
    return next((f"runs its own {name}" for name in overrides), None)


def _add_prefix(prefix: str, reasons: Reasons) -> dict[str, str]:
    """Return the `reasons` that are not None, with their paths under `prefix`."""
    return {f"{prefix}.{path}".strip("."): reason for path, reason in reasons.items() if reason}


def find_custom_modules(model: Any, features: FeatureSpec) -> dict[str, str]:
    """Return the reason, by path, for each custom module after the neck. The model's own path is ''."""
    model_reason = _find_override(model, "forward", *_DETECTOR_CLASSES, allowed=("_forward",))
    reasons: Reasons = {
        "": model_reason,
        "backbone": "is called by the model's own code" if model_reason and _uses_backbone_directly(model) else None,
        "data_preprocessor": _find_preprocessor_customization(model.data_preprocessor),
        "test_pipeline": parse_pipeline(model)[1],
    }
    if not isinstance(model, models.TwoStageDetector):
        return _add_prefix("", reasons) | _add_prefix("bbox_head", _check_dense_head(model.bbox_head, features))
    roi_head = model.roi_head
    reasons["roi_head"] = _find_override(roi_head, "predict", *_ROI_HEAD_CLASSES)
    custom_modules = (
        _add_prefix("", reasons) | check_rpn(model.rpn_head, features) | check_box_stage(roi_head, features)
    )
    if roi_head.with_mask and not reasons["roi_head"]:
        custom_modules |= _add_prefix("roi_head", _check_mask_stage(roi_head, features))
    return custom_modules


def _uses_backbone_directly(model: Any) -> bool:
    """Return whether custom code of `model` may expect a backbone and a neck, and not one module that has both."""
    builtin_class = next(candidate for candidate in _DETECTOR_CLASSES if isinstance(model, candidate))
    if "extract_feat" in find_overrides(model, builtin_class, ("extract_feat",)):
        return True
    return model.with_neck and not {"backbone", "neck"}.isdisjoint(list_subclass_references(model, builtin_class))


def _find_preprocessor_customization(preprocessor: Any) -> str | None:
    if reason := _find_override(preprocessor, "forward", models.DetDataPreprocessor):
        return reason
    return f"has pad_value={preprocessor.pad_value}" if preprocessor.pad_value else None


def _check_layers(module: nn.Module, path: str) -> Reasons:
    """Return the submodules of `module` that a graph cannot hold: those with hooks, and mmcv's operators."""
    operators = {
        name: f"is a {type(layer).__name__}, an operator of mmcv"
        for name, layer in module.named_modules(prefix=path)
        if any(base.__module__.startswith("mmcv.ops") for base in type(layer).__mro__)
    }
    return {**operators, **find_hooked_modules(module, path)}


def _find_test_cfg_customization(test_cfg: Any, *limit_keys: str) -> str | None:
    """Return how `test_cfg` differs from plain NMS with a limit in each of `limit_keys`, or None."""
    if not test_cfg or not (nms := test_cfg.get("nms")):
        return "has no nms"
    if (nms_type := get_type_name({"type": "nms", **nms})) != "nms":
        return f"has nms.type={nms_type!r}"
    if key := next((key for key, value in nms.items() if value and key not in _NMS_KEYS), None):
        return f"has nms.{key}={nms[key]!r}"
    return next((f"has no limit in {key}" for key in limit_keys if test_cfg.get(key, -1) < 1), None)


def _find_coder_customization(coder: Any, coder_class: type) -> str | None:
    reason = _find_override(coder, "decode", coder_class, allowed=("HorizontalBoxes",))
    if reason or coder_class is not DeltaXYWHBBoxCoder:
        return reason
    if coder.add_ctr_clamp:
        return "has add_ctr_clamp=True"
    return f"has target_means={coder.means}" if any(coder.means) else None


def _find_prior_customization(priors: Any, features: FeatureSpec) -> str | None:
    if reason := _find_override(priors, "grid_priors", AnchorGenerator, MlvlPointGenerator):
        return reason
    if list(map(tuple, priors.strides)) != [(level.stride, level.stride) for level in features.levels]:
        return f"has the strides {list(priors.strides)}, which are not those of its levels"
    return "has levels with different numbers of anchors" if len(set(priors.num_base_priors)) > 1 else None


def _check_first_stage(head: Any, features: FeatureSpec, *classes: type) -> Reasons:
    """Return the reasons for an RPN or a one-stage `head`, which must decode as the first of `classes` that it is."""
    if reason := _find_override(head, "predict", *classes):
        return {"": reason}
    if not getattr(head, "use_sigmoid_cls", False) or getattr(head.loss_cls, "custom_cls_channels", False):
        return {"": "does not score with a sigmoid"}
    return _check_layers(head, "") | _check_anchor_decoding(head, features)


def _check_anchor_decoding(head: Any, features: FeatureSpec) -> Reasons:
    """Return the reasons for the members that turn the predictions of an RPN or a one-stage `head` into boxes."""
    has_points = isinstance(head.prior_generator, MlvlPointGenerator) or isinstance(head, models.GFLHead)
    coder_class = DistancePointBBoxCoder if has_points else DeltaXYWHBBoxCoder
    return {
        "prior_generator": _find_prior_customization(head.prior_generator, features),
        "bbox_coder": _find_coder_customization(head.bbox_coder, coder_class),
        "test_cfg": _find_test_cfg_customization(head.test_cfg, "nms_pre", "max_per_img"),
    }


def check_rpn(rpn: Any, features: FeatureSpec) -> dict[str, str]:
    return _add_prefix("rpn_head", _check_first_stage(rpn, features, models.RPNHead))


def _check_dense_head(head: Any, features: FeatureSpec) -> Reasons:
    """A one-stage head filters by size in the original image, which equals a spec's filter only at a size of 0."""
    if any((reasons := _check_first_stage(head, features, models.GFLHead, BaseDenseHead)).values()):
        return reasons
    min_size = head.test_cfg.get("min_bbox_size", -1)
    keeps_inverted_boxes = min_size < 0 and convert.get_anchor_fields(head)["coding"].get("kind") == "signed distances"
    return {"test_cfg": f"has min_bbox_size={min_size}" if min_size > 0 or keeps_inverted_boxes else None}


def _find_extractor_customization(extractors: nn.Module, features: FeatureSpec) -> str | None:
    """Return how the RoI `extractors` of all stages differ from one RoIAlign over consecutive levels."""
    stages = convert.list_stage_modules(extractors)
    for extractor in stages:
        if reason := _find_override(extractor, "forward", models.SingleRoIExtractor):
            return reason
        if any(type(layer) is not RoIAlign or layer.pool_mode != "avg" for layer in extractor.roi_layers):
            return "has a layer that is not an averaging RoIAlign"
        strides = list(extractor.featmap_strides)
        doubling_strides = [strides[0] * 2**index for index in range(len(strides))]
        if not strides == doubling_strides == [level.stride for level in features.levels[: len(strides)]]:
            return f"has the strides {strides}, which are not those of consecutive levels"
    first, *others = (convert.get_pooling_fields(extractor, features) for extractor in stages)
    return "differs between stages" if any(fields != first for fields in others) else None


def _find_box_head_customization(head: Any, *, is_last: bool) -> str | None:
    for entry_point in "forward", "predict_by_feat", "regress_by_class":
        if reason := _find_override(head, entry_point, models.ConvFCBBoxHead, models.BBoxHead):
            return reason
    if head.custom_cls_channels or head.custom_activation:
        return f"scores with the activation of {type(head.loss_cls).__name__}"
    if not (head.with_cls and head.with_reg):
        return "lacks a classifier or a regressor"
    if not (is_last or head.reg_class_agnostic):
        return "has class-specific deltas before the last stage"
    reason = _find_coder_customization(head.bbox_coder, DeltaXYWHBBoxCoder)
    return reason and f"has a bbox_coder that {reason}"


def check_box_stage(roi_head: Any, features: FeatureSpec) -> dict[str, str]:
    """Return the reasons why `roi_head.predict_bbox` must run in PyTorch, by their paths from the model."""
    if reason := _find_override(roi_head, "predict_bbox", *_ROI_HEAD_CLASSES):
        return {"roi_head": reason}
    reasons = _add_prefix("roi_head", _check_box_members(roi_head, features))
    return reasons | _add_prefix("", _check_layers(roi_head.bbox_head, BOX_HEAD_PATH))


def _check_box_members(roi_head: Any, features: FeatureSpec) -> Reasons:
    """Return the reasons for the members of `roi_head` that `predict_bbox` uses."""
    heads = convert.list_stage_modules(roi_head.bbox_head)
    head_reasons = (_find_box_head_customization(head, is_last=head is heads[-1]) for head in heads)
    return {
        "bbox_roi_extractor": _find_extractor_customization(roi_head.bbox_roi_extractor, features),
        "bbox_head": next(filter(None, head_reasons), None),
        "shared_head": "runs between the pooling and the heads" if roi_head.with_shared_head else None,
        "test_cfg": _find_test_cfg_customization(roi_head.test_cfg, "max_per_img"),
    }


def _check_mask_stage(roi_head: Any, features: FeatureSpec) -> Reasons:
    heads, threshold = (
        convert.list_stage_modules(roi_head.mask_head),
        (roi_head.test_cfg or {}).get("mask_thr_binary", -1),
    )
    head_reasons = (_find_override(head, "predict_by_feat", models.FCNMaskHead) for head in heads)
    return {
        "mask_roi_extractor": _find_extractor_customization(roi_head.mask_roi_extractor, features),
        "mask_head": next(filter(None, head_reasons), None),
        "test_cfg": None if 0 < threshold <= 1 else f"has mask_thr_binary={threshold}",
        **_check_layers(roi_head.mask_head, "mask_head"),
    }
