"""Run a backbone, such as Swin, whose graph depends on the input size.

Each tuned size gets a static trace. Tracing takes many seconds, so PyTorch runs the backbone at all other sizes.
"""

import copy
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.errors import AccuracyError, EngineError, ModelError
from fpn_trt.executors.interface import Execution, InputFormat, PreparedRun
from fpn_trt.frontend.networks import run_on_levels
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.ir import INPUT_NAME
from fpn_trt.graph.network import Network, TracedNetwork
from fpn_trt.graph.probes import make_probe_images
from fpn_trt.graph.tracing.signature import DynamicShapeError
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.runtime.backbone import BackboneRuntime
from fpn_trt.runtime.pipeline import InferenceRequest, Pipeline, open_pipeline, open_pipeline_with_executor
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.results import PendingBatch
from fpn_trt.runtime.torch_fallback import is_fp16_usable
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import LevelMaps, Shape, Size

log = logging.getLogger(__name__)
DEFAULT_RATIO = (3, 5)  # Height to width, of the size that a GPU compiles if `shapes` is not set.


def open_backbone(definition: BackboneDefinition, options: Options, platform: Platform) -> Callable[..., list[Tensor]]:
    """Return a function from (images, dtype) to the backbone's feature maps."""
    if reason := _find_size_dependence(definition):
        return StaticShapeBackbone(definition, options, platform, reason)
    return BackboneRuntime(definition, options, platform)


def open_detector(
    definition: DetectorDefinition, options: Options, platform: Platform
) -> "Pipeline | StaticShapePipeline":
    """Return one pipeline for all sizes or, if the backbone's graph depends on the size, one for each tuned size."""
    if reason := _find_size_dependence(definition.backbone):
        return StaticShapePipeline(definition, options, platform, reason)
    return open_pipeline(definition, options, platform)


class StaticShapeBackbone:
    """Dispatches each batch to the runtime that was traced for its size, or else to PyTorch."""

    def __init__(self, definition: BackboneDefinition, options: Options, platform: Platform, reason: str) -> None:
        def open_static(static_backbone: BackboneDefinition, size_options: Options) -> BackboneRuntime:
            return BackboneRuntime(static_backbone, size_options, platform)

        self.traced = _open_each_size(definition, options, platform, reason, open_static)
        self._run_fallback, fallback_execution = _create_torch_forward(definition, options, platform, list)
        self.executions = [
            *(item for runtime in self.traced.values() for item in runtime.executions),
            fallback_execution,
        ]

    def __call__(self, images: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Return contiguous feature maps of `dtype`, which the caller owns, for normalized NCHW `images`."""
        if runtime := self.traced.get((images.shape[2], images.shape[3])):
            return runtime(images, dtype)
        feature_maps = self._run_fallback(images.float())
        return [level.to(dtype, memory_format=torch.contiguous_format, copy=True) for level in feature_maps]


class StaticShapePipeline:
    """Dispatches each call to the pipeline that was traced for its padded size, or else to one that uses PyTorch."""

    def __init__(self, definition: DetectorDefinition, options: Options, platform: Platform, reason: str) -> None:
        def open_static(static_backbone: BackboneDefinition, size_options: Options) -> Pipeline:
            spec = definition.spec.model_copy(update={"preprocessing": static_backbone.preprocessing})
            networks = {**definition.networks, "backbone": static_backbone.network}
            return open_pipeline(replace(definition, spec=spec, networks=networks), size_options, platform)

        self.traced = _open_each_size(definition.backbone, options, platform, reason, open_static)
        executor = _TorchExecutor(definition, options, platform)
        self._fallback = open_pipeline_with_executor(executor, definition, options, platform)
        self.paste = self._fallback.paste
        self.executions = [item for pipeline in (*self.traced.values(), self._fallback) for item in pipeline.executions]

    def submit(self, spec: DetectorSpec, images: list[Tensor], request: InferenceRequest) -> PendingBatch:
        return self._select_pipeline(spec, images).submit(spec, images, request)

    def compute_level_maps(self, spec: DetectorSpec, image: Tensor) -> LevelMaps:
        return self._select_pipeline(spec, [image]).compute_level_maps(spec, image)

    def _select_pipeline(self, spec: DetectorSpec, images: list[Tensor]) -> Pipeline:
        preprocessing = spec.preprocessing
        padded_size = preprocessing.get_padded_size(
            [preprocessing.get_resized_size(*image.shape[1:]) for image in images]
        )
        return self.traced.get(padded_size, self._fallback)


class _TorchExecutor:
    """Runs the modules from which the main network would be traced."""

    name = "PyTorch"

    def __init__(self, definition: DetectorDefinition, options: Options, platform: Platform) -> None:
        spec, head = definition.spec, _copy_module(definition.networks["levels"], platform)

        def add_predictions(feature_maps: Any) -> list[Tensor]:
            levels = dict(zip(spec.features.names, feature_maps, strict=True))
            head_inputs = [levels[level.name].clone() for level in spec.anchor_levels]  # The head may work in place.
            predictions = run_on_levels(head, head_inputs, list(spec.get_prediction_channels())).values()
            outputs = [*(levels[level.name] for level in spec.pooled_levels), *itertools.chain(*predictions)]
            has_one_dtype = len({output.dtype for output in outputs}) == 1  # Autocast leaves some layers in FP32.
            return outputs if has_one_dtype else [output.float() for output in outputs]

        self._forward, execution = _create_torch_forward(definition.backbone, options, platform, add_predictions)
        self.executions = [execution]
        self.input = InputFormat(spec.preprocessing.channels)
        height, width = definition.backbone.make_examples().shape[2:]
        self.sample_shapes: list[Shape] = [(1, height, width)]

    def get_batch_size(self, count: int, size: Size) -> int:
        return count

    def prepare(self, shape: Shape) -> PreparedRun:
        return PreparedRun(lambda images, _: self._forward(images), "never")


def _find_size_dependence(definition: BackboneDefinition) -> str | None:
    """Return the reason why the backbone cannot be traced with a dynamic size, or None."""
    try:
        if isinstance(definition.network, TracedNetwork) and not definition.preprocessing.has_static_shape:
            definition.network.get_graph()
    except DynamicShapeError as error:
        return error.reason
    return None


def _copy_module(network: Network, platform: Platform) -> nn.Module:
    assert isinstance(network, TracedNetwork)
    return copy.deepcopy(network.module).to(platform.device)


def _create_torch_forward(
    definition: BackboneDefinition, options: Options, platform: Platform, postprocess: Callable[[Any], list[Tensor]]
) -> tuple[Callable[[Tensor], list[Tensor]], Execution]:
    """Return a function that runs the backbone and then `postprocess` in PyTorch, and its execution."""
    module, examples = _copy_module(definition.network, platform), definition.make_examples().to(platform.device)
    use_fp16 = is_fp16_usable(lambda images: postprocess(module(images)), examples, options)

    def forward(images: Tensor) -> list[Tensor]:
        with torch.no_grad(), torch.autocast(images.device.type, torch.float16, enabled=use_fp16):
            return postprocess(module(images))

    return forward, Execution("pytorch", "fp16" if use_fp16 else "fp32")


def _open_each_size[Runtime](
    definition: BackboneDefinition,
    options: Options,
    platform: Platform,
    reason: str,
    open_static: Callable[[BackboneDefinition, Options], Runtime],
) -> dict[Size, Runtime]:
    """Call `open_static` for each of `options.shapes`, and log `reason` as a warning. Returns the results by size."""
    is_gpu = platform.device.type == "cuda"
    default_sizes = [definition.preprocessing.get_padded_size_for_ratio(*DEFAULT_RATIO)] if is_gpu else []
    runtimes: dict[Size, Runtime] = {}
    try:
        for size in options.shapes or default_sizes:
            size_options = options.model_copy(update={"shapes": options.shapes and (size,)})
            runtimes[size] = open_static(_fix_input_size(definition, size), size_options)
    except (ModelError, EngineError, AccuracyError) as error:
        if platform.backend != "auto" or isinstance(error, KernelError):
            raise
        log.warning("The backbone cannot be compiled for one size either: %s", error)
    log.warning(
        "No one graph fits every size, since %s. The backbone is compiled for %s, and runs in PyTorch at other "
        "padded sizes; list the sizes that you use in shapes=.",
        reason,
        ", ".join(f"{height}x{width}" for height, width in runtimes) or "no size",
    )
    return runtimes


def _fix_input_size(definition: BackboneDefinition, size: Size) -> BackboneDefinition:
    """Return a copy of `definition` whose network is traced for one (height, width), with a dynamic batch."""
    network = definition.network
    assert isinstance(network, TracedNetwork)
    preprocessing = definition.preprocessing.model_copy(update={"resize": True, "fixed_size": size[::-1], "divisor": 1})
    interface = replace(network.interface, inputs={INPUT_NAME: (2, preprocessing.channels, *size)}, dynamic_axes=(0,))
    static_network = TracedNetwork(network.module, interface, [[make_probe_images(preprocessing, size)[:1]]])
    static_network.is_transient = network.is_transient
    return replace(definition, preprocessing=preprocessing, network=static_network)
