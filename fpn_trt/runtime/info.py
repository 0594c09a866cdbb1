"""The record of what runs a module, after every fallback."""

import importlib
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from fpn_trt import __version__
from fpn_trt.executors.interface import Execution, ExecutorKind
from fpn_trt.executors.tensorrt import bindings
from fpn_trt.kernels.launch.launcher import find_missing_triton_requirement
from fpn_trt.utils.aliases import Precision
from fpn_trt.utils.text import format_count

_PRECISIONS_BY_WIDTH: tuple[Precision | None, ...] = (None, "int8", "fp16", "fp32")


@dataclass(frozen=True)
class RuntimeInfo:
    """The device, executors, precision and library versions that run a module."""

    device: str  # Such as "cpu" or "cuda:0".
    device_name: str
    executors: tuple[ExecutorKind, ...]  # The backbone's come first.
    precision: Precision | None  # The narrowest of any layer. None for an engine file that does not record it.
    versions: dict[str, str]

    @classmethod
    def from_executions(cls, device: torch.device, executions: Sequence[Execution]) -> Self:
        executors = tuple(dict.fromkeys(execution.executor for execution in executions))
        precision = min((execution.precision for execution in executions), key=_PRECISIONS_BY_WIDTH.index)
        return cls(str(device), get_device_name(device), executors, precision, _get_versions(device, executors))


def get_device_name(device: torch.device) -> str:
    """Return a GPU's product name, or the CPU's architecture and torch's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {format_count(torch.get_num_threads(), 'thread')}"


def _get_versions(device: torch.device, executors: Sequence[ExecutorKind]) -> dict[str, str]:
    """Return the version of each library that `executors` use on `device`, by its import name."""
    versions = {"fpn_trt": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    libraries = []
    if device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda)
        if not find_missing_triton_requirement():  # Its kernels also preprocess and postprocess around an engine.
            libraries.append(importlib.import_module("triton"))
    if "tensorrt" in executors:
        libraries.append(bindings.import_tensorrt())
    if "onnxruntime" in executors:
        libraries.append(importlib.import_module("onnxruntime"))
    return versions | {library.__name__: library.__version__ for library in libraries}
