"""Replace methods of a module's submodules for one call, without modifying the module."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from torch import nn


def override_methods(module: nn.Module, overrides: Mapping[str, Callable[..., Any]]) -> Any:
    """Return a view of `module` in which the method at each dotted path of `overrides` is replaced.

    A replacement gets its owner's view as the first argument. A view shares the attributes of its module, so whatever
    custom code assigns during a call is kept, and other threads still see the original methods.
    """
    if not overrides:
        return module
    names = tuple(dict.fromkeys(path.partition(".")[0] for path in overrides))
    members = {
        name: overrides.get(name) or override_methods(getattr(module, name), _select_child_paths(overrides, name))
        for name in names
    }
    view: Any = object.__new__(_get_view_class(type(module), names))  # type: ignore[arg-type]
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_view_members", members)
    return view


def _select_child_paths[Value](values: Mapping[str, Value], name: str) -> dict[str, Value]:
    return {path.partition(".")[2]: value for path, value in values.items() if path.startswith(f"{name}.")}


@cache
def _get_view_class(base: type, names: tuple[str, ...]) -> type:
    properties = {name: property(partial(_get_member, name)) for name in names}
    return type(base.__name__, (base,), {"__slots__": ("_view_members",), "__module__": base.__module__, **properties})


def _get_member(name: str, view: Any) -> Any:
    member = view._view_members[name]
    return member if isinstance(member, nn.Module) else partial(member, view)
