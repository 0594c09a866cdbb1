"""The executor that runs a TensorRT engine, after the graph's fused prefix if it has one."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fpn_trt.errors import AccuracyError, EngineError
from fpn_trt.executors import cuda_graph
from fpn_trt.executors.interface import Execution, Executor, InputFormat, PreparedRun, infer_precision
from fpn_trt.executors.native.program import Program
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.executors.tensorrt.context import Engine, ExecutionContext, InputShapes
from fpn_trt.executors.tensorrt.interrupts import defer_interrupts
from fpn_trt.executors.tensorrt.partition import INT8_VECTOR_SIZE, partition_graph
from fpn_trt.executors.tensorrt.plan_cache import fetch_plan, read_prebuilt_plan
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.ir import Graph, get_shape
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.passes.space_to_depth import get_strided_shape
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils import cache
from fpn_trt.utils.aliases import Shape, Size

log = logging.getLogger(__name__)


class TensorRtExecutor:
    def __init__(
        self,
        lowered: LoweredNetwork,
        profiles: Profiles,
        device: torch.device,
        device_info: DeviceInfo | None,
        channels_last: bool,
        check_accuracy: Callable[[Executor], object],
    ) -> None:
        """Load the plan from the cache, or else build it, call `check_accuracy` on this executor, and cache it."""
        self.name, self.input, self.profiles = bindings.get_version(), InputFormat.from_lowered(lowered), profiles
        self.sample_shapes = [profiles.optimal_shape]
        partition = partition_graph(lowered, device_info)
        self._prefix = Program(partition.prefix, device, device_info) if partition.prefix else None
        self.executions = [Execution("tensorrt", infer_precision(lowered.graph))]
        if partition.prefix:
            self.executions.append(Execution("native", infer_precision(partition.prefix)))
        self._channels_and_strides = {
            value.name: (get_shape(value)[1], partition.strides[value.name]) for value in partition.engine_graph.inputs
        }
        self._prepared_tuned: dict[Shape, PreparedRun] = {}
        self._engine: Engine | None = None
        key_fields = (
            lowered.lowering_options,
            profiles,
            self._channels_and_strides,
            channels_last,
            builder.get_platform_key(device),
        )

        def build_and_check(cache_key: str | None, *, refittable: bool = False) -> bytes:
            if (plan := read_prebuilt_plan(lowered, partition, profiles, device, channels_last)) is None:
                log.warning(
                    "Building a TensorRT engine, which can take minutes. Later starts load it from %s.",
                    cache.get_directory(),
                )
                plan = builder.build_plan(partition, profiles, device, channels_last, refittable)
            self._engine, self._prepared_tuned = Engine(plan, cache_key), {}
            check_accuracy(self)
            return plan

        def refit_and_check() -> None:
            """Refit one shared plan, since weights change often. TensorRT may run such a plan slightly slower."""
            cache_key = cache.make_key("refittable", _describe_structure(partition.engine_graph), *key_fields)
            # A rejection may be due to these weights, which the key omits, so it is not cached.
            plan = cache.get_or_create(cache_key, partial(build_and_check, cache_key, refittable=True))
            if self._engine is None:
                self._engine = Engine(plan, cache_key)
                self._engine.refit(builder.serialize_engine_graph(partition))
                check_accuracy(self)

        with torch.cuda.device(device):
            if lowered.network.is_transient:
                try:
                    refit_and_check()
                except (EngineError, AccuracyError) as error:
                    log.info("The engine cannot be refitted with the new weights, so it is built again: %s", error)
                    build_and_check(None)
            else:
                cache_key = cache.make_key("engine", lowered.network.fingerprint, *key_fields)
                plan = fetch_plan(cache_key, partial(build_and_check, cache_key))
                self._engine = self._engine or Engine(plan, cache_key)
            for shape in profiles.static_shapes:
                self.prepare(shape)

    def get_batch_size(self, count: int, size: Size) -> int:
        return self.profiles.choose_batch_size(count, size)

    def prepare(self, shape: Shape) -> PreparedRun:
        if shape in self._prepared_tuned:
            return self._prepared_tuned[shape]
        assert self._engine is not None
        input_shapes: InputShapes = {
            name: get_strided_shape(shape, channels, stride)
            for name, (channels, stride) in self._channels_and_strides.items()
        }
        shape_context = ExecutionContext(self._engine, self.profiles.get_profile_index(shape), input_shapes)
        aux_streams = cuda_graph.get_aux_streams(self._engine.stream.device, self._engine.engine.num_aux_streams)
        prepared = PreparedRun(partial(_enqueue, self._prefix, shape_context, aux_streams), "always")
        if shape in self.profiles.static_shapes:
            self._prepared_tuned[shape] = prepared
        return prepared


def _describe_structure(graph: Graph) -> object:
    """Return cache key fields that cover all of `graph` except the values of its floating-point weights."""
    constants = {
        name: (value.shape, value.dtype.str, value.dtype.kind == "f" or value.tolist())
        for name, value in graph.constants.items()
    }
    return [node.SerializeToString() for node in graph.nodes], constants


def _enqueue(
    prefix: Program | None,
    shape_context: ExecutionContext,
    aux_streams: list[int],
    images: Tensor,
    workspace: Workspace,
) -> list[Tensor]:
    prefix_outputs = prefix.run(images, workspace, {}) if prefix else []
    inputs = [_to_chw32(tensor) if tensor.dtype == torch.int8 else tensor for tensor in prefix_outputs]
    with defer_interrupts():  # This runs only around a CUDA graph's capture, never on its replay.
        outputs = shape_context.enqueue(inputs or [images], workspace, aux_streams)
    for tensor in prefix_outputs:
        workspace.release(tensor)
    return outputs


def _to_chw32(feature_map: Tensor) -> Tensor:
    """Copy an (N, C, H, W) tensor to a contiguous (N, C / 32, H, W, 32) one."""
    return feature_map.unflatten(1, (-1, INT8_VECTOR_SIZE)).permute(0, 1, 3, 4, 2).contiguous()
