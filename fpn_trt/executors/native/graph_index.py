"""The queries on a lowered graph that patterns share."""

from collections import defaultdict

import numpy as np
import torch
from onnx import NodeProto, TensorProto

from fpn_trt.graph.ir import FLOAT16, FLOAT32, INT8, Graph, get_attribute, get_shape

FLOAT_DTYPES = torch.float16, torch.float32
_DTYPES = {FLOAT16: torch.float16, FLOAT32: torch.float32, INT8: torch.int8, int(TensorProto.BOOL): torch.bool}


class GraphIndex:
    """The types, shapes, producers and consumers of the tensors of `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.values = graph, graph.infer_value_infos()
        self.index_nodes()

    def index_nodes(self) -> None:
        """Record the nodes of `graph`, which must be sorted. Call it again after editing them."""
        self.producers = {name: node for node in self.graph.nodes for name in node.output}
        self.dependents = set(self.graph.find_input_dependents())
        self.order = {node.output[0]: index for index, node in enumerate(self.graph.nodes)}
        self.consumers = defaultdict[str, list[NodeProto | None]](
            list, {name: [None] for name in self.graph.output_names}
        )
        for node in self.graph.nodes:
            if node.op_type != "Shape":  # A shape that is still needed is a step of its own.
                for name in node.input:
                    self.consumers[name].append(node)

    def get_stored_tensor(self, name: str) -> tuple[str, float | None]:
        """Return the INT8 tensor behind the dequantized tensor `name`, and its scale; otherwise `name` and None."""
        node = self.producers.get(name)
        return (node.input[0], self.get_scale(node)) if node and node.op_type == "DequantizeLinear" else (name, None)

    def get_fusible_producer(self, name: str, *op_types: str, result: str = "") -> NodeProto | None:
        """Return the producer of `name`, if it has one of `op_types` and can be fused with its consumer."""
        node = self.producers.get(name)
        return (
            node if node and node.op_type in op_types and (name == result or len(self.consumers[name]) == 1) else None
        )

    def is_fp16(self, name: str) -> bool:
        return name in self.values and self.values[name].type.tensor_type.elem_type == FLOAT16

    def get_shape(self, name: str) -> list[int]:
        return get_shape(self.values[name]) if name in self.values else []

    def get_scale(self, node: NodeProto) -> float:
        return float(self.graph.constants[node.input[1]])

    def get_weight(self, node: NodeProto) -> tuple[str, np.ndarray | None]:
        """Return the name of a layer's float weight, and its scales if it runs in INT8."""
        quantizer = (
            self.producers.get(self.producers[node.input[1]].input[0]) if node.input[1] in self.producers else None
        )
        if quantizer and quantizer.op_type == "QuantizeLinear":
            return quantizer.input[0], self.graph.constants[quantizer.input[1]]
        return node.input[1], None

    def is_nearest_upsampling(self, node: NodeProto) -> bool:
        settings = [get_attribute(node, key) for key in ("mode", "coordinate_transformation_mode", "nearest_mode")]
        factors = self.graph.constants.get(node.input[2], np.ones(1)) if node.op_type == "Resize" else np.ones(1)
        return settings == [b"nearest", b"asymmetric", b"floor"] and not (factors % 1).any()

    def get_scalar(self, name: str) -> float | None:
        value = self.graph.constants.get(name)
        return value.item() if value is not None and value.size == 1 and value.ndim <= 1 else None

    def get_dtype(self, name: str) -> torch.dtype | None:
        """Return the type of the tensor `name`, if it is one that a kernel can read."""
        return _DTYPES.get(self.values[name].type.tensor_type.elem_type) if name in self.values else None

    def skip_casts(self, name: str) -> str:
        """Return the tensor of which `name` is a copy in another floating-point type, or else `name`."""
        node = self.producers.get(name)
        is_cast = node and node.op_type == "Cast" and {*map(self.get_dtype, (name, node.input[0]))} <= {*FLOAT_DTYPES}
        return self.skip_casts(node.input[0]) if node and is_cast else name

    def find_producer(self, name: str, *op_types: str) -> NodeProto | None:
        """Return the producer of `name` before any casts, if it has one of `op_types`. It may have other consumers."""
        node = self.producers.get(self.skip_casts(name))
        return node if node and node.op_type in op_types else None

    def get_mean_input(self, name: str, axes: set[int], *, require_keepdims: bool = True) -> str:
        """Return the 4D tensor whose mean over `axes` is the tensor `name`, or an empty string."""
        node = self.find_producer(name, "ReduceMean", "GlobalAveragePool")
        if not node or len(self.get_shape(node.input[0])) != 4:
            return ""
        node_axes = np.array([2, 3])
        if node.op_type == "ReduceMean":
            node_axes = self.graph.constants.get(node.input[-1], np.zeros(0)) % 4
        is_match = set(node_axes.tolist()) == axes and (get_attribute(node, "keepdims", 1) or not require_keepdims)
        return self.skip_casts(node.input[0]) if is_match else ""
