"""A `DefaultPredictor` that resizes on the GPU, since resizing on the CPU would take most of each call."""

from typing import Any

import numpy as np
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.engine import DefaultPredictor
from torch import nn

import fpn_trt
from fpn_trt.errors import InputError, ModelError
from fpn_trt.frameworks.detectron2.detector import Detectron2Detector
from fpn_trt.frameworks.detectron2.hybrid import Detectron2HybridDetector
from fpn_trt.frameworks.detectron2.settings import get_test_size
from fpn_trt.modules.base import PICKLE_FORMAT


def require_no_extra_members(predictor: DefaultPredictor) -> None:
    """Raise a `ModelError` if the class of `predictor` adds a member, which an `AcceleratedPredictor` would lack."""
    if added := sorted(name for name in {*dir(type(predictor))} - {*dir(DefaultPredictor)} if name[:2] != "__"):
        raise ModelError(
            f"this {type(predictor).__name__} has its own `{added[0]}`, which would be lost; expected only what "
            "DefaultPredictor has. Keep it, and write `predictor.model = fpn_trt.accelerate(predictor.model)`."
        )


class AcceleratedPredictor(DefaultPredictor):  # type: ignore[misc]
    """Starts with the original's attributes. As in any predictor, they may be changed between calls."""

    def __init__(self, original: DefaultPredictor, model: nn.Module) -> None:
        self.__dict__ = vars(original) | {"model": model}

    def __reduce__(self) -> tuple[Any, ...]:
        return fpn_trt.restore_model, ({"format": PICKLE_FORMAT, "kind": "detectron2_predictor"},), vars(self)

    def __call__(self, original_image: np.ndarray) -> Any:
        if not isinstance(original_image, np.ndarray):
            raise InputError(
                f"the image is a {type(original_image).__name__}; expected a BGR array, as from `cv2.imread`. "
                "Check the path, since OpenCV gives None for a file that it could not read."
            )
        if self._can_resize_in_model(original_image):
            return self.model.predict_unresized(original_image, reverse_channels=self.input_format == "RGB")
        return super().__call__(original_image)

    def _can_resize_in_model(self, image: np.ndarray) -> bool:
        """Return whether the model's resize gives the same pixels as `aug`, and no hook expects the resized image."""
        model, test_size, size = self.model, get_test_size([self.aug]), image.shape[:2]
        is_hybrid = isinstance(model, Detectron2HybridDetector) and model.resizes_on_device
        if not (is_hybrid or isinstance(model, Detectron2Detector)) or model.has_hooks() or test_size is None:
            return False
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            return False
        expected_size = ResizeShortestEdge.get_output_shape(*size, *test_size) if test_size[0] else size
        return model.preprocessing.antialias and model.preprocessing.get_resized_size(*size) == expected_size
