"""The detection pipeline. On a GPU it has one kernel per image, one CUDA graph per shape and one host wait per call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpn_trt.executors.interface import Execution, Executor
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.graph.lower import LoweredNetwork, lower_network
from fpn_trt.graph.probes import make_probe_noise
from fpn_trt.heads.detect import HeadOutputs, run_detection_heads
from fpn_trt.heads.extras import compute_extra_fields, score_boxes
from fpn_trt.heads.ops.torch_ops import TorchOps
from fpn_trt.heads.roi_heads import paste_masks
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.call_plan import CallPlanner, RunPlan
from fpn_trt.runtime.executor_selection import (
    check_native_accuracy,
    create_box_executor,
    create_main_executor,
    create_runner,
    precompile_kernels,
    run_sample_shapes,
)
from fpn_trt.runtime.heads import BoxNetworkRunner, MainOutputParser, create_head_ops
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.results import PendingBatch, StatusBuffer, StatusBufferPool
from fpn_trt.runtime.transfer import create_transfer
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import LevelMaps, Size


class InferenceRequest(NamedTuple):
    """The options of one call."""

    bgr: bool = False  # The images' channels are in reverse order.
    extras: tuple[str, ...] = ()  # Additional result fields.
    boxes: Sequence[Tensor] | None = None  # These replace the proposals.
    level_callback: Callable[[LevelMaps], object] | None = None  # Called with the feature maps that the heads receive.
    paste: bool = True  # If False, `masks` holds each box's low-resolution mask, for `Pipeline.paste`.
    to_host: bool = False  # Results are copied to pinned memory asynchronously. Requires `paste=False`.
    original_sizes: Sequence[Size] | None = None  # The sizes that results are scaled to. Defaults to the images' sizes.
    # Called with contiguous FP32 copies of only the levels that RoIAlign reads. The heads stay in the CUDA graph.
    feature_callback: Callable[[dict[str, Tensor]], object] | None = None
    # Results may be NumPy arrays, which unlike tensors keep the GIL when they are sliced or freed. Requires `to_host`.
    allow_arrays: bool = False


def lower_networks(definition: DetectorDefinition, options: Options, platform: Platform) -> dict[str, LoweredNetwork]:
    """Lower each network of `definition`. The range of the main network's levels sets the per-box networks' probes."""
    lowering_options = platform.get_lowering_options(
        options, definition.quantization, definition.get_prediction_range("main")
    )
    main = lower_network(definition.build_main_network(), lowering_options, definition.backbone.make_examples())
    level_names = [level.name for level in definition.spec.pooled_levels]
    level_peaks = (main.ranges.peaks[name] for name in level_names)
    peak = max(level_peaks, default=1.0) if lowering_options.native_io else 4.0
    return {"main": main} | _lower_per_box(definition, options, platform, peak)


def _lower_per_box(
    definition: DetectorDefinition, options: Options, platform: Platform, peak: float
) -> dict[str, LoweredNetwork]:
    """Lower the per-box networks, probing them with features whose magnitude reaches about `peak`."""
    lowered = {}
    for name, pooling in definition.spec.poolings.items():
        channels = definition.spec.features.select_levels(pooling.levels)[0].channels
        examples = make_probe_noise((8, channels, *pooling.size), peak)
        lowering_options = platform.get_lowering_options(
            options, definition.quantization, definition.get_prediction_range(name)
        )
        lowered[name] = lower_network(definition.networks[name], lowering_options, examples)
    return lowered


def open_pipeline(definition: DetectorDefinition, options: Options, platform: Platform) -> "Pipeline":
    """Lower, compile and check the networks of `definition`, and return their pipeline."""
    per_box = lower_networks(definition, options, platform)
    main = per_box.pop("main")
    executor = create_main_executor(main, platform, options, definition.spec.preprocessing)
    return _create_pipeline(definition, main, executor, per_box, options, platform)


def open_pipeline_with_executor(
    executor: Executor, definition: DetectorDefinition, options: Options, platform: Platform
) -> "Pipeline":
    """Return a pipeline for an `executor` that has no lowered graph, and returns the main network's own outputs."""
    examples = definition.backbone.make_examples().to(platform.device)
    prepared = executor.prepare((len(examples), examples.shape[2], examples.shape[3]))
    outputs = prepared.enqueue(examples, Workspace(platform.device))
    peak = max((level.abs().max().item() for level in outputs[: len(definition.spec.pooled_levels)]), default=1.0)
    per_box = _lower_per_box(definition, options, platform, peak)
    return _create_pipeline(definition, None, executor, per_box, options, platform)


def _create_pipeline(
    definition: DetectorDefinition,
    main: LoweredNetwork | None,
    main_executor: Executor,
    per_box: dict[str, LoweredNetwork],
    options: Options,
    platform: Platform,
) -> "Pipeline":
    executors = {name: (lowered, create_box_executor(lowered, platform)) for name, lowered in per_box.items()}
    per_box_networks = BoxNetworkRunner(definition.spec, executors)
    pipeline = Pipeline(definition.spec, main, main_executor, per_box_networks, platform, options.max_batch)
    # Reloaded weights use the kernels that are already compiled.
    launch_kernels = None if definition.backbone.network.is_transient else pipeline.launch_all_kernels
    if main:
        preprocessing = definition.spec.preprocessing
        check_native_accuracy(main_executor, main, platform, preprocessing, launch_kernels=launch_kernels)
    elif launch_kernels:
        precompile_kernels(platform, launch_kernels)
    for lowered, executor in executors.values():
        check_native_accuracy(executor, lowered, platform)
    return pipeline


class Pipeline:
    """Runs a detector. Each call passes the spec, so thresholds, limits and sizes may change between calls."""

    def __init__(
        self,
        spec: DetectorSpec,
        lowered: LoweredNetwork | None,
        executor: Executor,
        per_box_networks: BoxNetworkRunner,
        platform: Platform,
        max_batch: int,
    ) -> None:
        use_triton = platform.device_info is not None
        self.executor, self.runner = executor, create_runner(executor, platform, max_batch)
        self._spec, self._main_outputs = spec, MainOutputParser(spec, lowered)
        self._check_size = lowered.make_size_check() if lowered else id
        self._per_box_networks = per_box_networks
        self._heads_are_capturable = use_triton and per_box_networks.is_capturable
        workspace = self.runner.workspace
        self._ops, self._networks = create_head_ops(workspace, use_triton), per_box_networks.bind_workspace(workspace)
        self._transfer = create_transfer(workspace, executor.input, use_triton=use_triton)
        self._image_info = torch.ones(max_batch, 4, dtype=torch.float32, device=platform.device)
        self._status_pool = StatusBufferPool(platform.device, max_batch)
        self._planner = CallPlanner(spec, self.runner, self._check_size)
        if platform.device.type == "cuda":
            torch.cuda.current_stream(platform.device).synchronize()  # The first call may use another stream.

    @property
    def executions(self) -> list[Execution]:
        return [*self.executor.executions, *self._per_box_networks.executions]

    def submit(self, spec: DetectorSpec, images: list[Tensor], request: InferenceRequest) -> PendingBatch:
        """Enqueue (channels, height, width) `images` that are on the device. They are padded as one batch."""
        if (planner := self._planner).spec is not spec:
            planner = self._planner = CallPlanner(spec, self.runner, self._check_size)
        input_sizes, resized_sizes, runs = planner.plan_call(tuple([image.shape for image in images]))
        output_sizes, enqueued_runs = request.original_sizes or input_sizes, []
        with self.runner:
            for run in runs:
                status = self._status_pool.acquire()
                results = self._run_batch(planner, run, images, resized_sizes, output_sizes, request, status)
                if request.feature_callback and results.levels:
                    request.feature_callback({name: level.copy_as_float() for name, level in results.levels.items()})
                fields = self._copy_results(results, status, to_host=request.to_host)
                for key, value in compute_extra_fields(results, request.extras, spec.boxes).items():
                    fields[key] = value.to("cpu", non_blocking=True) if request.to_host else value
                status.record_event(self.runner.stream)
                enqueued_runs.append((status, fields))
        paste = partial(self.paste, spec) if spec.masks and request.paste else None
        return PendingBatch(
            self._status_pool,
            enqueued_runs,
            paste,
            list(output_sizes),
            as_arrays=request.allow_arrays and not spec.masks,
        )

    def paste(self, spec: DetectorSpec, masks: Tensor, boxes: Tensor, size: Size) -> Tensor:
        """Paste one image's low-resolution `masks` into their `boxes` at `size`, on the device that holds `masks`."""
        ops = self._ops if masks.device == self._image_info.device else TorchOps()
        assert spec.masks is not None
        return paste_masks(ops, spec.masks, masks, boxes, size)

    def compute_level_maps(self, spec: DetectorSpec, image: Tensor) -> LevelMaps:
        """Return the feature maps that the heads receive for one (channels, height, width) `image`."""
        recorded: list[LevelMaps] = []
        self.submit(spec, [image], InferenceRequest(level_callback=recorded.append)).result()
        return recorded[0]

    def _run_batch(
        self,
        planner: CallPlanner,
        run: RunPlan,
        images: list[Tensor],
        resized_sizes: Sequence[Size],
        output_sizes: Sequence[Size],
        request: InferenceRequest,
        status: StatusBuffer,
    ) -> HeadOutputs:
        """Preprocess the `images` of `run`, and run the main network and the heads, in one CUDA graph if possible."""
        spec, (image_slice, shape), image_info = planner.spec, run, self._image_info
        if not image_info.is_cuda:  # Calls on the CPU hold no lock, so they cannot share this buffer.
            image_info = torch.ones(shape[0], 4, dtype=torch.float32)

        def write_input(batch: Tensor) -> None:
            self._transfer.write_images(
                images[image_slice], resized_sizes[image_slice], spec.preprocessing, batch, image_info,
                status.pixel_flags, output_sizes[image_slice], reverse_channels=request.bgr != spec.preprocessing.bgr,
            )  # fmt: skip

        def run_heads(outputs: list[Tensor]) -> HeadOutputs:
            maps = self._main_outputs.parse(outputs, shape[1:], image_info)
            if request.level_callback:
                request.level_callback(maps.to_level_maps(spec.features))
            if request.boxes is not None:
                return score_boxes(self._ops, self._networks, spec, request.boxes[image_slice], maps)
            results = run_detection_heads(self._ops, maps, self._networks, spec)
            return results._replace(levels=maps.levels) if request.feature_callback else results

        if self._heads_are_capturable and request.boxes is None and request.level_callback is None:
            graph_key = (planner.graph_key, "levels") if request.feature_callback else planner.graph_key
            return self.runner.run(shape, write_input, run_heads, graph_key)
        outputs = self.runner.run(shape, write_input, list)
        with torch.no_grad(), torch.autocast(image_info.device.type, enabled=False):
            return run_heads(outputs)

    def _copy_results(self, results: HeadOutputs, status: StatusBuffer, *, to_host: bool) -> dict[str, Tensor]:
        """Copy the fields of `results` to tensors that the caller owns, and the detection counts to `status`."""
        counts = results.detections.counts
        # The copy kernel writes pinned memory itself, which saves a transfer for each field.
        options: dict[str, Any] = {"device": "cpu", "pin_memory": True} if to_host and counts.is_cuda else {}
        fields = status.outputs = {key: torch.empty_like(value, **options) for key, value in results.fields.items()}
        self._transfer.copy_all([counts, *results.fields.values()], [status.counts[: len(counts)], *fields.values()])
        return fields

    def launch_all_kernels(self, workspace: Workspace) -> None:
        """Launch, on `workspace`, each kernel that a call with default options needs."""
        spec, preprocessing, input_format = self._spec, self._spec.preprocessing, self.executor.input
        ops, transfer = create_head_ops(workspace, True), create_transfer(workspace, input_format, use_triton=True)
        for dtype in torch.uint8, torch.float32:
            image = workspace.empty((preprocessing.channels, 2, 2), dtype)
            batch, pixel_flags = input_format.allocate(workspace, (1, 2, 2)), workspace.empty((2,), torch.int32)
            transfer.write_images([image], [(2, 2)], preprocessing, batch, self._image_info, pixel_flags)
        for shape, outputs in run_sample_shapes(self.executor, workspace):
            maps = self._main_outputs.parse(outputs, shape[1:], self._image_info)
            results = run_detection_heads(ops, maps, self._per_box_networks.bind_workspace(workspace), spec)
            tensors = [results.detections.counts, *results.fields.values()]
            transfer.copy_all(tensors, tensors)
            if spec.masks:
                paste_masks(ops, spec.masks, results.fields["masks"][0], results.fields["boxes"][0], (2, 2))
