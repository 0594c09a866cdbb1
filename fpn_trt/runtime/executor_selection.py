"""Select the executor for each shape. The choice is fixed when a module opens, so equal calls give equal results."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fpn_trt.errors import AccuracyError, EngineError
from fpn_trt.executors.interface import Executor
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.executors.native.nchw_outputs import NchwOutputLayers
from fpn_trt.executors.onnxruntime import OnnxRuntimeExecutor
from fpn_trt.executors.runner import GpuRunner, Runner
from fpn_trt.executors.tensorrt import bindings
from fpn_trt.executors.tensorrt.executor import TensorRtExecutor
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.probes import make_probe_images
from fpn_trt.graph.torch_ops import UnsupportedError
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.accuracy import make_native_check_inputs, require_accuracy
from fpn_trt.runtime.dispatch_executor import DispatchExecutor, EngineWins
from fpn_trt.runtime.platform import Platform, require_tensorrt, start_compiler_processes
from fpn_trt.runtime.tuning import store
from fpn_trt.runtime.tuning.backends import list_engine_shapes, measure_backends
from fpn_trt.runtime.tuning.store import BackendStore
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Shape

log = logging.getLogger(__name__)


def prefers_native(native: NativeExecutor, platform: Platform) -> bool:
    """Return whether `native` is known to be faster than an engine, so that backend="auto" need not build one."""
    is_hopper = platform.device_info is not None and platform.device_info.is_hopper
    return is_hopper and native.program.has_kernels_for_all_layers


def prefers_static_profiles() -> bool:
    """Return True for TensorRT for RTX, which builds static profiles quickly and stalls on each new dynamic shape."""
    return bindings.is_rtx()


def create_runner(executor: Executor, platform: Platform, max_batch: int) -> Runner:
    if platform.device.type == "cuda":
        return GpuRunner(executor, platform.device, platform.device_info, max_batch)
    return Runner(executor, Workspace(platform.device, platform.device_info), max_batch)


def create_native_executor(lowered: LoweredNetwork, platform: Platform, *, int8_input: bool = False) -> NativeExecutor:
    """Create a native executor with any configs that were tuned for `lowered` on this GPU."""
    native = NativeExecutor(lowered, platform.device, platform.conv_device_info, int8_input=int8_input)
    return native.replace_configs(store.read_configs(lowered, platform))


def create_box_executor(lowered: LoweredNetwork, platform: Platform) -> Executor:
    """Create the executor of a per-box network. It gets no engine: it is small, and its batch depends on settings."""
    if platform.uses_onnx_runtime:
        return OnnxRuntimeExecutor(lowered)
    return create_native_executor(lowered, platform, int8_input=True)


def create_main_executor(
    lowered: LoweredNetwork, platform: Platform, options: Options, preprocessing: Preprocessing
) -> Executor:
    """Create the executor of a backbone or of a detector's main network, as `platform.backend` requests."""
    if platform.uses_onnx_runtime:
        return OnnxRuntimeExecutor(lowered)
    create_engine = partial(_create_tensorrt_executor, lowered, platform, options, preprocessing)
    if platform.backend == "tensorrt":
        return create_engine(dynamic=True)
    try:
        native = create_native_executor(lowered, platform)
    except UnsupportedError as native_error:
        if platform.backend == "native":
            raise UnsupportedError(f"{native_error}; use backend='tensorrt'.") from None
        log.info("TensorRT runs every shape, since %s.", native_error)
        try:
            return create_engine(dynamic=True)
        except EngineError as engine_error:
            raise EngineError(f"{native_error}, so {engine_error}") from engine_error
    if platform.device.type == "cuda":  # The configs of a typical size compile first, and the others in the background.
        native.sample_shapes = [(1, *preprocessing.get_padded_size_for_ratio(3, 4))]
    if platform.backend == "native":
        return native
    return _select_auto_executor(native, lowered, platform, options, preprocessing)


def _select_auto_executor(
    native: NativeExecutor, lowered: LoweredNetwork, platform: Platform, options: Options, preprocessing: Preprocessing
) -> Executor:
    """Return `native`, an engine, or a dispatcher over both, for backend="auto". Updated weights are not timed."""
    backend_store = None if lowered.network.is_transient else BackendStore(lowered, platform, options, preprocessing)
    prefer_native = prefers_native(native, platform)
    may_use_engine = not prefer_native or (backend_store and backend_store.has_engine_won())
    engine_wins = backend_store.read() if backend_store and may_use_engine else {}
    if prefer_native and not engine_wins:
        log.info("The native backend runs every shape, since on this GPU it is faster than an engine for these layers.")
        return native
    if not engine_wins or any(engine_wins.values()):
        if (engine := create_auto_engine(lowered, platform, options, preprocessing)) is None:
            return native

        def measure() -> EngineWins:
            precompile_executors(platform, engine, native)
            shapes = list_engine_shapes(engine.profiles)
            return measure_backends(engine, native, platform, preprocessing, shapes, lambda _: True)

        engine_wins = engine_wins or (backend_store.get_or_measure(measure) if backend_store else {})
        if not engine_wins or any(engine_wins.values()):
            return _combine_executors(engine, native, engine_wins, options, preprocessing, prefer_native=prefer_native)
    log.info("The native backend runs every shape, since on this GPU it was measured to be faster than an engine.")
    return native


def _combine_executors(
    engine: TensorRtExecutor,
    native: NativeExecutor,
    engine_wins: EngineWins,
    options: Options,
    preprocessing: Preprocessing,
    *,
    prefer_native: bool,
) -> Executor:
    """Return a dispatcher, or `engine` alone if no shape would reach `native`."""
    profiles, native_shapes = engine.profiles, [shape for shape, is_faster in engine_wins.items() if not is_faster]
    if profiles.dynamic and not (native_shapes or prefer_native):
        if preprocessing.has_static_shape:
            return engine
        shapes = "the model's own range of shapes"
    else:
        engine_shapes = [shape for shape in engine_wins or profiles.static_shapes if shape not in native_shapes]
        shapes = f"the {'shapes near' if profiles.dynamic and not prefer_native else 'tuned shapes'} {engine_shapes}"
    log.info("%s runs %s, and the native backend all others, for which it has nothing to compile.", engine.name, shapes)
    sample_shape = None
    if preprocessing.has_static_shape:
        sample_shape = next(iter(native_shapes), (options.max_batch + 1, *preprocessing.get_max_padded_size()))
    return DispatchExecutor(engine, native, engine_wins, prefer_native=prefer_native, native_sample_shape=sample_shape)


def create_auto_engine(
    lowered: LoweredNetwork, platform: Platform, options: Options, preprocessing: Preprocessing
) -> TensorRtExecutor | None:
    """Return the engine of backend="auto", or log why there is none and return None."""
    try:
        require_tensorrt(platform.device, options)
        return _create_tensorrt_executor(
            lowered, platform, options, preprocessing, dynamic=not prefers_static_profiles()
        )
    except (EngineError, AccuracyError) as error:
        level = logging.WARNING if bindings.is_installed() else logging.INFO
        log.log(level, "The native backend runs every shape: %s", error)
        return None


class EngineSettings(NamedTuple):
    """The settings of a main network's engine, and the image with which it is checked."""

    profiles: Profiles
    channels_last: bool

    @classmethod
    def choose(
        cls,
        lowered: LoweredNetwork,
        platform: Platform,
        options: Options,
        preprocessing: Preprocessing,
        *,
        dynamic: bool,
    ) -> Self:
        element_count, lowering_options = lowered.ranges.max_elements_per_pixel, lowered.lowering_options
        profiles = Profiles.choose(
            preprocessing, options, element_count, prefer_static=prefers_static_profiles(), dynamic=dynamic
        )
        channels_last = lowering_options.use_fp16 or lowering_options.prediction_range != (0, 0)
        return cls(profiles, platform.device_info is not None and channels_last)

    def make_check_inputs(self, preprocessing: Preprocessing) -> Tensor:
        return make_probe_images(preprocessing, self.profiles.optimal_shape[1:])[:1]


def _create_tensorrt_executor(
    lowered: LoweredNetwork, platform: Platform, options: Options, preprocessing: Preprocessing, *, dynamic: bool
) -> TensorRtExecutor:
    settings = EngineSettings.choose(lowered, platform, options, preprocessing, dynamic=dynamic)

    def check_accuracy(engine: Executor) -> None:
        """Check a new engine: TensorRT for RTX 1.6 miscompiles a valid graph of grouped convolutions and slices."""
        advice = (
            "Either TensorRT built it incorrectly, or the model amplifies rounding errors; try another version of "
            "TensorRT, backend='native' or precision='fp32'."
        )
        inputs, compile_kernels = (
            settings.make_check_inputs(preprocessing),
            partial(precompile_executors, platform, engine),
        )
        require_accuracy(engine, lowered, platform, inputs, advice, compile_kernels=compile_kernels)

    return TensorRtExecutor(
        lowered, settings.profiles, platform.device, platform.conv_device_info, settings.channels_last, check_accuracy
    )


def precompile_executors(platform: Platform, *executors: Executor) -> None:
    """Call `precompile_kernels` for every kernel that `executors` can launch."""
    precompile_kernels(platform, lambda workspace: [run_sample_shapes(executor, workspace) for executor in executors])


def run_sample_shapes(executor: Executor, workspace: Workspace) -> list[tuple[Shape, list[Tensor]]]:
    """Return each of `executor.sample_shapes` with the outputs for an uninitialized input of that shape."""
    return [
        (shape, executor.prepare(shape).enqueue(executor.input.allocate(workspace, shape), workspace))
        for shape in executor.sample_shapes
    ]


def precompile_kernels(platform: Platform, launch_kernels: Callable[[Workspace], object]) -> None:
    """Compile and load every kernel that `launch_kernels` uses, in parallel. Raises `KernelError` if one cannot run.

    The configs that only other sizes select are compiled in the background. A call that needs one waits for it.
    """
    if platform.device_info and platform.device.type == "cuda":
        from fpn_trt.kernels.launch.precompile import Precompiler  # Imports Triton, which is optional.

        precompiler = Precompiler(platform.device, platform.device_info)
        with torch.cuda.device(platform.device):
            launch_kernels(precompiler.workspace)
        precompiler.load(in_background=True)


def initialize_triton(platform: Platform) -> None:
    """Load one trivial kernel, which initializes CUDA and Triton, and detects a Triton that cannot work at all."""
    start_compiler_processes(platform)
    if platform.device_info:
        from fpn_trt.kernels.copy import allocate_filled  # Imports Triton, which is optional.

        precompile_kernels(platform, lambda workspace: allocate_filled(workspace, (1,), torch.int32, 0))


def check_native_accuracy(
    executor: Executor,
    lowered: LoweredNetwork,
    platform: Platform,
    preprocessing: Preprocessing | None = None,
    output_layers: NchwOutputLayers | None = None,
    *,
    launch_kernels: Callable[[Workspace], object] | None = None,
) -> None:
    """Compare a native executor with its FP32 graph, unless the cache records a pass.

    The input is an image of a typical size if `preprocessing` is given, and `lowered.examples` otherwise. The kernels
    of `launch_kernels` are compiled meanwhile, and also if there is nothing to compare.
    """
    native = executor.native if isinstance(executor, DispatchExecutor) else executor

    @cache
    def compile_kernels() -> None:
        if launch_kernels:
            precompile_kernels(platform, launch_kernels)

    def check_accuracy() -> None:
        inputs = make_native_check_inputs(lowered, preprocessing)
        advice = "The model may amplify rounding errors, as random weights do; try precision='fp32'."
        require_accuracy(native, lowered, platform, inputs, advice, output_layers, compile_kernels=compile_kernels)

    if isinstance(native, NativeExecutor) and platform.device.type == "cuda":
        key_fields = lowered.lowering_options, platform.conv_device_info, torch.__version__
        lowered.network.check_once(check_accuracy, *key_fields)
    compile_kernels()
