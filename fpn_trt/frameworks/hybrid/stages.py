"""Describe and compile the builtin stages of a model that has custom modules."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.frameworks.hybrid.watchers import AttributeWatcher, WeightWatcher
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.snapshot import describe_layers, require_finite_weights, snapshot_module
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.modules.base import are_weights_equal
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.spec import FeatureSpec
from fpn_trt.utils.torch_internals import get_forward_hooks


class Stage(NamedTuple):
    """A builtin method of one of a model's modules, its owner, and the function that replaces it."""

    path: str  # From the model, such as "roi_heads.forward".
    # Takes a `StageRunner`, the owner and the method's arguments. It reads the owner's settings at each call.
    run: Callable[..., Any]
    children: tuple[str, ...] = ()  # The owner's submodules that the method calls and `run` does not. Some may be None.
    build_networks: Callable[[Any, FeatureSpec], Mapping[str, TracedNetwork]] | None = None  # Takes the owner.
    settings: tuple[str, ...] = ()  # The attributes of those networks' modules that `run` reads at each call.

    def get_owner(self, model: nn.Module) -> Any:
        return model.get_submodule(self.path.rpartition(".")[0])

    def get_method(self, owner: nn.Module) -> Callable[..., Any]:
        return getattr(owner, self.path.rpartition(".")[2])

    def get_networks(self, source: ImportedDetector) -> Mapping[str, TracedNetwork]:
        """Return the per-box networks that `run` needs, by their names in a spec's `poolings`."""
        owner = self.get_owner(source.model)
        return self.build_networks(owner, source.backbone.features) if self.build_networks else {}

    def has_same_layers(self, model: nn.Module, original: nn.Module) -> bool:
        return have_same_layers(self.get_owner(model), self.get_owner(original), self.children, self.settings)


class CompiledStage:
    """The replacement for the method at `path` of `model`. It holds while the modules that it skips are unchanged."""

    def __init__(
        self, model: Any, path: str, children: Iterable[str], method: Callable[..., Any],
        is_applicable: Callable[[], bool] = lambda: True,
    ) -> None:  # fmt: skip
        """`children` are the dotted paths, from the method's owner, of the modules that `method` skips.

        `is_applicable` returns whether `method` still equals the model's own. It is called after an attribute changes.
        """
        owner_path, _, self._name = path.rpartition(".")
        self._model, self._owner_path, self._children, self.method = model, owner_path, tuple(children), method
        for child in list_children(self._owner, self._children):
            state = child.state_dict()
            if any(tensor.is_inference() for tensor in state.values()):  # They do not count writes.
                state.update({key: tensor.clone() for key, tensor in state.items()})
                child.load_state_dict(state, assign=True)
        self._weights = WeightWatcher(list_children(self._owner, self._children))
        self._is_applicable, self._last_check = is_applicable, (AttributeWatcher(self._list_modules()), True)

    @property
    def _owner(self) -> nn.Module:
        return self._model.get_submodule(self._owner_path)

    def is_stale(self) -> bool:
        """Return whether a weight of a skipped module has been written or replaced since it was compiled."""
        return self._weights.has_changed(list_children(self._owner, self._children))

    def is_bypassed(self) -> bool:
        """Return whether the owner's method must run, since it or a skipped module was customized or hooked."""
        children = list_children(owner := self._owner, self._children)
        if self._name in vars(owner) or any(map(has_forward_hooks, children)):
            return True
        (attributes, is_applicable), modules = self._last_check, self._list_modules()
        if attributes.has_changed(modules):
            self._last_check = AttributeWatcher(modules), (is_applicable := self._is_applicable())
        return not is_applicable

    def _list_modules(self) -> list[nn.Module]:
        """Return the owner, each skipped module, and the modules between them."""
        owner, parent_paths = self._owner, dict.fromkeys(path.rpartition(".")[0] for path in self._children)
        skipped = (module for child in list_children(owner, self._children) for module in child.modules())
        return [owner, *list_children(owner, filter(None, parent_paths)), *skipped]


def compile_stage(
    stage: Stage, model: nn.Module, source: ImportedDetector, platform: Platform, is_applicable: Callable[[], bool]
) -> CompiledStage:
    """Compile `stage` with the weights of `model`, which is the copy of `source.model` that runs."""
    owner, features, networks = stage.get_owner(model), source.backbone.features, stage.get_networks(source)
    is_modified = are_children_modified(owner, stage.get_owner(source.model), stage.children)
    if is_modified and stage.build_networks:
        require_finite_weights(snapshot := snapshot_module(owner, keep_hooks=False))
        networks = stage.build_networks(snapshot, features)
    for network in networks.values():
        network.is_transient = is_modified or source.backbone.network.is_transient
    runner = StageRunner.compile(features, networks, platform)
    return CompiledStage(model, stage.path, stage.children, partial(stage.run, runner), is_applicable)


def list_children(owner: nn.Module, paths: Iterable[str]) -> list[nn.Module]:
    """Return the submodule of `owner` at each of the dotted `paths` that has one."""
    split_paths = (path.rpartition(".") for path in paths)
    children = (getattr(owner.get_submodule(parent), name, None) for parent, _, name in split_paths)
    return [child for child in children if isinstance(child, nn.Module)]


def are_children_modified(owner: nn.Module, original: nn.Module, paths: Iterable[str]) -> bool:
    """Return whether the weights of the submodules at `paths` differ between `owner` and `original`."""
    actual, expected = (nn.ModuleList(list_children(module, paths)).state_dict() for module in (owner, original))
    return not are_weights_equal(actual, expected)


def have_same_layers(owner: nn.Module, original: nn.Module, paths: Iterable[str], settings: Collection[str]) -> bool:
    """Return whether each submodule at `paths` that has weights is as in `original`, but for those and `settings`."""
    actual, expected = (
        [describe_layers(child, settings) for child in list_children(module, paths) if list(child.parameters())]
        for module in (owner, original)
    )
    return actual == expected


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether `module` or any of its submodules has a forward hook."""
    return any(map(get_forward_hooks, module.modules()))
