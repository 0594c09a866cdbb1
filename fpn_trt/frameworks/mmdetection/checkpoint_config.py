"""Read the config that an MMDetection checkpoint holds as Python text, without running it."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fpn_trt.errors import InputError
from fpn_trt.frameworks.mmdetection.conventions import find_test_pipeline
from fpn_trt.utils.text import escape_text

MAX_CONFIG_LENGTH = 1 << 22
# Inference does not read these. They may name classes that only the training code registers, or URLs.
_TRAINING_KEYS = ("train_cfg", "batch_augments", "init_cfg", "pretrained")
_ADVICE = "Name its config.py as the model, and pass the checkpoint as weights (--weights)."


def _evaluate(node: ast.expr) -> Any:
    """Return the value of a literal that may hold `dict(...)` calls. Raise a `ValueError` for any other expression."""
    match node:
        case ast.Call(ast.Name("dict"), [] | [ast.Dict() | ast.List()] as arguments, keywords):
            return dict(*map(_evaluate, arguments)) | {keyword.arg: _evaluate(keyword.value) for keyword in keywords}
        case ast.Dict(keys, values):
            return {ast.literal_eval(key or node): _evaluate(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(items):
            return list(map(_evaluate, items))
        case ast.Tuple(items):
            return tuple(map(_evaluate, items))
    return ast.literal_eval(node)


def _clear_training_keys(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_clear_training_keys, value))
    if isinstance(value, dict):
        return {key: None if key in _TRAINING_KEYS else _clear_training_keys(item) for key, item in value.items()}
    return value


def _list_type_names(value: Any) -> Iterator[Any]:
    """Yield each value that MMEngine may resolve to a class or a package, at any depth.

    Some classes use another argument as a `type`, so that includes any dotted name in an installed package.
    """
    if isinstance(value, str):
        package, dot, _ = value.partition(".")
        if dot and package and (package in sys.modules or importlib.util.find_spec(package)):
            yield value
    if isinstance(value, dict):
        yield from (value[key] for key in ("type", "_scope_") if key in value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _list_type_names(item)


def parse_checkpoint_config(meta: Mapping[str, Any], name: str, is_safe_type: Callable[[str], bool]) -> dict[str, Any]:
    """Return the `model` and the test pipeline in the `meta` of the checkpoint `name`, as the fields of a config.

    Every `type` must satisfy `is_safe_type`, since MMEngine would import any other, and mmcv evaluates that of NMS.
    """
    if not isinstance(text := meta.get("cfg"), str) or len(text) > MAX_CONFIG_LENGTH:
        raise InputError(
            f"{name} holds no MMDetection 3 config, so it cannot be the model. Name the model or its config, and pass "
            "the checkpoint as weights (--weights)."
        )
    try:
        assignments = (statement for statement in ast.parse(text).body if isinstance(statement, ast.Assign))
        nodes = {ast.unparse(statement.targets[0]): statement.value for statement in assignments}
        config: dict[str, Any] = {key: _evaluate(nodes[key]) for key in ("model", "test_dataloader") if key in nodes}
        fields = {"model": _clear_training_keys(dict(config["model"]))}
        if pipeline := find_test_pipeline(config):
            fields["test_dataloader"] = {"dataset": {"pipeline": pipeline}}
        type_names = list(_list_type_names(fields))
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError, MemoryError) as error:
        raise InputError(
            f"the config in {name} is not plain data ({escape_text(error):.100}), and is not run. {_ADVICE}"
        ) from None
    if unknown_names := [item for item in type_names if not (isinstance(item, str) and is_safe_type(item))]:
        raise InputError(
            f"the config in {name} has the type {unknown_names[0]!r:.80}, which is not registered or loads "
            f"other files, so building it could run code. {_ADVICE}"
        )
    return fields
