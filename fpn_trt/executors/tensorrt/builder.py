"""Build a TensorRT plan from an ONNX graph. Networks are strongly typed, so the graph determines the precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import onnx
import torch

from fpn_trt.errors import EngineError, InputError
from fpn_trt.executors.tensorrt.bindings import (
    check_result,
    create_with_logger,
    get_logger,
    get_version,
    import_tensorrt,
    is_installed,
    is_rtx,
)
from fpn_trt.executors.tensorrt.interrupts import defer_interrupts
from fpn_trt.executors.tensorrt.partition import GraphPartition
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.passes.space_to_depth import get_strided_shape
from fpn_trt.utils import cache
from fpn_trt.utils.progress import make_progress_bar


def get_platform_key(device: torch.device) -> tuple[object, ...]:
    """Return the cache key fields that tie a plan to this TensorRT version and to the GPU model of `device`."""
    properties = torch.cuda.get_device_properties(device)
    return get_version(), properties.name, properties.major, properties.minor, properties.multi_processor_count


def serialize_engine_graph(partition: GraphPartition) -> bytes:
    """Return the part of `partition` that TensorRT runs, as an ONNX model with inferred shapes."""
    return onnx.shape_inference.infer_shapes(partition.engine_graph.to_model()).SerializeToString()


def build_plan(
    partition: GraphPartition,
    profiles: Profiles,
    target: torch.device | str,
    channels_last: bool = False,
    refittable: bool = False,
    name: str | None = None,
) -> bytes:
    """Return a serialized engine for `target`: a CUDA device or, with TensorRT for RTX, an architecture such as "SM89".

    An architecture needs no GPU. An input that is packed, or that the prefix writes, gets the memory layout of our
    kernels. With `channels_last`, so do the outputs. Ctrl-C stops the build and raises `KeyboardInterrupt`.
    """
    trt = import_tensorrt()
    if isinstance(target, str):
        require_architecture(target)
    device_guard = torch.cuda.device(target) if isinstance(target, torch.device) else nullcontext()
    with device_guard, defer_interrupts() as interrupts:
        builder = create_with_logger(trt.Builder)
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = check_result(builder.create_network(flags), "create a network")
        parser = trt.OnnxParser(network, get_logger())  # It owns the weights, so it must outlive the build.
        if not parser.parse(serialize_engine_graph(partition)):
            errors = "; ".join(str(parser.get_error(index)) for index in range(min(3, parser.num_errors)))
            raise EngineError(
                f"{get_version()} cannot read the graph: {errors}. Replace that layer, or upgrade TensorRT."
            )
        if name:
            network.name = name

        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs) if channels_last]
        layouts = {trt.DataType.HALF: trt.TensorFormat.HWC8, trt.DataType.INT8: trt.TensorFormat.CHW32}
        for tensor in outputs + [tensor for tensor in inputs if partition.strides[tensor.name] > 1]:
            tensor.allowed_formats = 1 << int(layouts.get(tensor.dtype, trt.TensorFormat.HWC))

        config = check_result(builder.create_builder_config(), "create a builder config")
        _add_profiles(builder, config, profiles, inputs, partition.strides)
        # Without this, scratch memory is sized for the largest shape. Versions before 10.10 lack the flag.
        if (resize_feature := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)) is not None:
            config.set_preview_feature(resize_feature, True)
        if refittable:
            config.set_flag(trt.BuilderFlag.REFIT)
        if is_rtx():
            _set_architecture(config, target)
            # NVIDIA advises this for stream capture. With a dynamic profile, 1.6 then cannot size its scratch memory.
            if profiles.dynamic is None:
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)

        timing_cache = nullcontext() if is_rtx() else _use_timing_cache(config, target)
        with make_progress_bar("Building the engine") as progress_bar, timing_cache:
            config.progress_monitor = _monitor = _create_progress_monitor(progress_bar, interrupts)  # Kept alive.
            plan = builder.build_serialized_network(network, config)
        return bytes(check_result(plan, "build the engine", "If it ran out of memory, lower max_batch."))


def require_architecture(name: str) -> None:
    """Raise an error unless the installed TensorRT can build for the architecture `name` without its GPU."""
    if not (is_installed() or find_spec("tensorrt_rtx")):
        raise EngineError(f"an engine for architecture={name!r} needs TensorRT for RTX; run: pip install tensorrt-rtx")
    if not is_rtx():
        raise EngineError(f"{get_version()} builds only on the GPU that will run the engine; tensorrt-rtx needs none.")
    if name.upper() not in (capabilities := import_tensorrt().ComputeCapability.__members__):
        supported = [capability for capability in capabilities if capability.startswith("SM")]
        raise InputError(f"architecture={name!r} is not supported by {get_version()}; expected one of {supported}.")


def _add_profiles(
    builder: Any, config: Any, profiles: Profiles, inputs: Sequence[Any], strides: dict[str, int]
) -> None:
    """Add each of `profiles` to `config`, scaling the image shapes by the stride of each of `inputs`."""
    for shapes in profiles.get_shape_ranges():
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            input_shapes = [get_strided_shape(shape, tensor.shape[1], strides[tensor.name]) for shape in shapes]
            profile.set_shape(tensor.name, *input_shapes)
        check_result(config.add_optimization_profile(profile) >= 0, f"add the profile (min, opt, max)={shapes}")


def _set_architecture(config: Any, target: torch.device | str) -> None:
    capabilities = import_tensorrt().ComputeCapability.__members__
    name = "CURRENT" if isinstance(target, torch.device) else target.upper()
    config.num_compute_capabilities = 1
    check_result(config.set_compute_capability(capabilities[name], 0), f"set the compute capability {name}")


@contextmanager
def _use_timing_cache(config: Any, target: torch.device | str) -> Iterator[None]:
    """Load TensorRT's kernel timings into `config`, and save them afterwards. They make later builds much faster."""
    assert isinstance(target, torch.device)
    cache_key = cache.make_key("timings", get_platform_key(target))
    for serialized in (cache.read_entry(cache_key) or b"", b""):  # TensorRT rejects timings from another environment.
        timing_cache = config.create_timing_cache(serialized)
        if accepted := timing_cache is not None and config.set_timing_cache(timing_cache, False):
            break
    check_result(accepted, "create a timing cache")
    yield
    cache.write_entry(cache_key, bytes(timing_cache.serialize()))


def _create_progress_monitor(progress_bar: Any, interrupts: Sequence[BaseException]) -> Any:
    """Return a monitor that advances `progress_bar`, and cancels the build once `interrupts` is not empty."""
    trt = import_tensorrt()

    class ProgressMonitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        def phase_start(self, phase_name: str, parent_phase: str | None, step_count: int) -> None:
            progress_bar.set_postfix_str(phase_name[:40], refresh=False)

        def step_complete(self, phase_name: str, step: int) -> bool:
            progress_bar.update()
            return not interrupts

        def phase_finish(self, phase_name: str) -> None:
            """Do nothing: one bar counts the steps of all phases."""

    return ProgressMonitor()
