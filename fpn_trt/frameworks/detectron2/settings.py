"""Apply settings to a Detectron2 model, from its predictor or config, from the user, or from a spec."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.engine import DefaultPredictor
from PIL import Image
from torch import nn

from fpn_trt.errors import InputError, ModelError
from fpn_trt.frameworks.detectron2.conventions import DEFAULT_TEST_SIZE, get_size_range
from fpn_trt.frontend.customization import find_customization
from fpn_trt.frontend.unwrap import unwrap_model
from fpn_trt.schema.overrides import ModelSettings, RuntimeOverrides, check_size_range, make_one_stage_error
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.text import format_count
from fpn_trt.utils.torch_internals import shallow_copy

log = logging.getLogger(__name__)


def get_predictor_model(predictor: Any) -> nn.Module:
    """Return a shallow copy of the model of `predictor`, with its image sizes and class names."""
    if reason := find_customization(predictor, DefaultPredictor):
        raise ModelError(f"this predictor {reason}, which would be lost; pass `predictor.model`.")
    model, datasets = shallow_copy(unwrap_model(predictor.model), {}), predictor.cfg.DATASETS
    if (size := get_test_size([predictor.aug])) is None:
        raise ModelError(
            f"this predictor resizes with {predictor.aug}; expected a bilinear ResizeShortestEdge of one size. "
            "Pass `predictor.model`."
        )
    # The model may be a `Detector`, whose `__setattr__` refuses `test_size`. The caller decides whether to accept it.
    vars(model)["test_size"], model.input_format = size, predictor.input_format
    set_class_names(model, [*datasets.TRAIN, *datasets.TEST], getattr(predictor, "metadata", None))
    return model


def get_test_size(augmentations: Sequence[Any]) -> tuple[int, int] | None:
    """Return (min_size, max_size), where 0 means no resizing, or None for other `augmentations` than one resize."""
    if not augmentations:
        return 0, 0
    resize, *others = augmentations
    if others or type(resize) is not ResizeShortestEdge or resize.interp != Image.Resampling.BILINEAR:
        return None
    return (resize.short_edge_length[0], resize.max_size) if len(set(resize.short_edge_length)) == 1 else None


def set_class_names(model: Any, datasets: Iterable[str], metadata: Any = None) -> None:
    """Set `model.class_names`, if it is unset, from the first metadata that has one name for each class."""
    candidates = [metadata, *(MetadataCatalog.get(name) for name in map(str, datasets) if name in MetadataCatalog)]
    name_lists = [names for item in candidates if (names := getattr(item, "thing_classes", None))]
    class_count = getattr(getattr(model, "roi_heads", model), "num_classes", None)
    if hasattr(model, "class_names") or not name_lists or class_count is None:
        return
    if matches := [names for names in name_lists if len(names) == class_count]:
        model.class_names = list(matches[0])
    else:
        log.warning(
            "The dataset's metadata names %s and the model has %d, so they get no names.",
            format_count(len(name_lists[0]), "class", "classes"),
            class_count,
        )


def apply_overrides(model: Any, overrides: ModelSettings) -> None:
    values = overrides.model_dump(exclude_none=True)
    if unsupported := [key for key in values if key not in RuntimeOverrides.model_fields]:
        raise InputError(
            f"{', '.join(unsupported)} apply to torchvision's detectors; for Detectron2, change its config."
        )
    if overrides.min_size or overrides.max_size:
        min_size, max_size = get_size_range(model)
        model.test_size = overrides.min_size or min_size, overrides.max_size or max_size or DEFAULT_TEST_SIZE[1]
        check_size_range(overrides.min_size, model.test_size[1])
    if overrides.max_proposals:
        set_max_proposals(model, overrides.max_proposals)
    if overrides.class_names:
        model.class_names = overrides.class_names
    set_thresholds(model, values)


def set_max_proposals(model: Any, max_proposals: int) -> None:
    if (rpn := getattr(model, "proposal_generator", None)) is None:
        raise make_one_stage_error(max_proposals)
    if not hasattr(rpn, "post_nms_topk"):
        raise InputError(
            f"cannot set max_proposals={max_proposals}: the custom {type(rpn).__name__} has no `post_nms_topk`. "
            "Set its own limit in the config."
        )
    rpn.post_nms_topk[False] = max_proposals


def apply_spec(model: Any, spec: DetectorSpec, keep: Collection[str] = ()) -> None:
    """Set the sizes and thresholds of `spec` on `model`, except for the `ModelSettings` fields in `keep`."""
    preprocessing, selection = spec.preprocessing, spec.detections
    model_sizes = dict(zip(("min_size", "max_size"), getattr(model, "test_size", ()), strict=False))
    sizes = {"min_size": preprocessing.min_size * preprocessing.resize, "max_size": preprocessing.max_size}
    model.test_size = tuple(model_sizes[key] if key in keep else size for key, size in sizes.items())
    values = {
        "score_thresh": selection.score_thresh,
        "nms_thresh": selection.nms_thresh,
        "detections_per_img": selection.limit,
    }
    set_thresholds(model, {key: value for key, value in values.items() if key not in keep})
    if (rpn := getattr(model, "proposal_generator", None)) is None:
        model.test_topk_candidates = spec.anchors.top_k
    elif spec.proposals and hasattr(rpn, "post_nms_topk"):
        rpn.pre_nms_topk[False] = spec.anchors.top_k
        rpn.nms_thresh, rpn.min_box_size = spec.proposals.nms_thresh, spec.anchors.coding.min_size
        if "max_proposals" not in keep:
            rpn.post_nms_topk[False] = spec.proposals.limit


def set_thresholds(model: nn.Module, values: dict[str, Any]) -> None:
    """Set the thresholds in `values`, by their `ModelSettings` names, on each box predictor or on a one-stage model."""
    for owner, names in list_threshold_owners(model):
        for key in names.keys() & values.keys():
            setattr(owner, names[key], values[key])


def list_threshold_owners(model: nn.Module) -> list[tuple[nn.Module, dict[str, str]]]:
    """Return each box predictor or a one-stage `model`, with its attribute for each of `ModelSettings`' thresholds."""
    names = {"score_thresh": "test_score_thresh", "nms_thresh": "test_nms_thresh"}
    return [
        (owner, names | {"detections_per_img": "max_detections_per_image" if owner is model else "test_topk_per_image"})
        for owner in model.modules()
        if hasattr(owner, "test_score_thresh")
    ]
