"""Apply settings to an MMDetection model, from the user or from a spec."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from mmdet.models import TwoStageDetector
from mmengine import Config

from fpn_trt.errors import InputError
from fpn_trt.frameworks.mmdetection import conventions
from fpn_trt.frameworks.mmdetection.convert import get_first_stage, get_iou_threshold
from fpn_trt.schema.overrides import ModelSettings, RuntimeOverrides, check_size_range, make_one_stage_error
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec

_TEST_CFG_KEYS = {"score_thresh": "score_thr", "detections_per_img": "max_per_img"}


def get_final_test_cfg(model: Any) -> Any:
    """Return the `test_cfg` that selects the detections of `model`."""
    return (model.roi_head if isinstance(model, TwoStageDetector) else model.bbox_head).test_cfg


def get_threshold(model: Any, name: str) -> float:
    """Return the setting `name`, which is "score_thresh", "nms_thresh" or "detections_per_img"."""
    test_cfg = get_final_test_cfg(model)
    return get_iou_threshold(test_cfg) if name == "nms_thresh" else test_cfg.get(_TEST_CFG_KEYS[name], 0)


def set_thresholds(model: Any, values: Mapping[str, Any]) -> None:
    """Set the thresholds and the proposal limit in `values`, by their `ModelSettings` names."""
    test_cfg = get_final_test_cfg(model)
    test_cfg.update({key: values[name] for name, key in _TEST_CFG_KEYS.items() if name in values})
    if "nms_thresh" in values:
        test_cfg["nms"]["iou_thr" if "iou_thr" in test_cfg["nms"] else "iou_threshold"] = values["nms_thresh"]
    if max_proposals := values.get("max_proposals"):
        if not isinstance(model, TwoStageDetector):
            raise make_one_stage_error(max_proposals)
        model.rpn_head.test_cfg["max_per_img"] = max_proposals


def set_sizes(model: Any, min_size: int | None, max_size: int | None) -> None:
    """Set the `scale` of the test pipeline of `model`. A square `Pad` follows `max_size`. None keeps a size."""
    current = conventions.get_preprocessing(model)
    scale = max_size or current.max_size, min_size or current.min_size
    if scale == (current.max_size, current.min_size):
        return
    pipeline = copy.deepcopy(conventions.get_test_pipeline(model))
    resizes = _list_resizes(pipeline)
    if len(resizes) != 1 or not (resizes[0].get("keep_ratio") and resizes[0].get("scale")):
        raise InputError(
            "min_size and max_size need a test pipeline with one Resize that has a scale and keep_ratio=True; "
            "change the pipeline in the config instead."
        )
    resizes[0]["scale"] = scale[0], min(scale)
    for step in pipeline if current.square_size and max_size else ():
        if conventions.get_type_name(step) == "Pad":
            step["size"] = max_size, max_size
    _set_pipeline(model, pipeline)


def set_resize(model: Any, preprocessing: Preprocessing) -> None:
    """Give the `Resize` in the test pipeline of `model` the sizes of `preprocessing`."""
    pipeline = copy.deepcopy(conventions.get_test_pipeline(model))
    scale = preprocessing.max_size, min(preprocessing.min_size, preprocessing.max_size)
    for step in _list_resizes(pipeline):
        step.update(scale=preprocessing.fixed_size or scale, keep_ratio=not preprocessing.fixed_size)
    _set_pipeline(model, pipeline)


def _list_resizes(pipeline: list[conventions.Transform]) -> list[conventions.Transform]:
    return [step for step in pipeline if conventions.get_type_name(step) in conventions.RESIZE_ROUNDINGS]


def _set_pipeline(model: Any, pipeline: list[conventions.Transform]) -> None:
    """Give `model` a new `cfg` that has the test `pipeline`, since other models may share the current one."""
    model.cfg = copy.deepcopy(getattr(model, "cfg", Config()))
    if (model_pipeline := conventions.find_test_pipeline(model.cfg)) is None:
        model.cfg.test_dataloader = {"dataset": {"pipeline": pipeline}}
    else:
        model_pipeline[:] = pipeline


def apply_overrides(model: Any, overrides: ModelSettings) -> None:
    values = overrides.model_dump(exclude_none=True)
    if unsupported := [key for key in values if key not in RuntimeOverrides.model_fields]:
        raise InputError(
            f"{', '.join(unsupported)} apply to torchvision's detectors; for MMDetection, change its config."
        )
    check_size_range(overrides.min_size, overrides.max_size or conventions.get_preprocessing(model).max_size)
    set_sizes(model, overrides.min_size, overrides.max_size)
    if overrides.class_names:
        model.dataset_meta = getattr(model, "dataset_meta", {}) | {"classes": overrides.class_names}
    set_thresholds(model, values)


def apply_spec(model: Any, spec: DetectorSpec, keep: Collection[str] = ()) -> None:
    """Set the sizes and thresholds of `spec` on `model`, except for the `ModelSettings` fields in `keep`."""
    selection = spec.detections
    values = {
        **spec.preprocessing.model_dump(include={"min_size", "max_size"}),
        **selection.model_dump(include={"score_thresh", "nms_thresh"}),
        "detections_per_img": selection.limit,
        "max_proposals": spec.proposals.limit if spec.proposals and isinstance(model, TwoStageDetector) else None,
    }
    values = {key: value for key, value in values.items() if key not in keep}
    set_sizes(model, values.get("min_size"), values.get("max_size"))
    set_thresholds(model, values)
    get_first_stage(model).test_cfg["nms_pre"] = spec.anchors.top_k
