"""MMDetection's input and output conventions. This module does not import MMDetection.

A model's resizing is in the test pipeline of `model.cfg`, and its normalization in `model.data_preprocessor`.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fpn_trt.errors import ModelError
from fpn_trt.schema.preprocessing import NO_SIZE_LIMIT, Preprocessing
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.validation import MAX_DIM_SIZE, translate_validation_errors

type Transform = dict[str, Any]  # The config of one step of a pipeline.
DEFAULT_SCALE = 1333, 800
RESIZE_ROUNDINGS = {"Resize": "half up", "FixScaleResize": "down"}
_LOADER_TYPES = ("LoadImageFromFile", "LoadImageFromNDArray")
_CHANNEL_COUNTS = {"color": 3, "grayscale": 1}  # By the `color_type` of the loader.
_IMAGE_PRESERVING_TYPES = ("LoadAnnotations", "LoadPanopticAnnotations", "PackDetInputs")


def get_type_name(config: Mapping[str, Any]) -> str:
    """Return the unqualified name of the `type` of `config`, which is a class or its registered name."""
    return getattr(config["type"], "__name__", str(config["type"])).rpartition(".")[2]


def get_backbone(model: Any) -> nn.Module:
    """Return the backbone of `model`, followed by any neck. The result shares their modules."""
    if getattr(model, "neck", None) is None:
        return model.backbone
    return nn.Sequential(OrderedDict(backbone=model.backbone, neck=model.neck))


def get_class_names(model: Any) -> Sequence[str] | None:
    return (getattr(model, "dataset_meta", None) or {}).get("classes")


def find_test_pipeline(config: Mapping[str, Any] | None) -> list[Transform] | None:
    """Return the pipeline of the test dataset of `config`, through any dataset wrappers, or None if it has none."""
    dataset = ((config or {}).get("test_dataloader") or {}).get("dataset")
    while dataset and "pipeline" not in dataset:
        dataset = dataset.get("dataset") or next(iter(dataset.get("datasets", ())), None)
    return dataset["pipeline"] if dataset else None


def get_test_pipeline(model: Any) -> list[Transform]:
    """Return the test pipeline of `model`, or the model zoo's most common one if it has none."""
    return find_test_pipeline(getattr(model, "cfg", None)) or [
        {"type": "LoadImageFromFile"},
        {"type": "Resize", "scale": DEFAULT_SCALE, "keep_ratio": True},
        {"type": "PackDetInputs"},
    ]


def _parse_resize(resize: Transform, *, is_float: bool) -> dict[str, Any]:
    """Return the `Preprocessing` fields of `resize`, as if it were bilinear."""
    scale, backend, name = resize["scale"], resize.get("backend", "cv2"), get_type_name(resize)
    scale = (scale, scale) if isinstance(scale, int) else tuple(scale)
    fields = {"fixed_point": backend == "cv2" and not is_float, "antialias": backend == "pillow"}
    if not resize.get("keep_ratio"):
        return fields | {"fixed_size": scale}
    max_size = NO_SIZE_LIMIT if max(scale) > MAX_DIM_SIZE else max(scale)
    return fields | {"min_size": min(scale), "max_size": max_size, "rounding": RESIZE_ROUNDINGS[name]}


def _parse_pad(pad: Transform, resize_fields: dict[str, Any], divisor: int, *, is_float: bool) -> dict[str, Any] | None:
    """Return the fields of a `pad` to a square that holds every resized image, or None for any other transform."""
    if get_type_name(pad) != "Pad" or pad.get("padding_mode", "constant") != "constant" or not pad.get("size"):
        return None
    (width, height), color = pad["size"], pad.get("pad_val", 0)
    if (
        width != height
        or width % divisor
        or width < max(resize_fields.get("fixed_size") or [resize_fields["max_size"]])
    ):
        return None
    color = color.get("img", 0) if isinstance(color, Mapping) else color
    if isinstance(color, float):  # mmcv repeats only an integer. OpenCV takes a float as the first channel alone.
        color = color, 0, 0
    color = [color] * 3 if isinstance(color, int) else color
    # OpenCV converts the color to the image's dtype.
    return {"square_size": width, "square_color": [value if is_float else _to_byte(value) for value in color]}


def _to_byte(value: float) -> int:
    return min(max(round(value), 0), 255)


def parse_pipeline(model: Any) -> tuple[dict[str, Any], str | None]:
    """Return the `Preprocessing` fields of the test pipeline of `model`, and what they omit of it, if anything.

    `square_color` is BGR, from 0 to 255.
    """
    loader, *transforms = (
        step for step in get_test_pipeline(model) if get_type_name(step) not in _IMAGE_PRESERVING_TYPES
    )
    is_float = loader.get("to_float32", False)
    resize = next((step for step in transforms if get_type_name(step) in RESIZE_ROUNDINGS and step.get("scale")), None)
    fields = _parse_resize(resize, is_float=is_float) if resize else {}
    if get_type_name(loader) not in _LOADER_TYPES or loader.get("color_type", "color") not in _CHANNEL_COUNTS:
        return fields, f"loads images with {dict(loader)}"
    if not transforms:
        return {"resize": False}, "has no Resize"
    first, *others = transforms
    if first is not resize or first.get("interpolation", "bilinear") != "bilinear":
        return fields, f"has the step {dict(first)}"
    if others and (pad_fields := _parse_pad(others[0], fields, _get_divisor(model), is_float=is_float)):
        fields, others = fields | pad_fields, others[1:]
    return fields, f"has the step {dict(others[0])}" if others else None


def _get_divisor(model: Any) -> int:
    return getattr(model.data_preprocessor, "pad_size_divisor", 1)


def get_preprocessing(model: Any) -> Preprocessing:
    """Return the preprocessing of `model`. Its pixels range from 0 to 255, and its pipeline gives BGR or gray."""
    preprocessor, (fields, _) = model.data_preprocessor, parse_pipeline(model)
    channel_count = _CHANNEL_COUNTS.get(get_test_pipeline(model)[0].get("color_type", "color"), 3)
    is_bgr = channel_count > 1 and not getattr(preprocessor, "_channel_conversion", False)
    mean, std = (
        getattr(preprocessor, name, torch.tensor(default)).flatten().expand(channel_count).tolist()
        for name, default in (("mean", 0), ("std", 1))
    )
    colors = {"mean": mean, "std": std}
    if color := fields.get("square_color"):
        colors["square_color"] = color if is_bgr else color[:channel_count][::-1]
    fields |= {name: [value / 255 for value in values] for name, values in colors.items()}
    with translate_validation_errors("the model's test pipeline and data_preprocessor", ModelError):
        return Preprocessing.model_validate(fields | {"bgr": is_bgr, "divisor": _get_divisor(model)})


def as_detections(data_sample: Any) -> Detections:
    """Return the `pred_instances` of a `DetDataSample` under torchvision's names. Masks stay boolean."""
    instances = data_sample.pred_instances
    detections = {"boxes": instances.bboxes, "labels": instances.labels, "scores": instances.scores}
    return detections | ({"masks": instances.masks[:, None]} if "masks" in instances else {})
