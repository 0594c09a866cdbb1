"""Rewrite the layers that a model applies to (N, H, W, C) tensors as layers on (N, C, H, W) tensors.

The native executor stores every map channels-last, so the transposes around those layers move no data, but they hide
the layers from its patterns. A linear layer becomes a 1x1 convolution. A layer norm keeps a Transpose on each side,
because ONNX normalizes only the last axes. Every tensor that remains keeps its name and its value.
"""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto

from fpn_trt.graph.ir import Graph, get_attribute, get_shape, replace_node

TO_NHWC, TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")


def convert_to_channels_first(graph: Graph, elementwise_op_types: Collection[str]) -> None:
    """Convert the linear layers and layer norms of the sorted `graph`, and the nodes that follow them."""
    if any(graph.find_nodes("MatMul", "LayerNormalization", "Transpose")):
        _Converter(graph, elementwise_op_types).convert_nodes()
        graph.drop_identities()


class _Converter:
    def __init__(self, graph: Graph, elementwise_op_types: Collection[str]) -> None:
        self._graph, self._elementwise_op_types = graph, elementwise_op_types
        self._shapes = {name: get_shape(value) for name, value in graph.infer_value_infos().items()}
        self._dependents = set(graph.find_input_dependents())
        self._converted: dict[str, str] = {}  # The NCHW form of each NHWC tensor that has one.

    def convert_nodes(self) -> None:
        for node in list(self._graph.nodes):
            permutation = get_attribute(node, "perm") if node.op_type == "Transpose" else None
            if node.output[0] not in self._dependents or len(node.output) > 1:
                continue
            if permutation == TO_NHWC:
                self._converted[node.output[0]] = node.input[0]
            elif permutation == TO_NCHW and node.input[0] in self._converted:
                replace_node(node, "Identity", [self._converted[node.input[0]]])
            elif converted := self._convert_node(node):
                self._converted[node.output[0]] = converted
                replace_node(node, "Transpose", [converted], perm=TO_NHWC)

    def _convert_node(self, node: NodeProto) -> str | None:
        """Add the NCHW form of `node`, if it has one, and return the name of its output."""
        graph, name = self._graph, f"{node.output[0]}/nchw"
        maps = [item for item in node.input if item and item not in graph.constants]
        if not all(item in self._dependents and len(self._shapes.get(item, ())) == 4 for item in maps):
            return None
        has_constant_operands = maps == node.input[:1]
        if node.op_type == "MatMul" and has_constant_operands and graph.constants[node.input[1]].ndim == 2:
            weight = graph.add_constant(f"{name}/weight", graph.constants[node.input[1]].T[:, :, None, None])
            return graph.add_node("Conv", [self._get_nchw(maps[0]), weight], name)
        if (
            node.op_type == "LayerNormalization"
            and has_constant_operands
            and get_attribute(node, "axis", -1) in (-1, 3)
        ):
            source = graph.add_node("Transpose", [self._get_nchw(maps[0])], f"{name}/input", perm=TO_NHWC)
            return graph.add_node(
                "Transpose", [self._copy_node(node, [source, *node.input[1:]], f"{name}/output")], name, perm=TO_NCHW
            )
        if self._converted.keys().isdisjoint(maps):
            return None
        if (
            node.op_type in _REDUCTIONS
            and has_constant_operands
            and node.input[1:]
            and get_attribute(node, "keepdims", 1)
        ):
            axes = graph.add_constant(f"{name}/axes", np.array(TO_NHWC, np.int64)[graph.constants[node.input[1]]])
            return self._copy_node(node, [self._get_nchw(maps[0]), axes], name)
        if node.op_type in self._elementwise_op_types and len(self._shapes.get(node.output[0], ())) == 4:
            return self._copy_node(node, [item and self._get_nchw(item) for item in node.input], name)
        return None

    def _copy_node(self, node: NodeProto, inputs: list[str], name: str) -> str:
        self._graph.add_node(node.op_type, inputs, name)
        self._graph.nodes[-1].attribute.extend(node.attribute)
        return name

    def _get_nchw(self, name: str) -> str:
        """Return the NCHW form of the NHWC tensor or broadcast constant `name`."""
        graph = self._graph
        if (value := graph.constants.get(name)) is not None:
            if value.size == 1:
                return name
            value = value.reshape(*[1] * (4 - value.ndim), *value.shape)
            return graph.add_constant(f"{name}/nchw", value.transpose(TO_NCHW))
        if name not in self._converted:
            self._converted[name] = graph.add_node("Transpose", [name], f"{name}/nchw", perm=TO_NCHW)
        return self._converted[name]
