"""Detect changes to the weights or the attributes of modules, quickly enough to do so at each call."""

import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch import Tensor, nn

from fpn_trt.utils.torch_internals import MODULE_BOOKKEEPING, get_tensor_version

_MAX_DEPTH = 3  # Reaches MMDetection's `test_cfg.nms.type`.
_MAX_ITEMS = 64  # Of each container. Custom code may collect results in one without bound.
_SCALAR_TYPES = frozenset([bool, int, float, str, tuple, type(None)])


class WeightWatcher:
    """Detects a write to, or a replacement of, a parameter or buffer of some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # This reference prevents the reuse of the tensors' addresses.
        self._tensors = [tensor.detach() for tensor in _list_tensors(modules)]
        self._versions = _list_versions(self._tensors)

    def has_changed(self, modules: Iterable[nn.Module]) -> bool:
        return _list_versions(_list_tensors(modules)) != self._versions


class AttributeWatcher:
    """Detects an assignment in some modules, in their containers and helper objects, or to a method of their classes.

    It ignores hooks, and looks into a submodule only if that is among `modules`.
    """

    def __init__(self, modules: Iterable[nn.Module], *, ignore_results: bool = True) -> None:
        """`ignore_results` skips tensors and the ends of long containers, which custom code may write at each call."""
        self._ignore_results = ignore_results
        self._values = self._list_attributes(modules)

    def has_changed(self, modules: Iterable[nn.Module]) -> bool:
        values = self._list_attributes(modules)
        return len(values) != len(self._values) or not all(map(operator.is_, values, self._values))

    def _list_attributes(self, modules: Iterable[nn.Module]) -> list[Any]:
        values: list[Any] = []
        classes: dict[type, None] = {}  # An ordered set.
        for module in modules:
            values += module, type(module)
            classes[type(module)] = None
            attributes = [value for name, value in vars(module).items() if name not in MODULE_BOOKKEEPING]
            self._append_values(values, classes, attributes, 1)
        return values + _list_methods(classes)

    def _append_values(self, values: list[Any], classes: dict[type, None], items: Iterable[Any], depth: int) -> None:
        for item in items:
            if type(item) in _SCALAR_TYPES or isinstance(item, nn.Module):
                values.append(item)
            elif isinstance(item, dict | list):
                values.append(item)
                if depth < _MAX_DEPTH:
                    contents = dict.values(item) if isinstance(item, dict) else item
                    max_items = _MAX_ITEMS if self._ignore_results else None
                    self._append_values(values, classes, islice(contents, max_items), depth + 1)
            elif not (self._ignore_results and isinstance(item, Tensor)):
                values += item, type(item), *getattr(item, "__dict__", {}).values()
                classes[type(item)] = None


def _list_methods(classes: Iterable[type]) -> list[Any]:
    """Return the methods of `classes` and their bases, except those of `nn.Module`, which `torch.compile` patches."""
    bases = dict.fromkeys(base for item in classes for base in item.__mro__ if base not in (nn.Module, object))
    return [value for base in bases for value in vars(base).values() if callable(value)]


def _list_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


def _list_versions(tensors: Iterable[Tensor]) -> list[tuple[int, int | None]]:
    return [(tensor.data_ptr(), get_tensor_version(tensor)) for tensor in tensors]
