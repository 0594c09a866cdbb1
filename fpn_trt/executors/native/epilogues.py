"""Match the elementwise nodes after a layer that its kernel's epilogue computes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto

from fpn_trt.executors.native.graph_index import GraphIndex
from fpn_trt.graph.ir import FLOAT16, FLOAT32, get_attribute
from fpn_trt.graph.passes.fold import compute_norm_affine
from fpn_trt.kernels.conv.params import Activation


class Epilogue(NamedTuple):
    """The nodes that end a subgraph, from the last to the first, and the name of their input."""

    source_name: str
    scale: float | None = None  # Of an INT8 result.
    relu: bool = False
    activation: Activation | None = None
    channel_shift: np.ndarray | float = 0.0
    channel_scale: np.ndarray | float = 1.0

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.scale is None else torch.int8


def match_epilogue(index: GraphIndex, name: str) -> Epilogue:
    """Return the ReLU and the quantization that produce the tensor `name`. Every kernel can compute those."""
    quantizer = index.get_fusible_producer(name, "QuantizeLinear", result=name)
    source_name = quantizer.input[0] if quantizer else name
    relu = index.get_fusible_producer(source_name, "Relu", result=name)
    return Epilogue(relu.input[0] if relu else source_name, quantizer and index.get_scale(quantizer), bool(relu))


# An operator type and its operands, a scalar constant, or "x" for the activation's input.
type Expression = tuple[str, *tuple[Expression, ...]] | float | str


def _list_gelu_forms(odd_function: Expression) -> list[Expression]:
    """Return `x * (1 + odd_function) / 2` in each order of multiplication."""
    gate = "Add", odd_function, 1.0
    return [("Mul", "x", ("Mul", gate, 0.5)), ("Mul", ("Mul", "x", gate), 0.5), ("Mul", ("Mul", "x", 0.5), gate)]


_CUBIC: Expression = "Add", "x", ("Mul", ("Pow", "x", 3.0), 0.044715)
_SHIFTED_RELU6: Expression = "Clip", ("Add", "x", 3.0), 0.0, 6.0
_HARD_SWISH = Activation("hard_swish", 1 / 6, 0.5)
# The activations that have no parameters, as PyTorch exports them and as models spell them out.
_EXPRESSIONS: dict[Activation, list[Expression]] = {
    Activation("silu"): [("Mul", "x", ("Sigmoid", "x"))],
    Activation("gelu"): _list_gelu_forms(("Erf", ("Div", "x", 2**0.5)))
    + _list_gelu_forms(("Erf", ("Mul", "x", 0.5**0.5))),
    Activation("gelu_tanh"): _list_gelu_forms(("Tanh", ("Mul", _CUBIC, (2 / math.pi) ** 0.5))),
    Activation("mish"): [("Mish", "x"), ("Mul", "x", ("Tanh", ("Softplus", "x")))],
    Activation("sigmoid"): [("Sigmoid", "x")],
    Activation("clip", 0.0, math.inf): [("Relu", "x")],
    _HARD_SWISH: [
        ("HardSwish", "x"),
        ("Div", ("Mul", "x", _SHIFTED_RELU6), 6.0),
        ("Mul", "x", ("Div", _SHIFTED_RELU6, 6.0)),
    ],
}


def _match_expression(index: GraphIndex, expression: Expression, name: str) -> Iterator[tuple[set[str], set[str]]]:
    """Yield the tensors that "x" stands for and the computed tensors, for each way that `name` matches `expression`."""
    node = index.producers.get(name)
    if node and node.op_type == "Cast" and get_attribute(node, "to") in (FLOAT16, FLOAT32):
        # The FP16 pass keeps a term such as GELU's cube in FP32, as the kernel does.
        for sources, computed in _match_expression(index, expression, node.input[0]):
            yield sources, computed | {name}
    elif isinstance(expression, str):
        yield {name}, set()
    elif not isinstance(expression, tuple):
        value = index.get_scalar(name)
        if value is not None and np.float16(value) == np.float16(expression):
            yield set(), set()
    elif node and (node.op_type, len(node.input)) == (expression[0], len(expression) - 1):
        for inputs in [node.input, node.input[::-1]] if node.op_type in ("Add", "Mul") else [node.input]:
            operands = (_match_expression(index, *pair) for pair in zip(expression[1:], inputs, strict=True))
            for matches in itertools.product(*operands):
                source_sets, computed_sets = zip(*matches, strict=True)
                yield set().union(*source_sets), {name}.union(*computed_sets)


def _get_parametric_activation(index: GraphIndex, node: NodeProto) -> Activation | None:
    if node.op_type == "LeakyRelu":
        return Activation("leaky_relu", get_attribute(node, "alpha", 0.01))
    if node.op_type == "HardSigmoid":
        return Activation("hard_sigmoid", get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5))
    if node.op_type == "Clip":
        low_name, high_name = [*node.input, "", ""][1:3]
        low = index.get_scalar(low_name) if low_name else -math.inf
        high = index.get_scalar(high_name) if high_name else math.inf
        return None if low is None or high is None else Activation("clip", low, high)
    return None


def _find_activation(index: GraphIndex, name: str) -> tuple[Activation, str] | None:
    """Return the activation that produces `name` and its input, unless another node reads a tensor that it fuses."""
    node = index.producers.get(name)
    if node and (parametric := _get_parametric_activation(index, node)):
        return (parametric, node.input[0]) if len(index.consumers[node.input[0]]) == 1 else None
    for activation, expressions in _EXPRESSIONS.items():
        for expression in expressions:
            for sources, computed in _match_expression(index, expression, name):
                consumers = [consumer for item in sources | computed - {name} for consumer in index.consumers[item]]
                if len(sources) == 1 and all(consumer and consumer.output[0] in computed for consumer in consumers):
                    return activation, sources.pop()
    return None


def match_activation(
    index: GraphIndex, epilogue: Epilogue, result: str, *, precedes_residual: bool = False
) -> tuple[Epilogue, str]:
    """Return `epilogue` with any activation before it, and the tensor that may then have several consumers.

    Before the call, that tensor is `result`.
    """
    name = epilogue.source_name
    is_fusible = epilogue.activation is None and (name == result or len(index.consumers[name]) == 1)
    if not is_fusible or not (match := _find_activation(index, name)):
        return epilogue, result
    activation, source_name = match
    activation = activation._replace(precedes_residual=precedes_residual)
    return epilogue._replace(source_name=source_name, activation=activation), source_name


def _get_channel_vector(index: GraphIndex, name: str, shape: list[int]) -> np.ndarray | None:
    """Return the constant `name` as a vector, if it varies only along the channels of a tensor of `shape`."""
    value = index.graph.constants.get(name)
    if value is None or not max(2, value.ndim) <= len(shape):
        return None
    channels = (*[1] * len(shape), *value.shape)[1 - len(shape)]
    return value.astype(np.float64).ravel() if channels == value.size and channels in (1, shape[1]) else None


def _get_affine(index: GraphIndex, node: NodeProto) -> tuple[str, np.ndarray | float, np.ndarray | float] | None:
    """Return the input, scale and shift of `node`, if it computes `input * scale + shift` for each channel."""
    if node.op_type == "BatchNormalization":
        graph = index.graph
        if get_attribute(node, "training_mode") or not all(name in graph.constants for name in node.input[1:]):
            return None
        statistics = (graph.fp32_biases.get(name, graph.constants[name]) for name in node.input[1:])
        return node.input[0], *compute_norm_affine(node, statistics)
    for source, operand in [node.input, node.input[::-1]] if node.op_type in ("Add", "Mul") else [node.input]:
        if (value := _get_channel_vector(index, operand, index.get_shape(source))) is not None:
            if node.op_type in ("Add", "Sub"):
                return source, 1.0, value if node.op_type == "Add" else -value
            if node.op_type == "Mul" or value.all():
                return source, value if node.op_type == "Mul" else 1 / value, 0.0
    return None


def match_channel_affine(index: GraphIndex, epilogue: Epilogue, result: str) -> Epilogue:
    """Return `epilogue` with the per-channel scales and shifts before it. Only `result` may have several consumers.

    The kernel applies the scale in FP32, in the FMA that adds the bias. In FP16 weights it could round or underflow.
    """
    op_types = "Add", "Sub", "Mul", "Div", "BatchNormalization"
    node = index.get_fusible_producer(epilogue.source_name, *op_types, result=result)
    if not node or not (affine := _get_affine(index, node)):
        return epilogue
    source_name, scale, shift = affine
    extended = epilogue._replace(
        source_name=source_name,
        channel_shift=epilogue.channel_scale * shift + epilogue.channel_shift,
        channel_scale=epilogue.channel_scale * scale,
    )
    return match_channel_affine(index, extended, result)
