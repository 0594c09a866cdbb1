"""Stand in for mmcv's compiled extension with torchvision's operators, so that MMDetection imports on `mmcv-lite`."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

from fpn_trt.errors import ModelError

EXTENSION_NAME = "mmcv._ext"
_AVERAGE_POOL_MODE = 1


def _raise_missing_operator(name: str, *_: object, **__: object) -> NoReturn:
    raise ModelError(f"this model calls mmcv's {name}, which mmcv-lite lacks; install an mmcv with compiled operators.")


class _Extension(ModuleType):
    """Has every operator, since `mmcv.ops` checks for them on import. All but these two raise when they are called."""

    def nms(self, boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        from torchvision.ops import nms

        # An `offset` of 1 counts the last row and column of pixels as part of a box.
        return nms(boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes, scores, iou_threshold)

    def roi_align_forward(self, features: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **options: Any) -> None:
        from torchvision.ops import roi_align

        if options["pool_mode"] != _AVERAGE_POOL_MODE:
            _raise_missing_operator("RoIAlign with pool_mode='max'")
        arguments = {name: options[name] for name in ("spatial_scale", "sampling_ratio", "aligned")}
        output.copy_(roi_align(features, rois, output.shape[2:], **arguments))

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_raise_missing_operator, name)


def install_missing_operators() -> None:
    """Register the stand-in, unless mmcv has its own extension. This must precede the import of `mmdet.models`."""
    if EXTENSION_NAME not in sys.modules and importlib.util.find_spec(EXTENSION_NAME) is None:
        extension = sys.modules[EXTENSION_NAME] = _Extension(EXTENSION_NAME)
        extension.__spec__ = ModuleSpec(EXTENSION_NAME, loader=None)
