"""Load a compiled kernel onto a GPU, and launch it through the CUDA driver."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from fpn_trt.kernels.launch.binary import KernelBinary
from fpn_trt.kernels.launch.cuda_driver import call_driver, get_primary_context, make_driver_error, use_context
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.kernels.launch.tensor_map import TensorMapEncoder
from fpn_trt.utils.torch_internals import get_current_stream_handle

DEFAULT_SHARED_BYTES = 48 << 10  # A kernel must opt in to more shared memory than this.
MAX_PORTABLE_CLUSTER_SIZE = 8


class ParameterBuffer:
    """The memory that holds a kernel's parameters, and the array of pointers to them that the driver takes."""

    def __init__(self, binary: KernelBinary, parameter_names: Sequence[str]) -> None:
        formats = binary.parameter_formats
        layout = struct.Struct("".join(formats))
        self.data = ctypes.create_string_buffer(layout.size)
        ends = (struct.calcsize("".join(formats[: index + 1])) for index in range(len(formats)))
        addresses = [
            ctypes.addressof(self.data) + end - struct.calcsize(item) for end, item in zip(ends, formats, strict=True)
        ]
        self.pointers = (ctypes.c_void_p * len(formats))(*addresses)
        self.pack = _generate_packer(binary, parameter_names, layout, self.data)


def _generate_packer(
    binary: KernelBinary, parameter_names: Sequence[str], layout: struct.Struct, data: Any
) -> Callable[..., None]:
    """Return `pack(scratch_address, arguments, keywords)`, which writes a launch's run-time arguments to `data`.

    It is generated as one expression, which is several times faster than a loop over the arguments.
    """
    namespace: dict[str, Any] = {"pack_into": layout.pack_into, "data": data, "c_float": ctypes.c_float}
    expressions: list[str] = []
    for (name, *indices), type_name, tensor_map in binary.arguments:
        position = parameter_names.index(name)
        value = f"(arguments[{position}] if count > {position} else keywords[{name!r}])"
        value += "".join(f"[{index:d}]" for index in indices)
        if tensor_map:
            namespace[encoder_name := f"encode_{len(expressions)}"] = TensorMapEncoder(tensor_map)
            value = f"*{encoder_name}({value})"
        elif type_name == "fp32":  # `struct` rejects a value outside FP32's range, which C rounds to infinity.
            value = f"c_float({value}).value"
        expressions.append(f"{value}.data_ptr()" if type_name.startswith("*") else value)
    values = ", ".join([*expressions, "scratch_address", "0"])
    body = f"count = len(arguments); pack_into(data, 0, {values})"
    exec(f"def pack(scratch_address, arguments, keywords): {body}", namespace)
    return namespace["pack"]


def make_launch_config(binary: KernelBinary) -> Any:
    """Return the `CUlaunchConfig` of `binary`, without a grid or a stream."""
    attributes, ids = [], driver.CUlaunchAttributeID

    def add_attribute(attribute_id: Any) -> Any:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = attribute_id
        return attribute.value

    if binary.use_pdl:
        add_attribute(
            ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        ).programmaticStreamSerializationAllowed = 1
    if binary.is_cooperative:
        add_attribute(ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1
    if binary.cluster_size > 1:
        cluster = add_attribute(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim
        cluster.x, cluster.y, cluster.z = binary.cluster_size, 1, 1
        scheduling = add_attribute(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
        scheduling.clusterSchedulingPolicyPreference = (
            driver.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
        )
    config = driver.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.thread_count, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = binary.shared_bytes, attributes, len(attributes)
    return config


def _load_function(binary: KernelBinary, device_index: int) -> Any:
    """Load `binary` into the current context. Raises `KernelError` if a block of it does not fit on the device."""
    attributes = driver.CUfunction_attribute
    limit_attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    shared_limit = call_driver(
        driver.cuDeviceGetAttribute, limit_attribute, call_driver(driver.cuDeviceGet, device_index)
    )
    if binary.shared_bytes > shared_limit:
        raise KernelError(
            f"{binary.name} needs {binary.shared_bytes} bytes of shared memory, but this GPU's limit is {shared_limit}"
        )
    module = call_driver(driver.cuModuleLoadData, binary.cubin)
    function = call_driver(driver.cuModuleGetFunction, module, binary.name.encode())
    thread_limit = call_driver(driver.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
    if binary.thread_count > thread_limit:
        raise KernelError(f"{binary.name} needs {binary.thread_count} threads, but has registers for {thread_limit}")
    if binary.shared_bytes > DEFAULT_SHARED_BYTES:
        call_driver(driver.cuFuncSetCacheConfig, function, driver.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
        size_attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call_driver(driver.cuFuncSetAttribute, function, size_attribute, binary.shared_bytes)
    if binary.cluster_size > MAX_PORTABLE_CLUSTER_SIZE:
        call_driver(
            driver.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
        )
    return function


class LoadedKernel:
    """A kernel on one GPU, which any thread may launch. It is never unloaded, since CUDA graphs may refer to it."""

    def __init__(self, binary: KernelBinary, parameter_names: Sequence[str], device_index: int) -> None:
        self._name, self._cluster_size, self._scratch_bytes = binary.name, binary.cluster_size, binary.scratch_bytes
        self._device_index, self._context = device_index, get_primary_context(device_index)
        with use_context(self._context):
            self._function = _load_function(binary, device_index)
        self.function_handle = int(self._function)
        self._config, self._parameters = make_launch_config(binary), ParameterBuffer(binary, parameter_names)
        self._context_handle, self._pointers_address = int(self._context), ctypes.addressof(self._parameters.pointers)
        self._stream_handle = 0  # The one in `_config`.
        self._lock = threading.Lock()  # The driver reads the config and the parameters without holding the GIL.

    def launch(self, grid: Sequence[int], arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Enqueue the kernel on the device's current stream. `grid` counts clusters. Raises `DriverError`."""
        if int(driver.cuCtxGetCurrent()[1]) != self._context_handle:  # A new thread, or another current device.
            with use_context(self._context):
                return self.launch(grid, arguments, keywords)
        x, y, z = (*grid, 1, 1)[:3]
        if not (block_count := x * y * z * self._cluster_size):
            return None
        scratch_address, config = 0, self._config
        if self._scratch_bytes:
            scratch = torch.empty(block_count * self._scratch_bytes, dtype=torch.uint8, device=self._device_index)
            scratch_address = scratch.data_ptr()
        stream_handle = get_current_stream_handle(self._device_index)
        with self._lock:
            self._parameters.pack(scratch_address, arguments, keywords)
            config.gridDimX, config.gridDimY, config.gridDimZ = x * self._cluster_size, y, z
            if stream_handle != self._stream_handle:
                config.hStream = self._stream_handle = stream_handle
            (status,) = driver.cuLaunchKernelEx(config, self._function, self._pointers_address, 0)
        if status:
            raise make_driver_error(f"the launch of {self._name}", status)
        return None
