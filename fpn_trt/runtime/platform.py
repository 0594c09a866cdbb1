"""The platform that a model runs on: its device, its backend, and which Triton kernels are usable."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

import torch

from fpn_trt.errors import EngineError, InputError
from fpn_trt.executors.runner import check_not_forked
from fpn_trt.executors.tensorrt import bindings
from fpn_trt.graph.lower import LoweringOptions
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE
from fpn_trt.kernels.launch.launcher import find_missing_triton_requirement
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.utils.aliases import Backend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Platform:
    device: torch.device
    backend: Backend = "auto"
    device_info: DeviceInfo | None = None  # None where Triton cannot run.
    use_conv_kernels: bool = False  # Whether the Triton convolution kernels run too.
    is_dry_run: bool = False  # Whether `device` is a CPU that only plans and compiles for the GPU `device_info`.

    @property
    def conv_device_info(self) -> DeviceInfo | None:
        return self.device_info if self.use_conv_kernels else None

    @property
    def uses_onnx_runtime(self) -> bool:
        """Whether ONNX Runtime runs the networks. Triton convolutions run on a CPU only in tests, interpreted."""
        return self.device.type == "cpu" and not (self.use_conv_kernels or self.is_dry_run)

    def get_lowering_options(
        self, options: Options, quantization: Quantization | None, predictions: tuple[int, int | None] = (0, 0)
    ) -> LoweringOptions:
        """Return the lowering options. CPUs have no fast FP16, so all but the INT8 layers stay in FP32 there."""
        use_fp16 = options.precision != "fp32" and not self.uses_onnx_runtime
        return LoweringOptions(
            use_fp16=use_fp16,
            quantization=quantization if options.precision == "int8" else None,
            native_io=not self.uses_onnx_runtime,
            prediction_range=predictions,
        )


def as_device(device: str | torch.device | None) -> torch.device:
    """Parse `device`. None selects CUDA if it is available, and otherwise the CPU."""
    try:
        return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"the device is {device!r}; expected 'cpu', 'cuda' or one such as 'cuda:1'.") from None


def require_backend_name(backend: Backend) -> None:
    if backend not in get_args(Backend):
        raise InputError(f"backend is {backend!r}; expected one of {', '.join(get_args(Backend))}.")


def resolve_platform(device: torch.device, backend: Backend, options: Options) -> Platform:
    """Validate `device` and `backend` before any slow step starts, and return their platform."""
    require_backend_name(backend)
    if device.type == "cpu":
        if backend != "auto":
            raise InputError(
                f"backend={backend!r} needs a CUDA GPU, but the device is cpu, where ONNX Runtime runs the model. "
                "Use a CUDA device, or pass backend='auto'."
            )
        return Platform(device, backend)
    if device.type != "cuda":
        raise InputError(f"the model is on {device}; expected a CUDA device or the CPU. Move it with `.to()`.")
    check_not_forked(device)
    if backend == "tensorrt":
        bindings.import_tensorrt()
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device='{device}' is out of range: torch.cuda.device_count() is {torch.cuda.device_count()}. "
            "Pass a lower index or device='cpu'."
        )
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if backend == "tensorrt":
        require_tensorrt(device, options)
    if find_missing_triton_requirement():
        return Platform(device, backend)
    device_info = DeviceInfo.from_device(device)
    return Platform(device, backend, device_info, use_conv_kernels=device_info.supports_tensor_cores)


def require_tensorrt(device: torch.device, options: Options) -> None:
    """Raise an `EngineError` with the reason if TensorRT cannot run `options.precision` on `device`."""
    if options.precision == "int8":
        bindings.require_int8()
    with torch.cuda.device(device):
        bindings.create_with_logger(bindings.import_tensorrt().Runtime)


def start_compiler_processes(platform: Platform) -> None:
    """If the cache has no kernels, start the processes that will compile them, so that their imports run meanwhile."""
    if platform.device_info and platform.device.type == "cuda":
        KERNEL_STORE.start_workers_if_cache_is_empty()


def open_with_kernel_fallback[Runtime](platform: Platform, open_on: Callable[[Platform], Runtime]) -> Runtime:
    """Return `open_on(platform)`. On a `KernelError`, retry without the Triton convolutions, then without Triton."""
    start_compiler_processes(platform)
    reason = find_missing_triton_requirement() if platform.device.type == "cuda" and not platform.device_info else None
    without_convolutions = replace(platform, use_conv_kernels=False)
    without_triton = replace(without_convolutions, device_info=None)
    for candidate in dict.fromkeys([platform, without_convolutions, without_triton]):
        try:
            runtime = open_on(candidate)
        except KernelError as error:
            reason = reason or f"A Triton kernel cannot run here ({error})"
            continue
        if reason:
            disabled = "convolutions" if candidate.device_info else "kernels"
            log.warning(
                "%s. The results are the same without fpn-trt's own %s, but they come more slowly.", reason, disabled
            )
        return runtime
    raise EngineError(f"{reason}.")
