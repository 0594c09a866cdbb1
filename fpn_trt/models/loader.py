"""Build a PyTorch model from a name, a checkpoint, and the settings that a checkpoint does not store."""

import importlib
import inspect
import logging
import os
import re
import sys
from typing import Any

from torch import nn

from fpn_trt.checkpoint.loading import require_no_key
from fpn_trt.checkpoint.reader import read_weights
from fpn_trt.errors import InputError
from fpn_trt.frameworks.interface import LoadedModel
from fpn_trt.frameworks.registry import get_framework, get_framework_for_name, is_detector, list_frameworks
from fpn_trt.frontend.unwrap import find_detectors
from fpn_trt.models.import_errors import is_missing_torchscript, translate_import_errors
from fpn_trt.schema.overrides import ModelSettings
from fpn_trt.utils.dtypes import use_float32_default
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.validation import translate_validation_errors

log = logging.getLogger(__name__)


def load_model(
    name: PathLike, weights: PathLike | None = None, *, key: str | None = None, **settings: Any
) -> nn.Module:
    """Return an eval-mode model on the CPU, and log the settings that had to be assumed.

    `name` is one of torchvision's FPN detectors; a Detectron2 config, which is a .yaml or .py file; an
    MMDetection config or checkpoint; or `package.module:function`, which is called with no arguments.
    `weights` is a checkpoint, loaded strictly, or for torchvision's detectors a name such as "DEFAULT" to download.
    `key` chooses among a checkpoint's sets of weights, such as "model_ema". By default the raw weights load.
    """
    model, assumed_settings = build_model(name, weights, key, settings)
    if assumed_settings is not None:
        listed = ", ".join(f"{setting}: {value}" for setting, value in assumed_settings.items())
        log.warning("A checkpoint does not store these settings, so they are assumed: %s.", listed or "nothing")
    return model


@use_float32_default()  # A model that is built in FP16 would round the weights as they load.
def build_model(name: PathLike, weights: PathLike | None, key: str | None, fields: dict[str, Any]) -> LoadedModel:
    """Do the work of `load_model`, but return the assumed settings. `fields` are those of `ModelSettings`."""
    with translate_validation_errors("bad model settings"):
        settings = ModelSettings(**fields)
    if not isinstance(weights, str | os.PathLike | None):
        raise InputError(f"weights is a {type(weights).__name__}; expected a checkpoint's path, or 'DEFAULT'.")
    if framework := get_framework_for_name(name):
        with translate_import_errors(name):
            loaded = framework.load_model(name, weights, key, settings)
    elif isinstance(name, str) and ":" in name:
        loaded = LoadedModel(_load_from_factory(name, weights, key, settings))
    else:
        *descriptions, last = (framework.model_name_description for framework in list_frameworks())
        raise InputError(
            f"the model is {name!r:.80}; expected package.module:function, {', '.join(descriptions)}, or {last}."
        )
    loaded.model.eval()
    return loaded


def _load_from_factory(name: str, weights: PathLike | None, key: str | None, settings: ModelSettings) -> nn.Module:
    if weights is None:
        require_no_key(key)
    state_dict = None if weights is None else read_weights(weights, key)
    model = _call_factory(name)
    detectors = list(find_detectors(model, is_detector).values())
    detector = detectors[0] if len(detectors) == 1 else model
    framework = get_framework(detector)
    if state_dict is not None:
        # `read_weights` removes the prefix that a wrapper adds to every key.
        owner = model if state_dict.keys() & model.state_dict().keys() else detector
        framework.load_weights(owner, state_dict, f"{weights} does not fit {name}")
    framework.apply_overrides(detector, settings)
    return model


def _call_factory(name: str) -> nn.Module:
    """Import and call `name`, which is `package.module:function`."""
    module_name, _, function_name = name.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # A console script's path lacks the working directory, which has the user's code.
    if not re.fullmatch(r"\w[\w.-]*:\w+", name) or module_name.endswith(".py"):
        raise InputError(f"the model is {name!r}; expected package.module:function, with dots and no file suffix.")
    try:
        factory = getattr(importlib.import_module(module_name), function_name)
    except (ImportError, AttributeError) as error:
        if is_missing_torchscript(error):
            with translate_import_errors(name):
                raise
        raise InputError(f"cannot find {name} ({error}); run this where `import {module_name}` works.") from error
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise InputError(f"{name} cannot be called without arguments ({error}); name a function that can.") from None
    if not isinstance(model := factory(), nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}; expected an nn.Module.")
    return model
