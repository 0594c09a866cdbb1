"""Read and validate the YAML config of an export."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import ConfigDict, Field
from torch import nn

from fpn_trt.errors import InputError
from fpn_trt.frameworks.registry import is_config
from fpn_trt.models.loader import load_model
from fpn_trt.schema.options import Options
from fpn_trt.schema.overrides import ModelSettings, rename_max_detections
from fpn_trt.utils import yaml_limits
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.validation import UnitFloat, translate_validation_errors

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
PRESETS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "presets"
    if (_PACKAGE_DIRECTORY / "presets").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
MAX_FILE_BYTES = 4 << 20
_PATH_KEYS = ("weights", "output", "calibration")
_CONTROL_CHARACTERS = re.compile("[\0-\x1f\ud800-\udfff]")
BoundedString = Annotated[str, Field(max_length=4096)]  # Linux's limit for a path. Error messages quote these values.


class ExportConfig(ModelSettings, Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # A class name can be a number.

    model: BoundedString
    weights: BoundedString | None = None
    key: BoundedString | None = None
    output: BoundedString | None = None
    calibration: BoundedString | None = None
    min_agreement: UnitFloat | None = None

    def load_model(self) -> nn.Module:
        return load_model(
            self.model, self.weights, key=self.key, **self.model_dump(include=set(ModelSettings.model_fields))
        )

    def get_export_options(self) -> dict[str, Any]:
        return self.model_dump(include={*Options.model_fields, "calibration", "min_agreement"}, exclude_none=True)


class _ConfigLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and keeps `no` and `010` as strings for the fields to parse."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []  # A tag such as !!map can be on any node.
        keys = Counter(key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode))
        if duplicates := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"{duplicates[0]} is set twice")
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _ConfigLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _ConfigLoader.yaml_constructors["tag:yaml.org,2002:str"])


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS_DIRECTORY.glob("*.yaml"))


def read_config(source: PathLike | None, **overrides: Any) -> ExportConfig:
    """Read `source`, a file or a preset, and apply non-None `overrides`. A file's paths are relative to it."""
    layers = map(rename_max_detections, ({} if source is None else _read_fields(source), overrides))
    fields = {key: value for layer in layers for key, value in layer.items() if value is not None}
    with translate_validation_errors(str(source or "bad arguments")):
        return ExportConfig.model_validate(fields)


def _read_fields(source: PathLike) -> dict[str, Any]:
    is_preset = not os.path.isfile(source)  # noqa: PTH113 (a name may be too long)
    if is_preset and str(source) not in list_presets():
        raise InputError(
            f"the config {str(source)!r} is not a file, nor one of the presets: {', '.join(list_presets())}."
        )
    path = PRESETS_DIRECTORY / f"{source}.yaml" if is_preset else Path(source)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise yaml.YAMLError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        yaml_limits.check_yaml_limits(content := path.read_bytes())
        fields = yaml.load(content, _ConfigLoader)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check its permissions.") from error
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:  # The last three are not wrapped.
        raise yaml_limits.make_yaml_error(path, error) from error
    if not isinstance(fields, dict):
        content_type = "no settings" if fields is None else f"a {type(fields).__name__}"
        raise InputError(f"{path} contains {content_type}; expected lines of `key: value`.")
    if {"MODEL", "_BASE_"} & fields.keys():
        raise InputError(f"{path} is a Detectron2 config; name it as the model, not with --config.")
    for key in "model", *_PATH_KEYS:
        if isinstance(value := fields.get(key), str) and _CONTROL_CHARACTERS.search(value):
            raise InputError(
                f"{path}: {key} is {value!r:.80}; expected no control characters. In double quotes a backslash "
                "starts an escape, so put a Windows path in single quotes, or write it with forward slashes."
            )
    if is_config(model := fields.get("model", "")) and os.path.isfile(path.parent / model):  # noqa: PTH113
        fields["model"] = str(path.parent / model)
    for key in _PATH_KEYS:
        if isinstance(value := fields.get(key), str) and value not in ("DEFAULT", "COCO_V1") and not is_preset:
            fields[key] = str(path.parent / os.path.expanduser(value))  # noqa: PTH111 (`Path` raises for ~typo)
    return fields
