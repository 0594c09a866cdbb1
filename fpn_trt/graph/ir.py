"""A mutable ONNX graph whose constants are NumPy arrays."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSET = 18
INPUT_NAME = "images"
FLOAT16, FLOAT32, INT8 = int(TensorProto.FLOAT16), int(TensorProto.FLOAT), int(TensorProto.INT8)


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next(
        (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name), default
    )


def set_attributes(node: NodeProto, **values: Any) -> None:
    unchanged = [attribute for attribute in node.attribute if attribute.name not in values]
    del node.attribute[:]
    node.attribute.extend([*unchanged, *(helper.make_attribute(name, value) for name, value in values.items())])


def replace_node(node: NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
    """Change `node` in place. It keeps its name and its outputs."""
    node.CopyFrom(helper.make_node(op_type, inputs, node.output, node.name, **attributes))


def make_value_info(name: str, shape: Iterable[int | str] | None = None, element_type: int = FLOAT32) -> ValueInfoProto:
    """Return the declaration of a graph input or output. A string in `shape` names a dynamic dimension."""
    return helper.make_tensor_value_info(name, element_type, None if shape is None else list(shape))


def get_shape(value: ValueInfoProto) -> list[int]:
    """Return the declared shape of `value`, with 0 for each dynamic dimension."""
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def get_node_inputs(node: NodeProto) -> list[str]:
    """Return the inputs of `node`, including the outer tensors that its subgraphs read by name."""
    return [
        *node.input,
        *(name for attribute in node.attribute for inner in attribute.g.node for name in get_node_inputs(inner)),
    ]


def is_batch_size(node: NodeProto) -> bool:
    """Return whether `node` reads only the batch size of the input `INPUT_NAME`."""
    axes = get_attribute(node, "start", 0), get_attribute(node, "end")
    return node.op_type == "Shape" and node.input[0] == INPUT_NAME and axes == (0, 1)


class Graph:
    """Inputs, outputs, constants and nodes. Nodes may be unordered or dead until `sort_and_prune_nodes` runs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.opset = next(item.version for item in model.opset_import if item.domain == "")
        # Copy each message: a reference into `model` would keep all of its weights in memory.
        self.inputs: list[ValueInfoProto] = list(map(copy.deepcopy, model.graph.input))
        self.outputs: list[ValueInfoProto] = list(map(copy.deepcopy, model.graph.output))
        self.fp32_biases: dict[str, np.ndarray] = {}  # The FP32 values of FP16 biases, for kernels that can use them.
        self.constants: dict[str, np.ndarray] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
        self.nodes: list[NodeProto] = []
        for node in model.graph.node:
            if node.op_type == "Constant" and (value := get_attribute(node, "value")) is not None:
                self.constants[node.output[0]] = numpy_helper.to_array(value)
            else:
                self.nodes.append(copy.deepcopy(node))

    @classmethod
    def parse(cls, data: bytes) -> "Graph":
        return cls(onnx.load_model_from_string(data))

    def copy(self) -> "Graph":
        """Return a copy that shares the constant arrays. Passes replace constants and never modify them in place."""
        shared_arrays = [*self.constants.values(), *self.fp32_biases.values()]
        return copy.deepcopy(self, {id(array): array for array in shared_arrays})

    @property
    def input_names(self) -> list[str]:
        return [value.name for value in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.outputs]

    def find_nodes(self, *op_types: str) -> Iterator[NodeProto]:
        """Iterate over a snapshot of the nodes of `op_types`, so that the caller may edit the graph."""
        return iter([node for node in self.nodes if node.op_type in op_types])

    def get_producer(self, name: str) -> NodeProto | None:
        return next((node for node in self.nodes if name in node.output), None)

    def get_consumers(self, name: str) -> list[NodeProto]:
        return [node for node in self.nodes if name in node.input]

    def get_sole_consumer(self, name: str) -> NodeProto | None:
        """Return the only consumer of the tensor `name`, or None if it has another count or is a graph output."""
        consumers = self.get_consumers(name)
        return consumers[0] if len(consumers) == 1 and name not in self.output_names else None

    def add_constant(self, name: str, value: np.ndarray) -> str:
        self.constants[name] = value
        return name

    def add_node(self, op_type: str, inputs: Sequence[str], name: str, **attributes: Any) -> str:
        """Append a node, and return `name`, which names both the node and its output."""
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def rename_tensors(self, names: dict[str, str]) -> None:
        """Apply the old-to-new mapping `names` to the inputs and outputs of every node."""
        for node in self.nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]

    def set_outputs(self, names: Sequence[str]) -> None:
        self.outputs = [make_value_info(name) for name in names]

    def drop_identities(self) -> None:
        """Remove each Identity node that does not produce a graph output."""
        sources: dict[str, str] = {}
        self.sort_and_prune_nodes()
        for node in self.find_nodes("Identity"):
            if node.output[0] not in self.output_names:
                sources[node.output[0]] = sources.get(node.input[0], node.input[0])
        self.nodes = [node for node in self.nodes if node.output[0] not in sources]
        self.rename_tensors(sources)

    def resolve_identities(self, name: str) -> str:
        """Return the tensor that `name` aliases through a chain of Identity nodes."""
        node = self.get_producer(name)
        return self.resolve_identities(node.input[0]) if node and node.op_type == "Identity" else name

    def sort_and_prune_nodes(self) -> None:
        """Sort the nodes topologically, and remove the nodes and constants that no output depends on."""
        live_tensors = set(self.output_names)
        producer_indices = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        dependencies = {
            index: [producer_indices[name] for name in get_node_inputs(node) if name in producer_indices]
            for index, node in enumerate(self.nodes)
        }
        live_nodes = []
        for index in reversed(list(TopologicalSorter(dependencies).static_order())):
            if live_tensors.intersection((node := self.nodes[index]).output):
                live_tensors.update(get_node_inputs(node))
                live_nodes.append(node)
        self.nodes = live_nodes[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in live_tensors}

    def infer_value_infos(self) -> dict[str, ValueInfoProto]:
        """Return the element type and the inferred shape of every tensor, by name."""
        inferred = onnx.shape_inference.infer_shapes(self.to_model(weights=False), data_prop=True).graph
        constants = [make_value_info(tensor.name, tensor.dims, tensor.data_type) for tensor in inferred.initializer]
        return {value.name: value for value in [*constants, *inferred.input, *inferred.value_info, *inferred.output]}

    def infer_element_types(self) -> dict[str, int]:
        return {name: value.type.tensor_type.elem_type for name, value in self.infer_value_infos().items()}

    def find_input_dependents(self) -> list[str]:
        """Return the tensors that depend on the inputs' values, and not on weights or shapes alone.

        The nodes must be sorted.
        """
        dependents = dict.fromkeys(self.input_names)
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and not dependents.keys().isdisjoint(node.input):
                dependents.update(dict.fromkeys(node.output))
        return list(dependents)

    def find_activations(self) -> list[str]:
        """Return the FP32 tensors among `find_input_dependents()`."""
        types = self.infer_element_types()
        return [name for name in self.find_input_dependents() if types.get(name) == FLOAT32]

    def to_model(self, *, weights: bool = True) -> onnx.ModelProto:
        """Return the sorted and pruned model. With `weights=False`, constants of rank 2 or more become inputs."""
        self.sort_and_prune_nodes()
        graph = helper.make_graph(self.nodes, "fpn", self.inputs, self.outputs)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="fpn-trt")
        for name, value in self.constants.items():  # Added last, because each ONNX helper copies its arguments.
            if weights or value.ndim < 2:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
            else:
                element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
                model.graph.input.append(make_value_info(name, value.shape, element_type))
        return model

    def serialize(self) -> bytes:
        return self.to_model().SerializeToString()


def make_empty_graph() -> Graph:
    return Graph(helper.make_model(helper.make_graph([], "", [], []), opset_imports=[helper.make_opsetid("", OPSET)]))
