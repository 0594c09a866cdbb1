"""Build a standalone detector file, validate it against its model, and write it."""

import logging
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from fpn_trt.executors.tensorrt.standalone_engine import StandaloneEngine
from fpn_trt.frameworks.reference import ReferenceModel
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.graph.ir import Graph
from fpn_trt.graph.passes.enter_loops import enter_loops_unconditionally
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.schema.options import Options
from fpn_trt.standalone import validation
from fpn_trt.standalone.client import decode_outputs
from fpn_trt.standalone.engine import build_engine, choose_profiles
from fpn_trt.standalone.graph_builder import StandaloneGraph, build_standalone_graph
from fpn_trt.standalone.metadata import ModelMetadata
from fpn_trt.standalone.validation import DetectFunction
from fpn_trt.utils.aliases import Detections, Precision
from fpn_trt.utils.filesystem import open_atomic

log = logging.getLogger(__name__)


def write_standalone(
    path: Path,
    definition: DetectorDefinition,
    metadata: ModelMetadata,
    target: torch.device | str | None,
    model: Any = None,
) -> None:
    """Write an engine for `target` (a CUDA device or an architecture) to `path`, or an ONNX file if it is None.

    The file is validated against `model`, a snapshot of the PyTorch model, or else against `definition` on the CPU.
    """
    data = _build_plan(definition, metadata, target, model) if target else _build_onnx(definition, metadata, model)
    with open_atomic(path) as file:
        file.write(data)


def _build_onnx(definition: DetectorDefinition, metadata: ModelMetadata, model: Any) -> bytes:
    # ONNX Runtime's optimizer gives wrong results for Q/DQ with FP16 scales, so an INT8 file has no FP16 layers.
    standalone = build_standalone_graph(definition, metadata, use_fp16=metadata.precision == "fp16")
    enter_loops_unconditionally(standalone.graph)  # Only for other runtimes, so an engine skips that iteration.
    _validate_graph(standalone, definition, metadata, model, validation.make_test_images(metadata))
    onnx.helper.set_model_props(proto := standalone.graph.to_model(), metadata.to_onnx_metadata())
    return proto.SerializeToString()


def _build_plan(
    definition: DetectorDefinition, metadata: ModelMetadata, target: torch.device | str, model: Any
) -> bytes:
    standalone = build_standalone_graph(definition, metadata, use_fp16=metadata.precision != "fp32")
    choose_profiles(metadata, standalone.max_tensor_elements)  # Rejects too large a batch before the slow steps.
    is_int8, images = metadata.precision == "int8", validation.make_test_images(metadata)
    ort_graph = build_standalone_graph(definition, metadata, use_fp16=False) if is_int8 else standalone
    detect_expected = _validate_graph(ort_graph, definition, metadata, model, images)
    plan = build_engine(standalone, metadata, target)
    if isinstance(target, str):
        log.warning("This engine has not been run. Before you deploy it, run `fpn-trt verify` on it with its GPU.")
    else:
        _validate_engine(plan, standalone, metadata, target, images, detect_expected)
    return plan


def _validate_engine(
    plan: bytes,
    standalone: StandaloneGraph,
    metadata: ModelMetadata,
    device: torch.device,
    images: list[Tensor],
    detect_expected: DetectFunction,
) -> None:
    """Run each profile of `plan`, since TensorRT has silently built incorrect engines from such graphs.

    The engine outputs only scores above its threshold, and `images` may have none. So a second engine is built that
    differs only in that constant. It must match `detect_expected`, and the first must match it above the threshold.
    """
    # With a threshold of exactly 0, TensorRT might simplify the graph.
    unthresholded_graph = standalone._replace(graph=validation.replace_score_threshold(standalone.graph, 1e-30))
    unthresholded_plan = build_engine(unthresholded_graph, metadata, device)
    engine, unthresholded_engine = StandaloneEngine(plan, device), StandaloneEngine(unthresholded_plan, device)
    precision: Precision = "int8" if metadata.precision == "int8" else "fp16"  # FP32 engines multiply in TF32.
    advice = "TensorRT built or ran it incorrectly; try another TensorRT version or --shape, or use a .fpn bundle."
    require_match = partial(validation.require_matching_detections, images=images, precision=precision, advice=advice)

    def detect(engine: StandaloneEngine, profile: int, image: Tensor, score_thresh: float = 0) -> Detections:
        """Run `image` as the last item of a batch whose other items are flipped copies."""
        min_batch, max_batch = engine.batch_ranges[profile]
        batch_size = min(max(min_batch, 2), max_batch)
        batch = torch.stack([*[image.flip(1)] * (batch_size - 1), image]).to(device)
        outputs = {name: output.cpu() for name, output in engine(batch, profile).items()}
        detections = decode_outputs(metadata, outputs, batch_size - 1, metadata.size)
        keep = ~(detections["scores"] <= score_thresh)  # Keeps NaN scores, so that they fail the comparison.
        return {key: value[keep] for key, value in detections.items()}

    for profile in range(len(engine.batch_ranges)):
        detect_all = partial(detect, unthresholded_engine, profile)
        require_match("the engine against its graph on ONNX Runtime", detect_all, detect_expected)
        detect_above = partial(detect_all, score_thresh=metadata.spec.detections.score_thresh)
        require_match("the engine against itself without a threshold", partial(detect, engine, profile), detect_above)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _validate_graph(
    standalone: StandaloneGraph,
    definition: DetectorDefinition,
    metadata: ModelMetadata,
    model: Any,
    images: list[Tensor],
) -> DetectFunction:
    """Compare the FP32 graph with the reference, and then `standalone` at the tolerance of its precision.

    Return a function that runs `standalone` without its score threshold.
    """
    precision, fp32_metadata = metadata.precision, metadata.model_copy(update={"precision": "fp32"})

    def require_match(
        graph: Graph, graph_precision: Precision, reference: DetectFunction, advice: str
    ) -> DetectFunction:
        detect = validation.make_unthresholded_detector(graph, metadata)
        description = f"the whole detector's {graph_precision.upper()} graph against the model"
        validation.require_matching_detections(description, detect, reference, images, graph_precision, advice)
        return detect

    reference = _make_pytorch_reference(model, metadata) if model else _make_runtime_reference(definition, "fp32")
    fp32 = standalone if precision == "fp32" else build_standalone_graph(definition, fp32_metadata, use_fp16=False)
    detect_fp32 = require_match(fp32.graph, "fp32", reference, "Look for randomness or state in the model.")
    if precision == "fp32":
        return detect_fp32
    if precision == "int8":
        # Calibration has compared INT8 with the model on real images. Synthetic ones may exceed the calibrated ranges.
        reference = _make_runtime_reference(definition, precision)
    return require_match(standalone.graph, precision, reference, "Use a higher precision, or a .fpn bundle.")


def _make_pytorch_reference(model: Any, metadata: ModelMetadata) -> DetectFunction:
    """Return a memoized function that runs a copy of `model` without its resize and score threshold."""
    reference = ReferenceModel(snapshot_module(model), metadata.size, features=metadata.spec.features)
    reference.disable_score_threshold()
    return cache(lambda image: reference([image])[0])


def _make_runtime_reference(definition: DetectorDefinition, precision: Precision) -> DetectFunction:
    """Return a memoized function that runs `definition` on the CPU without its resize and score threshold."""
    spec = definition.spec.replace_field("preprocessing.resize", False).replace_field("detections.score_thresh", 0)
    reference = CompiledDetector(
        replace(definition, spec=spec), Options(precision=precision), "auto", torch.device("cpu")
    )
    return cache(lambda image: reference([image])[0])
