"""The base class of `Detector` and `CompiledBackbone`."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

import fpn_trt
from fpn_trt.errors import InputError, ModelError
from fpn_trt.executors.interface import Execution
from fpn_trt.runtime.info import RuntimeInfo
from fpn_trt.runtime.platform import Platform, open_with_kernel_fallback, resolve_platform
from fpn_trt.schema.options import Options
from fpn_trt.utils.aliases import Backend
from fpn_trt.utils.torch_internals import get_buffer

BUNDLE_KEY = "bundle_digest"
PICKLE_FORMAT = 1
_COMPILE_OPTIONS = frozenset({"backend", *Options.model_fields})


class InferenceModule(nn.Module, ABC):
    """A module with frozen weights. Its runtime belongs to one device and one process, and is opened on demand."""

    _anchor: Tensor  # An empty buffer. It follows `.to()`, and so gives the device and the dtype.
    # The attributes that `restore_model` rebuilds. A pickle stores all others: hooks, and what the user has set.
    _RESTORED_ATTRIBUTES: ClassVar[frozenset[str]] = frozenset(
        {"options", "backend", "_opened", "_open_lock", "_parameters", "_buffers", "_non_persistent_buffers_set"}
    )

    def __init__(self, options: Options, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.training, self.options = False, options
        vars(self)["backend"] = backend
        self.register_buffer("_anchor", torch.empty(0, device=device, dtype=dtype), persistent=False)
        self._opened: Any = None
        self._open_lock = threading.RLock()

    backend: Backend

    @abstractmethod
    def _open(self, platform: Platform) -> Any:
        """Return a new runtime for `platform`."""

    @abstractmethod
    def _get_source_module(self) -> nn.Module | None:
        """Return the snapshot of the source PyTorch module, or None for a module that was loaded from a file."""

    @abstractmethod
    def _digest(self) -> str:
        """Return a hexadecimal digest of the weights."""

    @abstractmethod
    def _load_weights_from(self, module: nn.Module) -> None:
        """Replace the weights with those of `module`, which is a modified snapshot of `_get_source_module()`."""

    @abstractmethod
    def _get_pickle_fields(self) -> dict[str, Any]:
        """Return the `kind` of this module and its data for `restore_model`, with no instance of an internal class."""

    @property
    def device(self) -> torch.device:
        return get_buffer(self, "_anchor").device

    @property
    def output_dtype(self) -> torch.dtype:
        """The dtype of the outputs, which is independent of the precision of the layers."""
        return self._anchor.dtype

    def get_runtime(self) -> Any:
        """Return the runtime for the current device. The first call opens it, and builds what the cache lacks."""
        if (runtime := self._opened) is None:
            device = self.device
            with (
                self._open_lock,
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
            ):
                if self._opened is None:
                    # `backend` selects a GPU executor, so an explicit move to the CPU overrides it.
                    backend = "auto" if device.type == "cpu" else self.backend
                    self._opened = open_with_kernel_fallback(
                        resolve_platform(device, backend, self.options), self._open
                    )
                runtime = self._opened
        return runtime

    def get_executions(self) -> list[Execution]:
        """Return the executor and the precision of each network, the backbone's first."""
        return self.get_runtime().executions

    def get_runtime_info(self) -> RuntimeInfo:
        """Return the device, executors, precision and versions that run this module, after every fallback.

        A module that was moved, copied or given new weights is compiled first.
        """
        return RuntimeInfo.from_executions(self.device, self.get_executions())

    def extra_repr(self) -> str:
        """Format the runtime info or, since `repr` must not compile, the options of a module that is not compiled."""
        if self._opened is None:
            return f"device={self.device}, requested_precision={self.options.precision}, not compiled yet"
        info = self.get_runtime_info()
        executors, versions = "+".join(info.executors), ", ".join(map(" ".join, info.versions.items()))
        return f"device={info.device}, executors={executors}, precision={info.precision}, versions=({versions})"

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that a parent module can be trained."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        previous_device = self.device
        super()._apply(fn, recurse)
        if self.device != previous_device:
            self._opened = None
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _COMPILE_OPTIONS:
            raise InputError(
                f"cannot set {name} on a compiled module; pass {name}={value!r:.60} to `accelerate`, "
                "`compile_backbone` or `load`."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_opened": None, "_open_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_open_lock": threading.RLock()})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as versioned data and one public function, so that a stored pickle names no internal class."""
        # A tensor stands for the device and the dtype, so that `torch.load(map_location=...)` applies.
        fields = {"format": PICKLE_FORMAT, "backend": self.backend, "placement": self._anchor}
        attributes = {name: value for name, value in vars(self).items() if name not in self._RESTORED_ATTRIBUTES}
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        attributes |= {name: tensor for name, tensor in tensors if tensor.numel()}  # This class's own are empty.
        return fpn_trt.restore_model, (fields | self._get_pickle_fields(),), attributes

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__setstate__(self.__getstate__())
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the immutable networks with the copy, which `__reduce__` would serialize and parse again."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    def _get_weights(self) -> dict[str, Tensor]:
        if (original := self._get_source_module()) is not None:
            return original.state_dict()
        return {BUNDLE_KEY: torch.tensor(list(bytes.fromhex(self._digest())), dtype=torch.uint8)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Write the source module's keys, so that the checkpoint still fits the PyTorch model."""
        destination.update({prefix + key: value.clone() for key, value in self._get_weights().items()})

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_messages: list[str],
    ) -> None:  # fmt: skip
        from fpn_trt.frontend.snapshot import require_finite_weights, snapshot_module

        weights = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        current = self._get_weights()
        if are_weights_equal(weights, current):
            return
        if (original := self._get_source_module()) is None:
            if weights:
                raise ModelError(
                    f"this {type(self).__name__} is from a bundle, and these weights are not that bundle's; load the "
                    "bundle that the checkpoint was saved with, or give the weights to the PyTorch model and export it."
                )
            missing_keys.append(prefix + BUNDLE_KEY)
            return
        module = snapshot_module(original)
        incompatible = module.load_state_dict(weights, strict=False)
        missing_keys += [prefix + key for key in incompatible.missing_keys]
        unexpected_keys += [prefix + key for key in incompatible.unexpected_keys]
        if are_weights_equal(module.state_dict(), current):
            return
        if self.options.precision == "int8":
            raise ModelError(
                "INT8 scales belong to the weights that they were calibrated on; load the new weights into the PyTorch "
                "model, and compile it with a new calibration."
            )
        require_finite_weights(module)
        with self._open_lock:
            self._load_weights_from(module)
            self._opened = None


def are_weights_equal(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Compare two state dicts, on the device and in the dtype of each tensor of `expected`."""
    return actual.keys() == expected.keys() and all(
        torch.equal(actual[key].to(value), value) for key, value in expected.items()
    )
