"""Build an MMDetection model from a config file, which is a Python program and is run, or from a checkpoint alone."""

import dis
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import nn

from fpn_trt.checkpoint.loading import load_and_describe_mismatch
from fpn_trt.checkpoint.reader import open_checkpoint, select_weights
from fpn_trt.errors import Error, InputError, ModelError
from fpn_trt.frameworks.mmdetection import settings
from fpn_trt.frameworks.mmdetection.checkpoint_config import parse_checkpoint_config
from fpn_trt.schema.overrides import ModelSettings
from fpn_trt.utils.filesystem import PathLike, require_file
from fpn_trt.utils.text import escape_text

SCOPE = "mmdet"
# The values of `type` that MMDetection looks up elsewhere than in a registry, and its scope.
_UNREGISTERED_TYPES = {SCOPE, "nms", "soft_nms", "RoIAlign", "RoIPool", "SimpleRoIAlign"}
# Through these, a constructor evaluates an argument, runs a config, or downloads and unpickles weights.
_UNSAFE_GLOBALS, _UNSAFE_ATTRIBUTES = {"eval", "exec", "load_checkpoint"}, {"fromfile", "from_pretrained"}
_DERIVED_BUFFER_PATTERN = re.compile(r"data_preprocessor\.(mean|std)")  # Early releases stored these.


def load_model(name: PathLike, weights: PathLike | None, key: str | None, overrides: ModelSettings) -> nn.Module:
    """Return what `init_detector` does, on the CPU. `name` is a config file, or a checkpoint that holds its config."""
    is_config_file = Path(name).suffix.lower() == ".py"
    if weights is None and is_config_file:
        raise InputError(f"{name} needs weights (--weights): a checkpoint such as epoch_12.pth.")
    checkpoint = open_checkpoint(weights := weights or name)
    meta = _get_meta(checkpoint.content)
    try:
        if is_config_file:
            config = Config.fromfile(require_file(name, "the config"))
        else:
            config_meta = meta if weights == name else _get_meta(open_checkpoint(name).content)
            config = Config(parse_checkpoint_config(config_meta, str(name), _is_safe_type))
        model = _build_model(config)
    except Error:
        raise
    except Exception as error:  # MMEngine reports a bad config with assertions and key errors.
        raise InputError(
            f"MMDetection cannot build a model from {name} ({type(error).__name__}: {escape_text(error):.200}). "
            "List modules of your own in the config's custom_imports, or build the model in Python and export that."
        ) from error
    if key is None and meta and {"state_dict", "ema_state_dict"} <= checkpoint.content.keys():
        key = "state_dict"  # MMEngine swaps the two, so this has the average. Do not advise the other.
    state_dict = select_weights(checkpoint, weights, key)
    state_dict = {name: value for name, value in state_dict.items() if not _DERIVED_BUFFER_PATTERN.fullmatch(name)}
    if mismatch := load_and_describe_mismatch(model, state_dict):
        raise ModelError(f"{weights} does not fit {name}: {mismatch}. Use the config that they were trained with.")
    model.cfg, model.dataset_meta = config, _get_dataset_meta(meta)
    settings.apply_overrides(model, overrides)
    return model


def _build_model(config: Config) -> Any:
    """Build `config.model`. As in `init_detector`, MMEngine's default scope stays set, which pipelines rely on."""
    if DefaultScope.get_current_instance() is None:
        DefaultScope.get_instance(SCOPE, scope_name=SCOPE)
    with DefaultScope.overwrite_default_scope(config.get("default_scope") or SCOPE):
        return revert_sync_batchnorm(MODELS.build(config.model))


def _is_safe_type(name: str) -> bool:
    """Return whether `name` is registered and runs no argument as code. `Registry.get` would import any other name."""
    name = name.removeprefix(f"{SCOPE}.")
    for registry in MODELS, TASK_UTILS, TRANSFORMS:
        registry.import_from_location()
        if registered := registry.module_dict.get(name) or registry.parent.module_dict.get(name):
            return not any(map(_has_unsafe_constructor, getattr(registered, "__mro__", ())))
    return name in _UNREGISTERED_TYPES


def _has_unsafe_constructor(module_class: type) -> bool:
    if not inspect.isfunction(constructor := inspect.unwrap(vars(module_class).get("__init__"))):  # type: ignore[arg-type]
        return False
    return any(
        instruction.argval in (_UNSAFE_GLOBALS if instruction.opname == "LOAD_GLOBAL" else _UNSAFE_ATTRIBUTES)
        for instruction in dis.get_instructions(constructor)
        if instruction.opcode in dis.hasname
    )


def _get_meta(content: object) -> Mapping[str, Any]:
    meta = content.get("meta") if isinstance(content, dict) else None
    return meta if isinstance(meta, dict) else {}


def _get_dataset_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `classes` and the `palette` in `meta`, under any of the keys that releases have used."""
    entries = meta["dataset_meta"] if isinstance(meta.get("dataset_meta"), dict) else meta
    values = {str(key).lower(): value for key, value in entries.items()}
    if isinstance(values.get("classes"), str):  # A one-class tuple that lacks its comma.
        values["classes"] = (values["classes"],)
    return {key: values[key] for key in ("classes", "palette") if isinstance(values.get(key), list | tuple)}
