"""Convert MMDetection's R-CNNs and one-stage detectors to definitions.

Each function takes a module in which `support` found no customization, and reads its current settings.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import GFLHead, TwoStageDetector
from mmdet.models.task_modules import DeltaXYWHBBoxCoder, MlvlPointGenerator
from torch import nn

from fpn_trt.errors import ModelError
from fpn_trt.frameworks.mmdetection import networks
from fpn_trt.frameworks.mmdetection.conventions import get_class_names
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.network import Network, TracedNetwork
from fpn_trt.schema.spec import BoxStage, FeatureSpec, check_class_name_count
from fpn_trt.utils.validation import translate_validation_errors

log = logging.getLogger(__name__)
MAX_LOG_SIZE = math.log(1000 / 16)  # The default `wh_ratio_clip` of `DeltaXYWHBBoxCoder.decode`, which no head sets.
DEFAULT_MASK_THRESHOLD = 0.5


def get_first_stage(model: Any) -> Any:
    """Return the head of `model` that scores anchors or points."""
    return model.rpn_head if isinstance(model, TwoStageDetector) else model.bbox_head


def list_stage_modules(module: nn.Module) -> list[Any]:
    """Return the heads or RoI extractors of a cascade's stages, or `module` as that of the only stage."""
    return list(module) if isinstance(module, nn.ModuleList) else [module]


def get_iou_threshold(test_cfg: Any) -> float:
    return test_cfg["nms"].get("iou_threshold", test_cfg["nms"].get("iou_thr"))


def _get_delta_coding_fields(coder: Any) -> dict[str, Any]:
    limits = {"min_log_size": -MAX_LOG_SIZE, "max_log_size": MAX_LOG_SIZE}
    return {"weights": [1 / std for std in coder.stds], "clip": coder.clip_border, **limits}


def get_distance_units(head: Any) -> tuple[str, list[int]]:
    """Return the `BoxCoding.kind` of the distances from the level network of `head`, and their pixels on each level."""
    tower_class, strides = networks.get_tower_class(head), [stride for stride, _ in head.prior_generator.strides]
    if tower_class is networks.FcosTowers:
        return ("distances", list(head.strides)) if head.norm_on_bbox else ("log distances", [1] * len(strides))
    if tower_class is networks.RtmdetTowers:
        return "log distances" if head.exp_on_reg else "signed distances", strides
    return ("distances", strides) if isinstance(head, GFLHead) else ("signed distances", [1] * len(strides))


def get_anchor_fields(head: Any) -> dict[str, Any]:
    """Return the `anchors` field of an RPN or a one-stage `head`, without its centerness."""
    priors, test_cfg = head.prior_generator, head.test_cfg
    has_points = isinstance(priors, MlvlPointGenerator)
    cells = [torch.zeros(1, 4)] * priors.num_levels if has_points else priors.base_anchors
    if isinstance(head.bbox_coder, DeltaXYWHBBoxCoder):
        coding = _get_delta_coding_fields(head.bbox_coder)
    else:  # Each reference box is a square of one unit around the point, or around the anchor's center.
        kind, units = get_distance_units(head)
        coding, unit_box = {"kind": kind, "clip": head.bbox_coder.clip_border}, torch.tensor([-0.5, -0.5, 0.5, 0.5])
        cells = [(cell + cell.roll(2, 1)) / 2 + unit * unit_box for cell, unit in zip(cells, units, strict=True)]
    min_size = test_cfg.get("min_bbox_size", -1)
    is_scaled = networks.get_tower_class(head) in (networks.FcosTowers, networks.UnscaledTowers)
    return {
        "cells": [cell.tolist() for cell in cells],
        "offset": priors.offset if has_points else 0,
        "spacing": "stride",
        "coding": coding | {"min_size": max(min_size, 0), "strict": min_size >= 0},
        "top_k": test_cfg["nms_pre"],
        "delta_scales": [layer.scale.item() for layer in head.scales] if is_scaled else None,
        "bins": head.reg_max + 1 if isinstance(head, GFLHead) else 1,
    }


def _get_selection_fields(test_cfg: Any) -> dict[str, Any]:
    """Return a `SelectionSpec`'s fields. Scores are positive, so a negative threshold equals 0."""
    thresholds = {"score_thresh": max(test_cfg.get("score_thr", 0), 0), "nms_thresh": get_iou_threshold(test_cfg)}
    return thresholds | {"limit": test_cfg["max_per_img"]}


def get_proposal_fields(rpn: Any) -> dict[str, Any]:
    return {"anchors": get_anchor_fields(rpn), "proposals": _get_selection_fields(rpn.test_cfg) | {"score_thresh": 0}}


def get_pooling_fields(extractor: Any, features: FeatureSpec) -> dict[str, Any]:
    """Return a `PoolingSpec`'s fields. A box of twice `finest_scale` is the smallest on the second level."""
    layer = extractor.roi_layers[0]
    return {
        "levels": tuple(features.names[: extractor.num_inputs]),
        "size": tuple(layer.output_size),
        "samples": max(0, layer.sampling_ratio),
        "aligned": layer.aligned,
        "canonical_size": extractor.finest_scale,
        "canonical_level": int(extractor.featmap_strides[0]).bit_length() - 1,
    }


def get_box_fields(roi_head: Any, features: FeatureSpec) -> dict[str, Any]:
    """Return the `boxes` and `detections` fields. Empty boxes are kept."""
    *earlier_heads, last_head = list_stage_modules(roi_head.bbox_head)
    boxes = {
        "pooling": get_pooling_fields(list_stage_modules(roi_head.bbox_roi_extractor)[0], features),
        "coding": _get_delta_coding_fields(last_head.bbox_coder),
        "background": "last",
        "class_agnostic": last_head.reg_class_agnostic,
        "cascade": [_get_delta_coding_fields(head.bbox_coder) for head in earlier_heads],
        "average_logits": bool(earlier_heads),
    }
    return {"boxes": boxes, "detections": _get_selection_fields(roi_head.test_cfg)}


def _get_mask_fields(roi_head: Any, features: FeatureSpec) -> dict[str, Any]:
    """Return the `masks` field. Masks stay probabilities if the threshold is the one that their consumers apply."""
    threshold = roi_head.test_cfg["mask_thr_binary"]
    return {
        "pooling": get_pooling_fields(list_stage_modules(roi_head.mask_roi_extractor)[0], features),
        "pasting": "sampled",
        "threshold": None if threshold == DEFAULT_MASK_THRESHOLD else threshold,
        "head_count": len(list_stage_modules(roi_head.mask_head)),
    }


def count_classes(model: Any) -> int:
    head = list_stage_modules(model.roi_head.bbox_head)[-1] if isinstance(model, TwoStageDetector) else model.bbox_head
    return head.num_classes


def find_class_names(model: Any) -> Sequence[str] | None:
    """Return the names in the `dataset_meta` of `model`, if it has one for each class."""
    if (names := get_class_names(model)) is None or len(names) == count_classes(model):
        return names
    log.warning(
        "dataset_meta names %d classes and the model has %d, so they get no names.", len(names), count_classes(model)
    )
    return None


def build_box_networks(roi_head: Any, features: FeatureSpec) -> dict[str, TracedNetwork]:
    with translate_validation_errors("the model's RoI head", ModelError):
        stage = BoxStage.model_validate(get_box_fields(roi_head, features)["boxes"])
    named_heads = zip([*stage.cascade_networks, "boxes"], list_stage_modules(roi_head.bbox_head), strict=True)
    return {name: networks.build_box_network(name, head, features, stage.pooling) for name, head in named_heads}


def convert_detector(
    model: Any, backbone: BackboneDefinition, class_names: Sequence[str] | None = None
) -> DetectorDefinition:
    """Return the definition of `model`, a snapshot without custom modules whose backbone and neck are `backbone`."""
    features, head = backbone.features, get_first_stage(model)
    check_class_name_count(class_names, count_classes(model), contiguous=True)
    level_network = networks.build_level_network(head, features)
    if isinstance(model, TwoStageDetector):
        fields = get_proposal_fields(head) | get_box_fields(model.roi_head, features)
        fields["masks"] = _get_mask_fields(model.roi_head, features) if model.roi_head.with_mask else None
    else:
        has_centerness = "centerness" in networks.list_predictions(head, features)
        anchors = get_anchor_fields(head) | {"centerness": has_centerness, "late_centerness": has_centerness}
        fields = {"anchors": anchors, "detections": _get_selection_fields(head.test_cfg)}
    fields |= {
        "architecture": f"MMDetection {type(model).__name__}",
        "num_classes": count_classes(model),
        "class_names": find_class_names(model) if class_names is None else class_names,
        "contiguous_labels": True,
    }
    spec = backbone.make_spec(fields)
    detector_networks: dict[str, Network] = {"backbone": backbone.network, "levels": level_network}
    if spec.boxes:
        detector_networks |= build_box_networks(model.roi_head, features)
    if spec.masks:
        mask_heads = list_stage_modules(model.roi_head.mask_head)
        detector_networks["masks"] = networks.build_mask_network(mask_heads, features, spec.masks.pooling)
    return DetectorDefinition.create_validated(spec, detector_networks)
