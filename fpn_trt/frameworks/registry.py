"""Find the adapter for a model or for a model name."""

import importlib
import sys

from torch import nn

from fpn_trt.frameworks.interface import Framework

# Each subpackage of `frameworks`, and the top-level module of its library. The first match wins.
_LIBRARIES = {
    "mmdetection": "mmdet",
    "detectron2": "detectron2",
    "torchvision": "torchvision",
}
_DEFAULT_SUBPACKAGE = "torchvision"


def import_framework(subpackage: str) -> Framework:
    return importlib.import_module(f"fpn_trt.frameworks.{subpackage}.adapter").FRAMEWORK


def list_frameworks() -> list[Framework]:
    return [import_framework(subpackage) for subpackage in _LIBRARIES]


def _list_active_frameworks() -> list[Framework]:
    """Return the adapters whose library is imported. No object can come from any other."""
    return [import_framework(subpackage) for subpackage, library in _LIBRARIES.items() if sys.modules.get(library)]


def is_detector(model: nn.Module) -> bool:
    return any(framework.is_detector(model) for framework in _list_active_frameworks())


def get_framework(model: nn.Module) -> Framework:
    """Return the adapter for a detector or a backbone. A module that none recognizes gets torchvision's."""
    for framework in _list_active_frameworks():
        if framework.is_detector(model) or framework.is_backbone(model):
            return framework
    return import_framework(_DEFAULT_SUBPACKAGE)


def substitute_layers[Module: nn.Module](snapshot: Module) -> Module:
    """Apply each framework's `substitute_layers` to `snapshot`, and return it."""
    for framework in _list_active_frameworks():
        framework.substitute_layers(snapshot)
    return snapshot


def get_framework_for_predictor(value: object) -> Framework | None:
    return next((framework for framework in _list_active_frameworks() if framework.is_predictor(value)), None)


def get_framework_for_name(name: object) -> Framework | None:
    """Return the adapter that loads the model `name`, or None for `package.module:function` and unknown names."""
    return next((framework for framework in map(import_framework, _LIBRARIES) if framework.is_model_name(name)), None)


def is_config(name: object) -> bool:
    """Return whether the model `name` is the path of a framework's config file."""
    return (framework := get_framework_for_name(name)) is not None and framework.is_config(name)
