"""The settings that a checkpoint does not store: their valid values, and how they are set on a detector."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from fpn_trt.errors import InputError
from fpn_trt.schema.fields import ClassName, Count
from fpn_trt.schema.spec import check_class_name_count
from fpn_trt.utils.validation import DimSize, FrozenModel, UnitFloat, translate_validation_errors

_THRESHOLD_NAMES = ("score_thresh", "nms_thresh", "detections_per_img")


def _require_ordered(names: Any) -> Any:
    if isinstance(names, set | frozenset):
        raise ValueError("a set has no order; expected a list, with the name of label 0 first")
    return names


def _require_not_blank(name: str) -> str:
    if not name.strip():
        raise ValueError("a class name cannot be blank")
    return name


def _require_unit_scale(values: tuple[float, ...]) -> tuple[float, ...]:
    if max(values) > 2:
        raise ValueError("images are scaled to [0, 1] first, so divide these values by 255")
    return values


ClassNames = Annotated[
    tuple[Annotated[ClassName, AfterValidator(_require_not_blank)], ...], BeforeValidator(_require_ordered)
]
PositiveFloats = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


def rename_max_detections(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with `max_detections`, the name of the command-line option, as `detections_per_img`."""
    renamed = dict(settings)
    if (value := renamed.pop("max_detections", None)) is None:
        return renamed
    if renamed.get("detections_per_img") is not None:
        raise InputError("max_detections and detections_per_img are the same setting; remove one of them.")
    return renamed | {"detections_per_img": value}


class _ProposalLimit(FrozenModel):
    max_proposals: Count


class RuntimeOverrides(FrozenModel):
    """The settings that can change after export. Each one that is None keeps the model's own value."""

    min_size: DimSize | None = None
    max_size: DimSize | None = None
    score_thresh: UnitFloat | None = None
    nms_thresh: UnitFloat | None = None
    detections_per_img: Annotated[int, Field(gt=0, le=1_000_000)] | None = None
    max_proposals: Annotated[int, Field(gt=0, le=1_000_000)] | None = None
    class_names: ClassNames | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_max_detections(cls, fields: Any) -> Any:
        return rename_max_detections(fields) if isinstance(fields, Mapping) else fields

    @field_validator("*", mode="before")
    @classmethod
    def _reject_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("True and False are not numbers here")
        return value


class ModelSettings(RuntimeOverrides):
    """All settings that `load_model` can set."""

    image_mean: Annotated[tuple[float, ...], Field(min_length=1), AfterValidator(_require_unit_scale)] | None = None
    image_std: Annotated[PositiveFloats, AfterValidator(_require_unit_scale)] | None = None
    anchor_sizes: Annotated[tuple[PositiveFloats, ...], Field(min_length=1)] | None = None
    aspect_ratios: PositiveFloats | None = None
    norm_epsilon: Annotated[float, Field(ge=0, lt=1)] | None = None


def override_settings(detector: Any, **settings: Any) -> None:
    """Validate `RuntimeOverrides`, and set them on a `Detector`. Values of None are skipped."""
    with translate_validation_errors("bad settings"):
        overrides = RuntimeOverrides(**settings)
    check_class_name_count(overrides.class_names, detector.num_classes, contiguous=detector.contiguous_labels)
    apply_overrides(overrides, detector, detector)


def check_size_range(min_size: int | None, max_size: int) -> None:
    """Raise an `InputError` if `min_size` exceeds `max_size`, which would override it."""
    if min_size and min_size > max_size:
        raise InputError(
            f"min_size is {min_size}, but max_size limits both sides to {max_size}; "
            "set max_size (--max-size) to at least min_size."
        )


def get_max_proposals(model: Any) -> int | None:
    """Return the post-NMS proposal limit of a `Detector` or a torchvision model, or None if it has none."""
    limits = getattr(getattr(model, "rpn", None), "_post_nms_top_n", None)
    return None if limits is None else limits["testing"]


def set_max_proposals(model: Any, value: Any) -> None:
    """Validate `value`, and set it as the post-NMS proposal limit of a `Detector` or a torchvision model."""
    if not hasattr(model, "rpn"):
        raise make_one_stage_error(value)
    if get_max_proposals(model) is None:
        raise InputError(
            f"cannot set max_proposals={value!r:.60}: the custom {type(model.rpn).__name__} has no `_post_nms_top_n`. "
            "Set its own limit on `rpn`."
        )
    model.rpn._post_nms_top_n["testing"] = validate_max_proposals(value)


def validate_max_proposals(value: Any) -> int:
    with translate_validation_errors("cannot set max_proposals"):
        return _ProposalLimit(max_proposals=value).max_proposals


def make_one_stage_error(max_proposals: Any) -> InputError:
    return InputError(
        f"cannot set max_proposals={max_proposals!r:.60}: a one-stage detector has no proposals. Omit it; "
        "detections_per_img (--max-detections) limits the results."
    )


def apply_overrides(overrides: RuntimeOverrides, model: Any, thresholds: Any) -> None:
    """Set `overrides` on `model`. `thresholds` is the object that has its score, NMS and count thresholds."""
    check_size_range(overrides.min_size, overrides.max_size or model.transform.max_size)
    values = overrides.model_dump(include=set(RuntimeOverrides.model_fields), exclude_none=True)
    if (max_proposals := values.pop("max_proposals", None)) and hasattr(type(model), "max_proposals"):
        model.max_proposals = max_proposals  # A `Detector` knows its own framework's name for the limit.
    elif max_proposals:
        set_max_proposals(model, max_proposals)
    for key, value in values.items():
        owner = thresholds if key in _THRESHOLD_NAMES else model if key == "class_names" else model.transform
        setattr(owner, key, (value,) if key == "min_size" else value)
