"""Detectron2's input and output conventions. This module does not import Detectron2.

Its models store neither the size that their images are resized to nor their class names. A model from a predictor or
a config gets those as the attributes `test_size`, which is (min_size, max_size), and `class_names`.
"""

from typing import Any

import torch

from fpn_trt.errors import ModelError
from fpn_trt.schema.preprocessing import NO_SIZE_LIMIT, Preprocessing
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.validation import MAX_DIM_SIZE, translate_validation_errors

DEFAULT_TEST_SIZE = 800, 1333
PANOPTIC_EXPORT_WARNING = (
    "The file holds the instances of this Panoptic FPN. Only `accelerate` keeps its semantic head."
)
_DEFAULT_PIXEL_MEAN = [103.53, 116.28, 123.675]


def _get_square_size(model: Any) -> int | None:
    """Return the height and width that `model` pads every image to, or None.

    A backbone's `square_size` is only a request: the models of Detectron2 0.6 ignore it, and so may custom ones.
    """
    if not getattr(getattr(model, "backbone", None), "padding_constraints", {}).get("square_size"):
        return None
    image = torch.zeros(len(model.pixel_mean), 1, 1, dtype=torch.float32)
    try:
        height, width = model.preprocess_image([{"image": image}]).tensor.shape[2:]
    except Exception:  # Custom code may need more than an image.
        return None
    return int(height) if height == width >= model.backbone.padding_constraints["square_size"] else None


def get_size_range(model: Any) -> tuple[int, int]:
    """Return the `test_size` of `model`. The default is Detectron2's or, as in ViTDet, the square that it pads to."""
    if hasattr(model, "test_size"):
        return model.test_size
    return (size, size) if (size := _get_square_size(model)) else DEFAULT_TEST_SIZE


def get_preprocessing(detector: Any, backbone: Any) -> Preprocessing:
    """Return the preprocessing of `detector`, or Detectron2's default if it has no pixel statistics.

    Detectron2's pixels range from 0 to 255. It resizes uint8 images with Pillow, which takes the last of 2 or 4
    channels as alpha, and float images with torch. A float image of 1 or 3 channels stands for a uint8 one here.
    """
    has_statistics = hasattr(detector, "pixel_mean")
    mean = detector.pixel_mean.flatten().tolist() if has_statistics else _DEFAULT_PIXEL_MEAN
    std = detector.pixel_std.flatten().tolist() if has_statistics else [1.0] * 3
    min_size, max_size = get_size_range(detector)
    max_size = NO_SIZE_LIMIT if max_size > MAX_DIM_SIZE else max_size
    divisor = getattr(backbone, "padding_constraints", {}).get("size_divisibility", backbone.size_divisibility)
    fields = {
        **({"min_size": min_size, "max_size": max_size} if min_size else {"resize": False}),
        "rounding": "nearest",
        "antialias": len(mean) in (1, 3),
        "premultiply_alpha": len(mean) in (2, 4),
        "divisor": divisor or 1,
        "square_size": _get_square_size(detector),
        "mean": [value / 255 for value in mean],
        "std": [value / 255 for value in std],
        "bgr": len(mean) == 3 and getattr(detector, "input_format", None) != "RGB",
    }
    with translate_validation_errors("the model's image sizes and pixel statistics", ModelError):
        return Preprocessing.model_validate(fields)


def as_detections(instances: Any) -> Detections:
    """Return the fields of an `Instances` under torchvision's names. Masks stay boolean."""
    detections = {"boxes": instances.pred_boxes.tensor, "labels": instances.pred_classes, "scores": instances.scores}
    if instances.has("pred_masks"):
        detections["masks"] = instances.pred_masks[:, None]
    if instances.has("pred_keypoints"):
        points, scores = instances.pred_keypoints.split([2, 1], dim=2)
        detections["keypoints"] = torch.cat([points, torch.ones_like(scores)], dim=2)
        detections["keypoints_scores"] = scores[..., 0]
    return detections
