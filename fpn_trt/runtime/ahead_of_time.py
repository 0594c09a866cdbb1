"""Fill the cache with what a detector's start needs: on its GPU, or without one for a named architecture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from fpn_trt.data.video.yuv import Yuv420Format
from fpn_trt.errors import EngineError, InputError
from fpn_trt.executors.interface import InputFormat
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.executors.native.program import Program
from fpn_trt.executors.tensorrt import bindings, builder, plan_cache
from fpn_trt.executors.tensorrt.partition import partition_graph
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.torch_ops import UnsupportedError
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.launcher import find_missing_triton_requirement
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.accuracy import make_native_check_inputs, store_reference
from fpn_trt.runtime.executor_selection import EngineSettings, prefers_native
from fpn_trt.runtime.pipeline import lower_networks, open_pipeline
from fpn_trt.runtime.platform import Platform, open_with_kernel_fallback, require_backend_name
from fpn_trt.runtime.tuning.tuner import tune_detector
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils import cache
from fpn_trt.utils.aliases import Backend

ARCHITECTURES = {f"SM{number}": number for number in (75, 80, 86, 87, 89, 90, 100, 103, 120, 121)}
ASSUMED_SM_COUNT = 100  # It sets grid sizes and selects among configs, but the same kernels are compiled for any count.


@dataclass
class CompileReport:
    entry_count: int = 0
    byte_count: int = 0
    remaining_steps: list[str] = field(default_factory=list)  # What the first start on the GPU must still do.


@contextmanager
def require_stored_entries(mode: int) -> Iterator[CompileReport]:
    """Raise an `InputError` unless every cache entry that the block uses is still stored at its end.

    The entries get the read permissions of `mode`, and are counted in the yielded report.
    """
    directory, report = cache.get_directory(), CompileReport()
    limit_mb = cache.get_size_limit() >> 20
    if not cache.is_writable():
        raise InputError(f"cannot write to the cache in {directory}; set FPN_TRT_CACHE to a writable directory.")
    with cache.record_entries() as paths:
        yield report
    if not all(path.is_file() for path in paths):
        raise InputError(
            f"the cache in {directory} could not hold every entry. Free some disk space, or raise FPN_TRT_CACHE_MB, "
            f"which is {limit_mb}."
        )
    cache.share_entries(paths, mode)
    report.entry_count, report.byte_count = len(paths), sum(path.stat().st_size for path in paths)


@torch.no_grad()
def compile_on_gpu(definition: DetectorDefinition, options: Options, platform: Platform, *, tune: bool) -> None:
    """Make a whole start on `platform`, after tuning if `tune` is true."""

    def compile_on(candidate: Platform) -> None:
        if tune:
            tune_detector(definition, options, candidate)
        _compile_kernels(candidate, open_pipeline(definition, options, candidate).launch_all_kernels)

    open_with_kernel_fallback(platform, compile_on)


def resolve_architecture(architecture: str, backend: Backend, options: Options) -> Platform:
    """Return a platform that plans for `architecture` on the CPU, or raise if this machine cannot compile for it."""
    require_backend_name(backend)
    if (compute_capability := ARCHITECTURES.get(architecture.upper())) is None:
        raise InputError(f"--architecture is {architecture!r:.60}; expected one of {', '.join(ARCHITECTURES)}.")
    if reason := find_missing_triton_requirement():
        raise EngineError(f"--architecture compiles Triton kernels, but {reason}.")
    device_info = DeviceInfo(compute_capability, ASSUMED_SM_COUNT)
    platform = Platform(
        torch.device("cpu"), backend, device_info, use_conv_kernels=device_info.supports_tensor_cores, is_dry_run=True
    )
    if backend == "tensorrt":
        _require_offline_builder(architecture, options)
    return platform


@torch.no_grad()
def compile_for_architecture(definition: DetectorDefinition, options: Options, platform: Platform) -> list[str]:
    """Compile for a platform from `resolve_architecture`, and return the steps that need the GPU itself."""
    preprocessing, networks = definition.spec.preprocessing, lower_networks(definition, options, platform)
    for name, lowered in networks.items():
        if name != "main" or platform.backend != "tensorrt":
            store_reference(lowered, make_native_check_inputs(lowered, preprocessing if name == "main" else None))
    steps = ["compare the networks' outputs with the stored FP32 ones"]
    try:
        pipeline = open_pipeline(definition, options, replace(platform, backend="native"))
    except UnsupportedError:
        if platform.backend == "native":
            raise
        steps.append("compile the kernels around the engine")
    else:
        _compile_kernels(platform, pipeline.launch_all_kernels)
        assert isinstance(pipeline.executor, NativeExecutor)
        if platform.backend == "native" or (platform.backend == "auto" and prefers_native(pipeline.executor, platform)):
            return steps
        if platform.backend == "auto":
            if not bindings.is_installed():
                return steps
            engine_steps = _build_engine(networks["main"], preprocessing, options, platform, dynamic=False)
            return [*steps, *engine_steps, "time the engine against the native backend, if the cache is writable"]
    return [*steps, *_build_engine(networks["main"], preprocessing, options, platform, dynamic=True)]


def _build_engine(
    lowered: LoweredNetwork, preprocessing: Preprocessing, options: Options, platform: Platform, *, dynamic: bool
) -> list[str]:
    """Cache the main network's plan if TensorRT can build it without a GPU, and return the remaining steps."""
    assert platform.device_info is not None
    architecture = f"SM{platform.device_info.compute_capability}"
    try:
        _require_offline_builder(architecture, options)
    except (EngineError, InputError) as error:
        return [f"build the engine, which can take minutes and which backend='native' avoids: {error}"]
    settings = EngineSettings.choose(lowered, platform, options, preprocessing, dynamic=dynamic)
    partition = partition_graph(lowered, platform.conv_device_info)
    plan_cache.store_prebuilt_plan(lowered, partition, settings.profiles, architecture, settings.channels_last)
    store_reference(lowered, inputs := settings.make_check_inputs(preprocessing))
    if partition.prefix:
        prefix = Program(partition.prefix, platform.device, platform.conv_device_info)
        shape, input_format = (1, inputs.shape[2], inputs.shape[3]), InputFormat.from_lowered(lowered)
        _compile_kernels(platform, lambda workspace: prefix.run(input_format.allocate(workspace, shape), workspace, {}))
    return [f"let {bindings.get_version()} compile the engine's kernels, which takes seconds"]


def _require_offline_builder(architecture: str, options: Options) -> None:
    builder.require_architecture(architecture)
    if options.precision == "int8":
        bindings.require_int8()


def _compile_kernels(platform: Platform, launch_kernels: Callable[[Workspace], object]) -> None:
    """Compile every config of the kernels of `launch_kernels`, and the kernels that are outside any pipeline."""
    if platform.device_info is None:
        return
    from fpn_trt.kernels.copy import allocate_filled  # These import Triton, which is optional.
    from fpn_trt.kernels.image.yuv_to_rgb import convert_yuv_to_rgb
    from fpn_trt.kernels.launch.precompile import Precompiler

    precompiler, yuv_format = Precompiler(platform.device, platform.device_info), Yuv420Format((2, 2), (0, 0), True)
    workspace = precompiler.workspace
    launch_kernels(workspace)
    allocate_filled(workspace, (1,), torch.int32, 0)
    convert_yuv_to_rgb(workspace, workspace.empty((1, yuv_format.nbytes), torch.uint8), yuv_format)
    precompiler.compile()
