"""The sizes that a hybrid detector resizes images to, under torchvision's names."""

from collections.abc import Callable
from typing import Any

from fpn_trt.errors import InputError
from fpn_trt.modules.detector_base import Detector
from fpn_trt.schema.preprocessing import Preprocessing


class TransformProxy:
    _detector: Detector
    _set_sizes: Callable[[Preprocessing], None]

    def __init__(self, detector: Detector, set_sizes: Callable[[Preprocessing], None]) -> None:
        """`set_sizes` stores the validated sizes of an assignment in the model of `detector`."""
        vars(self).update(_detector=detector, _set_sizes=set_sizes)

    @property
    def min_size(self) -> tuple[int]:
        return (self._detector.preprocessing.min_size,)

    @property
    def max_size(self) -> int:
        return self._detector.preprocessing.max_size

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("min_size", "max_size"):
            raise InputError(f"transform.{name} cannot be set on this detector; expected min_size or max_size.")
        value = value[-1] if isinstance(value, list | tuple) and value else value
        self._set_sizes(self._detector.preprocessing.replace_field(name, value))
