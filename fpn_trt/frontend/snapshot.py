"""Copy, validate and fingerprint PyTorch modules."""

import copy
import hashlib
import itertools
import marshal
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fpn_trt.errors import ModelError
from fpn_trt.utils.torch_internals import HOOK_TABLES, get_forward_hooks


def snapshot_module[Module: nn.Module](
    model: Module, replacements: Mapping[nn.Module, nn.Module] | None = None, *, keep_hooks: bool = True
) -> Module:
    """Return an FP32 copy of `model` on the CPU, in eval mode.

    Each submodule that is a key of `replacements` is replaced by its value. With `keep_hooks`, forward hooks are shared
    with `model` instead of copied, so that they still update the user's objects.
    """
    memo: dict[int, Any] = {id(original): replacement for original, replacement in (replacements or {}).items()}
    replaced = {module for original in replacements or {} for module in original.modules()}
    with torch.inference_mode(False):
        for module in set(model.modules()) - replaced:
            memo |= {
                id(hook): hook for hook in get_forward_hooks(module) if getattr(hook, "__self__", None) is not module
            }
            if not keep_hooks:
                memo |= {id(getattr(module, table)): OrderedDict() for table in HOOK_TABLES}
            for tensor in itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)):
                dtype = torch.float32 if tensor.is_floating_point() else None
                value = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
                memo[id(tensor)] = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
        try:
            return copy.deepcopy(model, memo).eval()
        except (TypeError, RuntimeError) as error:
            raise ModelError(
                f"{type(model).__name__} cannot be copied ({error}); remove the attribute that prevents `deepcopy`."
            ) from error


def strip_hooks[Module: nn.Module](module: Module) -> Module:
    """Return `module`, or a snapshot without hooks if it has any, so that probe inputs do not trigger them."""
    return snapshot_module(module, keep_hooks=False) if any(map(get_forward_hooks, module.modules())) else module


def require_finite_weights(model: nn.Module) -> None:
    """Raise a `ModelError` if a tensor of `model` has a NaN, or if a weight or a norm's statistic is infinite.

    Any other buffer may hold infinities, as an attention mask does.
    """
    parameters = dict(model.named_parameters())
    for name, tensor in itertools.chain(parameters.items(), model.named_buffers()):
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        extremes = torch.stack(tensor.detach().aminmax())
        is_weight = name in parameters or name.endswith(("running_mean", "running_var", "weight", "bias"))
        if (~extremes.isfinite() if is_weight else extremes.isnan()).any():
            raise ModelError(
                f"{name} holds NaN or infinity; expected finite weights. Training probably diverged, so use an "
                "earlier checkpoint."
            )


def compute_fingerprint(root: nn.Module) -> str:
    """Return a SHA-256 digest of the weights, plain attributes and `forward` bytecode of `root` and its submodules."""
    digest = hashlib.sha256()
    for name, module in root.named_modules():
        owners = [module, *filter(None, [getattr(module, "box_coder", None)])]
        settings = [
            {key: value for key, value in sorted(vars(owner).items()) if _is_plain_data(value)} for owner in owners
        ]
        digest.update(repr((name, type(module).__qualname__, settings)).encode())
        for function in module.forward, *get_forward_hooks(module):
            if code := getattr(function, "__code__", None):
                digest.update(marshal.dumps((code.co_code, code.co_names, *filter(_is_plain_data, code.co_consts)), 2))
    for tensor in itertools.chain(root.parameters(), root.buffers()):
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def describe_layers(root: nn.Module, ignored_names: Collection[str]) -> list[tuple[str, type, dict[str, Any]]]:
    """Return the path, class, functions and plain attributes of each module of `root`. They are equal for a copy."""
    return [
        (path, type(module), {
            name: getattr(value, "__code__", getattr(value, "__name__", type(value))) if callable(value) else value
            for name, value in vars(module).items()
            if name not in ignored_names and (callable(value) or (_is_plain_data(value) and not name.startswith("_")))
        })
        for path, module in root.named_modules()
    ]  # fmt: skip


def _is_plain_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    if type(value) is dict:
        return _is_plain_data([*value.items()])
    return isinstance(value, bool | int | float | str | None)
