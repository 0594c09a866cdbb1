"""Convert Detectron2's R-CNNs, Panoptic FPN's instance branch, RetinaNet and FCOS to definitions.

Each function takes a module in which `support` found no customization, and reads its current settings.
"""

import copy
from collections.abc import Sequence
from typing import Any

from detectron2.layers import batch_norm
from detectron2.modeling.meta_arch import GeneralizedRCNN
from detectron2.modeling.meta_arch.fcos import FCOS, FCOSHead
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from torch import Tensor, nn

from fpn_trt.errors import ModelError
from fpn_trt.frameworks.detectron2.support import BRANCH_HEAD_CLASSES, DETECTOR_CLASSES, get_box_stages
from fpn_trt.frontend import networks
from fpn_trt.frontend.customization import find_customization
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.network import Network, TracedNetwork
from fpn_trt.schema.spec import FeatureSpec, PoolingSpec, check_class_name_count
from fpn_trt.utils.validation import translate_validation_errors

_BRANCH_FIELDS = {"mask": {"pasting": "sampled"}, "keypoint": {"scores": "probability"}}


class Branch(nn.Module):
    """The layers of a mask or keypoint head, without the rest of its `forward`, which fills `Instances`."""

    def __init__(self, name: str, head: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.add_module(name, head)

    def forward(self, pooled: Tensor) -> tuple[Tensor]:
        return (getattr(self, self.name).layers(pooled),)


class TowersByLevel(nn.ModuleList):
    """A head for each level."""

    def forward(self, *levels: Tensor) -> tuple[Tensor, ...]:
        outputs = [towers(level) for towers, level in zip(self, levels, strict=True)]
        return tuple(item for maps in zip(*outputs, strict=True) for item in maps)


def _copy_head_for_level(head: nn.Module, index: int) -> nn.Module:
    """Return a copy of `head` whose per-level batch norms are those of level `index`, so that they can be folded."""
    memo: dict[int, Any] = {id(weight): weight for weight in head.parameters()}
    for norms in head.modules():
        if isinstance(norms, batch_norm.CycleBatchNormList):
            norm = memo[id(norms)] = copy.deepcopy(norms[index])
            norm.weight, norm.bias = getattr(norms, "weight", None), getattr(norms, "bias", None)
    return copy.deepcopy(head, memo)


def _build_dense_head(head: Any, level_count: int) -> nn.Module:
    if find_customization(head, FCOSHead, RetinaNetHead):
        return networks.ProposalHead(head)
    towers = {"cls_subnet": ["cls_score"], "bbox_subnet": ["bbox_pred", "ctrness"][: 1 + isinstance(head, FCOSHead)]}
    if any(isinstance(layer, batch_norm.CycleBatchNormList) for layer in head.modules()):
        return TowersByLevel(networks.Towers(_copy_head_for_level(head, index), towers) for index in range(level_count))
    return networks.Towers(head, towers)


def build_level_network(model: Any, features: FeatureSpec) -> TracedNetwork:
    module: nn.Module
    if isinstance(model, GeneralizedRCNN):
        names, head = model.proposal_generator.in_features, model.proposal_generator.rpn_head
        towers = networks.Towers(head, {"conv": ["objectness_logits", "anchor_deltas"]})
        module = networks.ProposalHead(head) if find_customization(head, StandardRPNHead) else towers
    else:
        names, module = model.head_in_features, _build_dense_head(model.head, len(model.head_in_features))
    input_features = FeatureSpec(levels=tuple(level for name in names for level in features.select_levels((name,))))
    return networks.build_level_network(
        module, input_features, ["logits", "deltas", "centerness"][: 2 + isinstance(model, FCOS)]
    )


def _get_coding_fields(owner: Any, **coding_fields: Any) -> dict[str, Any]:
    coder = owner.box2box_transform
    if not hasattr(coder, "weights"):
        return {"kind": "distances", **coding_fields}
    return {"weights": tuple(coder.weights), "max_log_size": coder.scale_clamp, **coding_fields}


def _get_anchor_fields(owner: Any, names: Sequence[str], top_k: int, **coding_fields: Any) -> dict[str, Any]:
    return {
        "levels": tuple(names),
        "cells": [cells.tolist() for cells in owner.anchor_generator.cell_anchors],
        "offset": owner.anchor_generator.offset,
        "spacing": "stride",
        "coding": _get_coding_fields(owner, **coding_fields),
        "top_k": top_k,
        "centerness": isinstance(owner, FCOS),
    }


def _get_detection_fields(owner: Any, limit: int, *, clip: bool) -> dict[str, Any]:
    """Return the `detections` field. Scores are positive, so a negative threshold equals 0."""
    thresholds = {"score_thresh": max(owner.test_score_thresh, 0), "nms_thresh": owner.test_nms_thresh}
    return thresholds | {"limit": limit, "clip": clip}


def _get_pooling_fields(heads: Any, prefix: str) -> dict[str, Any]:
    pooler = getattr(heads, f"{prefix}_pooler")
    return {
        "levels": tuple(getattr(heads, f"{prefix}_in_features")),
        "size": tuple(pooler.output_size),
        "samples": max(0, pooler.level_poolers[0].sampling_ratio),
        "aligned": pooler.level_poolers[0].aligned,
        "canonical_size": pooler.canonical_box_size,
        "canonical_level": pooler.canonical_level,
    }


def get_dense_fields(model: Any, *, clip: bool = True) -> dict[str, Any]:
    """Return the spec fields of a one-stage `model`. With `clip`, they include its clipping of boxes after NMS."""
    return {
        "num_classes": model.num_classes,
        "anchors": _get_anchor_fields(model, model.head_in_features, model.test_topk_candidates, clip=False),
        "detections": _get_detection_fields(model, model.max_detections_per_image, clip=clip),
    }


def get_proposal_fields(rpn: Any) -> dict[str, Any]:
    """Return the `anchors` and `proposals` fields of a spec. The RPN's limits are indexed by `training`."""
    return {
        "anchors": _get_anchor_fields(
            rpn, rpn.in_features, rpn.pre_nms_topk[False], min_size=rpn.min_box_size, strict=True
        ),
        "proposals": {"score_thresh": 0, "nms_thresh": rpn.nms_thresh, "limit": rpn.post_nms_topk[False]},
    }


def get_box_fields(heads: Any, *, class_agnostic: bool, clip: bool = True) -> dict[str, Any]:
    """Return the `boxes` and `detections` fields of a spec. With `clip`, they drop the boxes that end up empty."""
    *earlier_stages, (_, last) = get_box_stages(heads)
    return {
        "boxes": {
            "pooling": _get_pooling_fields(heads, "box"),
            "coding": _get_coding_fields(last),
            "background": "last",
            "class_agnostic": class_agnostic,
            "cascade": [_get_coding_fields(predictor) for _, predictor in earlier_stages],
        },
        "detections": _get_detection_fields(last, last.test_topk_per_image, clip=clip),
    }


def get_branch_fields(branch: str, heads: Any) -> dict[str, Any]:
    """Return the field of a spec for `branch`, which is a key of `BRANCH_HEAD_CLASSES`, or nothing if it is off."""
    if not getattr(heads, f"{branch}_on"):
        return {}
    return {f"{branch}s": {"pooling": _get_pooling_fields(heads, branch), **_BRANCH_FIELDS[branch]}}


def _get_pooling(heads: Any, prefix: str) -> PoolingSpec:
    with translate_validation_errors("the model's RoI heads", ModelError):
        return PoolingSpec.model_validate(_get_pooling_fields(heads, prefix))


def build_box_networks(heads: Any, features: FeatureSpec) -> dict[str, TracedNetwork]:
    """Return the network of each stage of a cascade, or of the only stage, by name. The last is "boxes"."""
    stages, pooling = get_box_stages(heads), _get_pooling(heads, "box")
    names = [*(f"cascade{index}" for index in range(len(stages) - 1)), "boxes"]
    return {
        name: networks.build_box_network(name, *stage, features, pooling)
        for name, stage in zip(names, stages, strict=True)
    }


def build_branch_networks(branch: str, heads: Any, features: FeatureSpec) -> dict[str, TracedNetwork]:
    """Return the network of `branch` by name, or nothing if it is off."""
    if not getattr(heads, f"{branch}_on"):
        return {}
    name, module = f"{branch}s", Branch(f"{branch}_head", getattr(heads, f"{branch}_head"))
    return {name: networks.build_pooled_network(name, module, features, _get_pooling(heads, branch))}


def convert_detector(
    model: Any, backbone: BackboneDefinition, class_names: Sequence[str] | None = None
) -> DetectorDefinition:
    """Return the definition of `model`, a snapshot without custom modules whose backbone is `backbone`."""
    features = backbone.features
    detector_networks: dict[str, Network] = {
        "backbone": backbone.network,
        "levels": build_level_network(model, features),
    }
    if isinstance(model, GeneralizedRCNN):
        detector_networks |= build_box_networks(heads := model.roi_heads, features)
        (_, logits), (_, deltas), _ = detector_networks["boxes"].get_output_shapes()
        fields = get_proposal_fields(model.proposal_generator) | get_box_fields(heads, class_agnostic=deltas == 4)
        fields["num_classes"] = logits - 1
        for branch in BRANCH_HEAD_CLASSES:
            fields |= get_branch_fields(branch, heads)
            detector_networks |= build_branch_networks(branch, heads, features)
    else:
        fields = get_dense_fields(model)
    check_class_name_count(class_names, fields["num_classes"], contiguous=True)
    architecture = next(base for base in DETECTOR_CLASSES if isinstance(model, base))
    fields |= {
        "architecture": f"Detectron2 {architecture.__name__}",
        "class_names": class_names,
        "contiguous_labels": True,
    }
    return DetectorDefinition.create_validated(backbone.make_spec(fields), detector_networks)
