"""Run an MMDetection model on images through its own test pipeline.

This module does not read a `Preprocessing`, so that a comparison with the reference also checks that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmcv.transforms import Compose
from mmdet.registry import TRANSFORMS
from mmengine.dataset import pseudo_collate
from torch import Tensor

from fpn_trt.frameworks.mmdetection.conventions import RESIZE_ROUNDINGS, get_test_pipeline, get_type_name


def build_input_converter(model: Any, *, resize: bool = True) -> Callable[[Tensor], dict[str, Any]]:
    """Return a function from an RGB (channels, height, width) image, uint8 or in [0, 1], to an item for `test_step`."""
    loader, *steps = get_test_pipeline(model)
    steps = [step for step in steps if resize or get_type_name(step) not in RESIZE_ROUNDINGS]
    pipeline = Compose([TRANSFORMS.build(step) for step in [{**loader, "type": "LoadImageFromNDArray"}, *steps]])

    def convert_image(image: Tensor) -> dict[str, Any]:
        pixels = image if image.dtype == torch.uint8 else 255 * image.float()
        array = pixels.flip(0).permute(1, 2, 0).contiguous().cpu().numpy()
        return pipeline({"img": array, "img_id": 0} | ({} if resize else {"scale_factor": (1.0, 1.0)}))

    return convert_image


def _move_preprocessor(model: Any) -> None:
    """Give the `data_preprocessor` the device of the weights, which only the model's own `to` does."""
    if model.data_preprocessor.device != (device := next(model.parameters()).device):
        model.data_preprocessor.to(device)


def run_test_step(model: Any, items: Sequence[dict[str, Any]]) -> list[Any]:
    """Return a `DetDataSample` for each of the pipeline's `items`, which are padded as one batch."""
    _move_preprocessor(model)
    return model.test_step(pseudo_collate(items))


def make_backbone_input(model: Any, item: dict[str, Any]) -> Tensor:
    _move_preprocessor(model)
    return model.data_preprocessor(pseudo_collate([item]), False)["inputs"]
