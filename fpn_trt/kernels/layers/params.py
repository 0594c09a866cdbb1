"""Expressions and weights, in the form that the kernels take. This module does not import Triton."""

from typing import Literal, NamedTuple

from torch import Tensor

MAX_CHANNELS = 4096  # Of a layer norm and of a squeeze-excite.
WEIGHT_ALIGNMENT = 64  # Each dimension of a squeeze-excite's weights is zero-padded to a multiple of this.

type Operation = Literal[
    "operand", "scalar",
    "abs", "ceil", "cos", "erf", "exp", "floor", "log", "round", "sigmoid", "sin", "sqrt",
    "add", "div", "equal", "less", "max", "min", "mul", "sub",
    "where",
]  # fmt: skip


class Expression(NamedTuple):
    """FP32 arithmetic whose result is that of its last instruction. A comparison gives 0 or 1.

    An instruction is an `Operation` and its indices, as in "operand 0,scalar 0,mul 0 1". Those of "operand" and
    "scalar" are into those tuples, and all others are of earlier instructions. `instructions` is a compile-time
    constant, and a string because Triton 3.6 takes no tuple of strings. `scalars` is a run-time argument, so
    expressions that differ only in their numbers share a kernel.
    """

    instructions: str = "operand 0"
    scalars: tuple[float, ...] = ()


class OperandLayout(NamedTuple):
    """How an operand's channels map to the output's."""

    first_channel: int | None = None  # For a part of a concatenation, which is 0 outside its own channels.
    is_resized: bool = False  # Whether it is read through a nearest-neighbor resize to the output's size.


class SqueezeExciteParams(NamedTuple):
    """Computes `x * gate(activation(mean(x) @ weight + bias) @ second_weight + second_bias)`.

    With one layer, it computes `x * gate(mean(x) @ weight + bias)`. The biases are FP32.
    """

    weight: Tensor  # (channels, hidden_size)
    bias: Tensor
    hidden_size: int
    gate: Expression
    activation: Expression = Expression()
    second_weight: Tensor | None = None  # (hidden_size, channels)
    second_bias: Tensor | None = None
    out_multiplier: float = 1.0  # The reciprocal of an INT8 output's scale.
