"""Find the chains of elementwise nodes that one kernel computes, and translate each into an `Expression`."""

import functools
import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto

from fpn_trt.executors.native.expressions import (
    TRANSLATIONS,
    ExpressionBuilder,
    Term,
    is_supported_exponent,
    translate_node,
)
from fpn_trt.executors.native.graph_index import FLOAT_DTYPES, GraphIndex
from fpn_trt.executors.native.layer_steps import Operand
from fpn_trt.graph.ir import get_attribute
from fpn_trt.graph.passes.fold import compute_norm_affine
from fpn_trt.kernels.layers.params import Expression

MAX_NODES = 48  # With `MAX_PARTS`, it bounds a kernel's registers and its compile time.
MAX_PARTS = 8  # Of a concatenation.
_VIEW_OPS = "Slice", "Resize"
_SHARED_OPS = *_VIEW_OPS, "Cast", "DequantizeLinear"  # Cheaper to repeat in each consumer's kernel than to store.


class Chain(NamedTuple):
    expression: Expression
    operands: tuple[Operand, ...]
    op_types: frozenset[str]  # Of the nodes that it computes.


class ChainMatcher:
    def __init__(self, index: GraphIndex, device: torch.device) -> None:
        self._index, self._constants, self._device = index, index.graph.constants, device

    def match_chain(self, name: str, is_boundary: Callable[[str], object] = lambda _: False) -> Chain:
        """Return the longest chain that produces the tensor `name`. It has no nodes if that is not elementwise.

        The chain does not compute any other tensor for which `is_boundary` is true.
        """
        nodes = self._collect_nodes(name, is_boundary)
        builder, operands, terms = ExpressionBuilder(), list[Operand](), dict[str, Term]()

        def add_operand(operand: Operand) -> int:
            operands.append(operand)
            return builder.add_operand(len(operands) - 1)

        def add_constant(value: np.ndarray) -> Term:
            if value.size == 1:
                return float(value.item())
            pixels = value.reshape(*[1] * (4 - value.ndim), *value.shape).transpose(0, 2, 3, 1).astype(np.float32)
            return add_operand(Operand(torch.tensor(pixels, device=self._device).contiguous().permute(0, 3, 1, 2)))

        def get_term(item: str) -> Term:
            if item not in terms:
                terms[item] = (
                    add_constant(self._constants[item]) if item in self._constants else add_operand(Operand(item))
                )
            return terms[item]

        for node in nodes:
            if node.op_type in _VIEW_OPS:
                term: Term = add_operand(self.get_operand(node.output[0]))
            elif node.op_type == "Concat":
                parts = [add_operand(part) for part in self._get_parts(node)]
                term = functools.reduce(lambda total, part: builder.add_term(("add", total, part)), parts)
            elif node.op_type == "BatchNormalization":
                statistics = (self._index.graph.fp32_biases.get(item, self._constants[item]) for item in node.input[1:])
                scale, shift = (add_constant(value[:, None, None]) for value in compute_norm_affine(node, statistics))
                term = "add", ("mul", get_term(node.input[0]), scale), shift
            else:
                term = translate_node(node, [get_term(item) if item else None for item in node.input])
            terms[node.output[0]] = builder.add_term(term)
        result = get_term(name)
        return Chain(
            builder.build(builder.add_term(result)), tuple(operands), frozenset(node.op_type for node in nodes)
        )

    def _collect_nodes(self, name: str, is_boundary: Callable[[str], object]) -> list[NodeProto]:
        """Return the chain's nodes in topological order. Each is visited after all of its consumers."""
        index, nodes, fusible_consumers = self._index, list[NodeProto](), set[str]()
        pending, visited = [(0, name)], {name}
        while pending and len(nodes) < MAX_NODES:
            _, item = heapq.heappop(pending)
            if not (node := index.producers.get(item)) or not self._is_elementwise(node):
                continue
            is_private = all(other and other.output[0] in fusible_consumers for other in index.consumers[item])
            if item != name and (not (is_private or node.op_type in _SHARED_OPS) or is_boundary(item)):
                continue
            nodes.append(node)
            if node.op_type not in (*_VIEW_OPS, "Concat"):  # Those read their inputs from memory.
                fusible_consumers.add(item)
                for source in index.dependents.intersection(node.input) - visited:
                    heapq.heappush(pending, (-index.order.get(source, -1), source))
                visited.update(node.input)
        return nodes[::-1]

    def _is_elementwise(self, node: NodeProto) -> bool:
        index, output, constants = self._index, node.output[0], self._constants
        if node.op_type in _VIEW_OPS:
            return self.get_operand(output).source != output
        if node.domain or node.op_type not in (*TRANSLATIONS, "Concat", "BatchNormalization") or len(node.output) > 1:
            return False
        maps, rank = [item for item in node.input if item and item not in constants], len(index.get_shape(output))
        if not (maps and rank in (2, 4) and all(self._is_map(item, rank) for item in [*maps, output])):
            return False
        has_one_map = maps == node.input[:1]
        match node.op_type:
            case "Concat":
                return (
                    rank == 4 and get_attribute(node, "axis") in (1, -3) and len(node.input) == len(maps) <= MAX_PARTS
                )
            case "BatchNormalization":
                return rank == 4 and has_one_map and not get_attribute(node, "training_mode")
            case "QuantizeLinear" | "DequantizeLinear":
                return has_one_map and constants[node.input[1]].size == 1 and len(node.input) == 3
            case "Pow" if not has_one_map or constants[node.input[1]].size > 1:
                return False
            case "Pow" if not is_supported_exponent(constants[node.input[1]].item()):
                return False
            case "Cast":
                return index.get_dtype(output) in FLOAT_DTYPES
        return index.get_dtype(output) != torch.int8

    def _is_map(self, name: str, rank: int) -> bool:
        """Return whether the tensor `name` is on the device, with `rank` dimensions and a known channel count."""
        shape = self._index.get_shape(name)
        is_supported = self._index.get_dtype(name) is not None
        return is_supported and name in self._index.dependents and len(shape) == rank and shape[1] > 0

    def get_operand(self, name: str, *, allow_resize: bool = True) -> Operand:
        """Return the operand that reads the tensor `name` from the input of any resize and channel slice."""
        node = self._index.producers.get(name)
        if (
            not node
            or node.op_type not in _VIEW_OPS
            or not all(self._is_map(item, 4) for item in (name, node.input[0]))
        ):
            return Operand(name)
        source, parameters = node.input[0], [*node.input[1:], "", ""]
        channels, source_channels = (self._index.get_shape(item)[1] for item in (name, source))
        if node.op_type == "Slice":
            values = [self._constants[item].tolist() for item in parameters[:4] if item in self._constants]
            if len(values) == len(node.input) - 1 and values[2:] in ([[1]], [[1], [1]], [[-3]], [[-3], [1]]):
                start, stop, _ = slice(*values[0], *values[1]).indices(source_channels)
                return Operand(source, (start, stop))
        elif allow_resize and self._index.is_nearest_upsampling(node) and channels == source_channels:
            _, scales, sizes, *_ = parameters
            operand = self.get_operand(source, allow_resize=False)
            if scales in self._constants and self._constants[scales].tolist()[:2] == [1, 1]:
                height_factor, width_factor = map(int, self._constants[scales][2:])
                return operand._replace(resize=(height_factor, width_factor))
            if sizes in self._index.producers and sizes not in self._index.dependents:
                return operand._replace(resize=sizes)
        return Operand(name)

    def _get_parts(self, concat: NodeProto) -> list[Operand]:
        counts = [self._index.get_shape(name)[1] for name in concat.input]
        return [
            self.get_operand(name)._replace(first_channel=sum(counts[:position]))
            for position, name in enumerate(concat.input)
        ]
