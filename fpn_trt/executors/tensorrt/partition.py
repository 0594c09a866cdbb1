"""Partition a ResNet's graph into a prefix that our kernels run, and the rest, which TensorRT runs.

The first layers have large feature maps and few channels, so they are memory-bound, and fusion speeds them up. The
prefix is the packed stem with its pooling, followed by any FP16 bottlenecks that fuse into one kernel each. Only on
Hopper were those timed against an engine, so elsewhere it takes only the most memory-bound, those of 64 channels.
"""

from typing import NamedTuple

import torch
from onnx import NodeProto

from fpn_trt.executors.native.program import Program
from fpn_trt.executors.native.steps import Bottleneck, Convolution, Stem
from fpn_trt.graph.ir import INT8, Graph, get_shape, make_value_info
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.torch_ops import Operator
from fpn_trt.kernels.launch.device_info import DeviceInfo

INT8_VECTOR_SIZE = 32  # TensorRT's layout for INT8 feature maps is (batch, channels / 32, height, width, 32).


class GraphPartition(NamedTuple):
    prefix: Graph | None  # Its outputs are the inputs of `engine_graph`.
    engine_graph: Graph
    strides: dict[str, int]  # Of each input of `engine_graph`, relative to the image.

    @classmethod
    def from_unpartitioned(cls, lowered: LoweredNetwork) -> "GraphPartition":
        """Return the partition without a prefix, in which TensorRT runs all of `lowered`."""
        return cls(None, lowered.graph, {lowered.graph.input_names[0]: 2 if lowered.has_packed_input else 1})


def partition_graph(lowered: LoweredNetwork, device_info: DeviceInfo | None) -> GraphPartition:
    """Partition `lowered` after the longest prefix that our fused kernels can run on this device."""
    graph = lowered.graph
    if not (device_info and lowered.has_packed_input and (strides := _get_prefix_strides(graph, device_info))):
        return GraphPartition.from_unpartitioned(lowered)
    value_infos, prefix, rest = graph.infer_value_infos(), graph.copy(), graph.copy()
    rest.nodes = [node for node in rest.nodes if node.output[0] not in strides]
    rest.sort_and_prune_nodes()
    boundary = [value_infos[name] for name in strides if rest.get_consumers(name)]
    dtypes = [value.type.tensor_type.elem_type for value in boundary]
    if any(
        dtype == INT8 and get_shape(value)[1] % INT8_VECTOR_SIZE for value, dtype in zip(boundary, dtypes, strict=True)
    ):
        return GraphPartition.from_unpartitioned(lowered)
    rest.inputs = prefix.outputs = [
        make_value_info(value.name, ["batch", get_shape(value)[1], f"height{index}", f"width{index}"], dtypes[index])
        for index, value in enumerate(boundary)
    ]
    return GraphPartition(prefix, rest, {value.name: strides[value.name] for value in boundary})


def _get_prefix_strides(graph: Graph, device_info: DeviceInfo) -> dict[str, int]:
    """Return the stride of each tensor that the prefix computes, by name. The result is empty if there is no prefix."""
    # Only the order of the steps matters here, so no weights are copied and no operator is run.
    stem, *steps = Program(graph, torch.device("meta"), device_info, implementation=_get_placeholder_operator).steps
    if not isinstance(stem, Stem):
        return {}
    strides = prefix_strides = {stem.outputs[0]: 4}
    for step in steps if stem.scale is None else []:
        if not isinstance(step, Bottleneck | Convolution) or not strides.keys() >= {*step.inputs}:
            break
        if isinstance(step, Bottleneck) and step.params.mid.out_channels > 64 and not device_info.is_hopper:
            break
        strides = strides | dict.fromkeys(step.outputs, strides[step.inputs[0]] * step.stride)
        if isinstance(step, Bottleneck):
            prefix_strides = strides
    return prefix_strides


def _get_placeholder_operator(node: NodeProto) -> Operator:
    return lambda *inputs: inputs[:1]
