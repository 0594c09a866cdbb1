"""Convert images to the inputs of a Detectron2 model that serves as a reference.

This module does not read a `Preprocessing`, so that a comparison with the reference also checks that.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.engine import DefaultPredictor
from torch import Tensor

from fpn_trt.frameworks.detectron2.conventions import get_size_range

_MAX_PILLOW_CHANNELS = 4


def make_predictor_input(model: Any, image: Tensor) -> dict[str, Any]:
    """Return the dict that `DefaultPredictor` passes to `model` for a uint8 or float (channels, height, width) image.

    An `image` of 3 channels is RGB, and any other has the model's channel order.
    """
    is_color = len(image) == 3
    predictor = SimpleNamespace(
        aug=ResizeShortestEdge(*get_size_range(model)),
        input_format=getattr(model, "input_format", None) if is_color else None,
        model=lambda inputs: inputs,
        cfg=SimpleNamespace(MODEL=SimpleNamespace(DEVICE=image.device)),  # Read by versions after 0.6.
    )
    return DefaultPredictor.__call__(predictor, _to_array(image.flip(0) if is_color else image))


def make_unresized_input(model: Any, image: Tensor) -> dict[str, Any]:
    """Return the input dict of `model` for `image`, which is as for `make_predictor_input`, at its own size."""
    is_bgr = len(image) == 3 and getattr(model, "input_format", None) != "RGB"
    pixels = image if image.dtype == torch.uint8 else 255 * image
    return {"image": pixels.flip(0) if is_bgr else pixels}


def _to_array(image: Tensor) -> np.ndarray:
    """Return `image` as a (height, width, channels) array from 0 to 255, whose dtype selects Detectron2's filter.

    The dtype is kept, with two exceptions. Floats of 1 or 3 channels stand for a decoded 8-bit file. Detectron2 takes
    more than `_MAX_PILLOW_CHANNELS` channels only as floats.
    """
    if image.is_floating_point():
        image = 255 * image.float()
        if len(image) in (1, 3):
            image = image.round().clamp(0, 255).byte()
    elif len(image) > _MAX_PILLOW_CHANNELS:
        image = image.float()
    return image.permute(1, 2, 0).contiguous().cpu().numpy()
