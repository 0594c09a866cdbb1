"""Detect where a module runs other code at inference than its library's.

The analysis follows the names that `forward` references, through the methods of its class and the functions of its
Python module. So a subclass that changes only construction, losses or saving counts as builtin, and a method or
function that was monkey-patched on the library's own class or module does not.
"""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from fpn_trt.utils.torch_internals import get_forward_hooks

_BASE_LIBRARIES = ("torch", "torchvision")  # Every framework calls these.
_TRAINING_NAME_PATTERN = re.compile(
    r"loss|training_samples|assign_targets|^encode|^torch_choice$|onnx|_log_api_usage"
    r"|label_and_sample|_label_boxes$|_training$|_for_gt_classes$|^select_\w*proposals|^get_event_storage$"
)
_ENTRY_POINTS = ("forward", "__call__", "postprocess", "decode")


def find_customization(
    instance: Any, *classes: type, allowed: tuple[str, ...] = (), entry_points: tuple[str, ...] = _ENTRY_POINTS
) -> str | None:
    """Return how `instance`, without its children, differs at inference from the first of `classes` that it inherits.

    The result completes a sentence whose subject is the module's path. Overrides of the `allowed` names are ignored.
    """
    builtin_class = next((candidate for candidate in classes if isinstance(instance, candidate)), None)
    if builtin_class is None:
        return f"is a {type(instance).__name__}, which is not a builtin class"
    if isinstance(instance, nn.Module) and get_forward_hooks(instance):
        return "is hooked"
    entry_points = tuple(name for name in entry_points if name in dir(builtin_class))
    if names := [name for name in find_overrides(instance, builtin_class, entry_points) if name not in allowed]:
        return f"runs its own {names[0]}"
    return None


def find_overrides(
    instance: object, builtin_class: type, entry_points: tuple[str, ...] = ("forward", "__call__")
) -> list[str]:
    """Return the names reachable from `entry_points` whose code is not from the library of `builtin_class`."""
    overrides, visited, pending = [], set[object](), [(instance, name) for name in entry_points]
    library = builtin_class.__module__.partition(".")[0]
    while pending:
        owner, name = pending.pop()
        if (id(owner), name) in visited or _TRAINING_NAME_PATTERN.search(name):
            continue
        visited.add((id(owner), name))
        value = inspect.getattr_static(owner, name, None)
        value = getattr(value, "__func__", value)
        builtin_value = inspect.getattr_static(builtin_class, name, None)
        is_overridden = owner is instance and value is not getattr(builtin_value, "__func__", builtin_value)
        if is_overridden or (callable(value) and not _is_from_library(value, name, library)):
            overrides.append(name)
        elif isinstance(value := inspect.unwrap(value), FunctionType) and value.__module__.startswith(library):
            pending += _list_references(value, instance, builtin_class, library)
        elif isinstance(value, type) and value.__module__.startswith(library) and "__call__" in vars(value):
            pending.append((value, "__call__"))
    return overrides


def _is_from_library(value: Any, name: str, library: str) -> bool:
    packages = library, *_BASE_LIBRARIES
    if isinstance(value, FunctionType):
        directories = tuple(path for package in packages for path in getattr(sys.modules.get(package), "__path__", ()))
        is_renamed = value.__name__ != name and value.__module__.startswith(library)
        return value.__code__.co_filename.startswith(directories) and not is_renamed
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return package in (*packages, "typing", "collections", "builtins") and not hasattr(value, "func")


def _list_references(
    function: FunctionType, instance: object, builtin_class: type, library: str
) -> Iterator[tuple[object, str]]:
    """Yield (owner, name) for each method, global, and function of the library's modules that `function` names."""
    names, defining_module = set(_list_names(function.__code__)), inspect.getmodule(function)
    for name in names:
        if callable(getattr(builtin_class, name, None)) and not hasattr(nn.Module, name):
            yield instance, name
        if isinstance(value := function.__globals__.get(name), ModuleType):
            if value.__name__.startswith(library):
                yield from ((value, attribute) for attribute in names if callable(vars(value).get(attribute)))
        elif callable(value):
            yield defining_module, name


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def list_subclass_references(instance: object, builtin_class: type) -> set[str]:
    """Return the names that the inference methods which `instance` adds to `builtin_class` reference."""
    owners = [instance, *(owner for owner in type(instance).__mro__ if owner not in builtin_class.__mro__)]
    methods: Iterator[Any] = (
        value.fget if isinstance(value, property) else value
        for owner in owners
        for name, value in vars(owner).items()
        if name not in ("__init__", "init_weights", "train") and not _TRAINING_NAME_PATTERN.search(name)
        if isinstance(value, FunctionType | MethodType | property)
    )
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return {name for code in codes if code for name in _list_names(code)}


def find_hooked_modules(module: nn.Module, path: str) -> dict[str, str]:
    """Return a reason, by path, for each submodule with a forward hook, which a graph would never call."""
    return {name: "is hooked" for name, layer in module.named_modules(prefix=path) if get_forward_hooks(layer)}


def format_customizations(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{path or 'the model'} {reason}" for path, reason in reasons.items())
