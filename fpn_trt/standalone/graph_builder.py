"""Join a detector's preprocessing, networks and heads into one ONNX graph."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import helper

from fpn_trt.errors import EngineError, InputError
from fpn_trt.executors.interface import InputFormat
from fpn_trt.graph.builder import GraphBuilder, SymbolicTensor, concat, reshape_along_axis
from fpn_trt.graph.definition import DetectorDefinition, check_output_shapes
from fpn_trt.graph.ir import INPUT_NAME, Graph, get_shape, make_empty_graph, make_value_info
from fpn_trt.graph.joined_network import append_subgraph
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.passes.space_to_depth import PACKED_CHANNELS
from fpn_trt.graph.passes.unfuse_residuals import unfuse_residuals
from fpn_trt.heads.detect import run_detection_heads
from fpn_trt.heads.ops.interface import BoxNetwork
from fpn_trt.heads.ops.onnx.onnx_ops import OnnxOps
from fpn_trt.runtime.heads import MainOutputParser, slice_outputs
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.standalone.metadata import ModelMetadata
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.arithmetic import ceil_div

SCOPE = "heads"  # The name prefix of each node that is not a layer of a network.


class StandaloneGraph(NamedTuple):
    graph: Graph
    max_tensor_elements: int  # The element count of the largest tensor, per image.


def build_standalone_graph(
    definition: DetectorDefinition, metadata: ModelMetadata, *, use_fp16: bool
) -> StandaloneGraph:
    """Return the graph from a (batch, channels, *metadata.size) input to `metadata.output_names`.

    With `use_fp16`, the networks are lowered as for a GPU, and layers that are not INT8 run in FP16.
    """
    spec, size, preprocessing = definition.spec, metadata.size, definition.spec.preprocessing
    lowered_networks = lower_networks(
        definition, metadata.options, Platform(torch.device("cuda" if use_fp16 else "cpu"))
    )
    main, padded_size = lowered_networks.pop("main"), preprocessing.get_padded_size([size])
    main.make_size_check()(padded_size)

    builder = GraphBuilder(graph := make_empty_graph(), SCOPE)
    images = SymbolicTensor(builder, INPUT_NAME, (-1, preprocessing.channels, *size), np.float32)
    main_outputs: Any = _add_network("main", main, _add_preprocessing(images, preprocessing, padded_size, main))
    image_info = torch.tensor([[*preprocessing.get_clipping_size(size), 1.0, 1.0]], dtype=torch.float32)
    maps = MainOutputParser(spec, main).parse(main_outputs, padded_size, image_info)
    box_networks = {
        name: BoxNetwork(InputFormat.from_lowered(lowered), partial(_add_box_network, spec, name, lowered))
        for name, lowered in lowered_networks.items()
    }
    ops: Any = OnnxOps(use_fp16=use_fp16)
    outputs = _format_outputs(run_detection_heads(ops, maps, box_networks, spec))

    graph.inputs = [images.to_value_info()]
    for name, output in zip(metadata.output_names, outputs, strict=True):
        renamed = graph.add_node("Identity", [output.name], name)
        graph.outputs.append(SymbolicTensor(builder, renamed, output.shape, output.dtype).to_value_info())
    unfuse_residuals(graph)

    element_counts = [builder.max_tensor_elements, main.ranges.max_elements_per_pixel * math.prod(padded_size)]
    for name, lowered in lowered_networks.items():
        pixel_count = _get_roi_count(spec, name) * math.prod(spec.poolings[name].size)
        element_counts.append(lowered.ranges.max_elements_per_pixel * pixel_count)
    return StandaloneGraph(graph, int(max(element_counts)))


def _get_roi_count(spec: DetectorSpec, network_name: str) -> int:
    """Return how many RoIs of one image the box network `network_name` processes."""
    return (spec.proposals if spec.proposals and network_name not in ("masks", "keypoints") else spec.detections).limit


def _add_preprocessing(
    images: SymbolicTensor, preprocessing: Preprocessing, padded_size: Size, main: LoweredNetwork
) -> SymbolicTensor:
    """Normalize and zero-pad `images`. If the stem of `main` is packed, apply `graph.passes.space_to_depth` too."""
    if preprocessing.bgr:
        images = concat([images[:, index : index + 1] for index in reversed(range(preprocessing.channels))], 1)
    if preprocessing.square_color and images.shape[2:] != padded_size:
        color = reshape_along_axis(preprocessing.square_color, 1, 4)
        images = (images - color).pad(2, padded_size[0]).pad(3, padded_size[1]) + color
    mean, std = (reshape_along_axis(values, 1, 4) for values in (preprocessing.mean, preprocessing.std))
    batch = ((images - mean) / std).to(np.float16 if main.has_fp16_input else np.float32)
    if not main.has_packed_input:
        return batch.pad(2, padded_size[0]).pad(3, padded_size[1])
    packed_h, packed_w = (ceil_div(dim, 2) for dim in padded_size)
    blocks = batch.pad(1, 4).pad(2, 2 * packed_h).pad(3, 2 * packed_w).reshape(-1, 4, packed_h, 2, packed_w, 2)
    return blocks.permute(0, 3, 5, 1, 2, 4).reshape(-1, PACKED_CHANNELS, packed_h, packed_w)


def _add_network(name: str, lowered: LoweredNetwork, batch: SymbolicTensor) -> list[SymbolicTensor]:
    """Append the layers of `lowered` to the graph of `batch`, and return their outputs for that input."""
    graph = batch.builder.graph
    graph.opset = max(graph.opset, lowered.graph.opset)
    output_names = append_subgraph(graph, lowered.graph, [batch.name], f"@{name}", name)
    element_types = lowered.graph.infer_element_types()
    shapes = _infer_output_shapes(lowered.graph, batch)
    dtypes = [helper.tensor_dtype_to_np_dtype(element_types[output]) for output in lowered.graph.output_names]
    return [
        SymbolicTensor(batch.builder, output_name, (batch.shape[0], *shape), dtype)
        for output_name, shape, dtype in zip(output_names, shapes, dtypes, strict=True)
    ]


def _add_box_network(spec: DetectorSpec, name: str, lowered: LoweredNetwork, pooled: Any) -> list[Any]:
    """Append `lowered` on the `pooled` RoI features, and return its outputs with merged predictors split again."""
    merged_outputs: Any = _add_network(name, lowered, pooled)
    outputs = slice_outputs(merged_outputs, lowered.views)
    check_output_shapes(spec, name, [output.shape for output in outputs])
    return outputs


def _infer_output_shapes(graph: Graph, batch: SymbolicTensor) -> list[list[int]]:
    """Return the output shapes of `graph` without the batch axis. If ONNX cannot infer them, run the graph."""
    static_graph, input_shape = graph.copy(), (1, *batch.shape[1:])
    input_type = graph.inputs[0].type.tensor_type.elem_type
    static_graph.inputs = [make_value_info(graph.input_names[0], input_shape, input_type)]
    static_graph.outputs = [
        make_value_info(output.name, None, output.type.tensor_type.elem_type) for output in graph.outputs
    ]
    value_infos = static_graph.infer_value_infos()
    shapes = [get_shape(value_infos[name])[1:] for name in static_graph.output_names]
    if all(shape and all(shape) for shape in shapes):
        return shapes
    try:
        outputs = OrtSession(graph)(torch.from_numpy(np.zeros(input_shape, batch.dtype)))
    except EngineError as error:
        raise InputError(f"the model fails on the size in shapes= ({error}); pass a size that it accepts.") from error
    return [list(output.shape[1:]) for output in outputs]


def _format_outputs(head_outputs: Any) -> list[SymbolicTensor]:
    """Return the file's outputs, in the order of `ModelMetadata.output_names`."""
    fields = head_outputs.fields
    detection_count = head_outputs.detections.valid.to(np.float32).sum(1).to(np.int32)
    outputs = [detection_count, fields["boxes"].permute(0, 2, 1), fields["scores"], fields["labels"]]
    if "masks" in fields:
        outputs.append(fields["masks"][:, :, 0])
    if "keypoints" in fields:
        outputs.append(concat([fields["keypoints"], fields["keypoints_scores"][..., None]], 3))
    return outputs
