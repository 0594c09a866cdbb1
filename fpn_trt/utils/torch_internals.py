"""Every use of torch's private API, each with the reason that the public API does not suffice."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")  # The attributes in which a module stores its hooks.
# The attributes that every module has for its tensors and hooks. `_modules`, which has its children, is not among them.
MODULE_BOOKKEEPING = frozenset(name for name in vars(nn.Module()) if name.startswith("_") and name != "_modules")
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"  # The child in which `torch.compile` keeps the module that it wraps.


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward hooks and pre-hooks of `module`. The public API registers hooks, but cannot list them."""
    return [hook for table in HOOK_TABLES for hook in getattr(module, table).values()]


def get_children(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dict of `module`'s children. `named_children` skips duplicates, and cannot replace one."""
    return module._modules


def get_buffer(module: nn.Module, name: str) -> Any:
    """Return the buffer `name` of `module`. Attribute access takes a microsecond or two, on each call's path."""
    return module._buffers[name]


def shallow_copy(module: nn.Module, replacements: Mapping[str, nn.Module]) -> Any:
    """Copy `module` in eval mode, with `replacements` for some children. `copy.copy` would share their dict."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), training=False, _modules=module._modules | dict(replacements))
    return copied


def get_tensor_version(tensor: torch.Tensor) -> int | None:
    """Return a counter of the in-place writes to `tensor`, or None for an inference tensor, which has none.

    The public API can increment the counter, but cannot read it.
    """
    return None if tensor.is_inference() else tensor._version


def is_forked_after_cuda_init() -> bool:
    """Return whether this process was forked after CUDA was initialized.

    The public API reveals it only when a CUDA call fails, which may be after a lock was acquired.
    """
    return torch.cuda._is_in_bad_fork()


def get_current_stream_handle(device_index: int) -> int:
    """Return the `cudaStream_t` of the current stream on `device_index`.

    `torch.cuda.current_stream` takes several microseconds, during which the GPU waits for a call's first kernel.
    """
    return torch._C._cuda_getCurrentRawStream(device_index)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Stop allocating to a CUDA graph's `pool`. After a failed capture some versions continue to, and never free."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def make_fake_tensor_mode() -> AbstractContextManager[Any]:
    """Return a context in which tensors have shapes but no data. Unlike meta tensors, they mix with real weights."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)
