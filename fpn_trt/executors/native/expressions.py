"""Translate ONNX's elementwise operators into an `Expression`.

A graph supplies only numbers, which are run-time arguments. Every operation's name comes from the table here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence

from onnx import NodeProto, helper

from fpn_trt.kernels.layers.params import Expression, Operation

# The index of an instruction, a scalar, or an operation and its arguments.
type Term = int | float | tuple[Operation, *tuple[Term, ...]]
MAX_EXPONENT = 8


def _apply(operation: Operation) -> Callable[..., Term]:
    return lambda *terms: (operation, *terms)


def _reduce(operation: Operation) -> Callable[..., Term]:
    return lambda *terms: functools.reduce(_apply(operation), terms)


def _clip(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else ("max", x, low)
    return x if high is None else ("min", x, high)


def _divide(x: Term, divisor: Term) -> Term:
    return ("mul", x, 1 / divisor) if isinstance(divisor, float) and divisor else ("div", x, divisor)


def _hard_sigmoid(x: Term, *, alpha: float = 0.2, beta: float = 0.5) -> Term:
    return _clip(("add", ("mul", x, float(alpha)), float(beta)), 0.0, 1.0)


def _leaky_relu(x: Term, slope: Term) -> Term:
    return "where", ("less", x, 0.0), ("mul", x, slope), x


def _softplus(x: Term) -> Term:
    return "add", ("max", x, 0.0), ("log", ("add", ("exp", ("mul", ("abs", x), -1.0)), 1.0))


def _tanh(x: Term) -> Term:
    return "sub", ("mul", ("sigmoid", ("mul", x, 2.0)), 2.0), 1.0


def _power(x: Term, exponent: float) -> Term:
    magnitude = ("sqrt", x) if abs(exponent) == 0.5 else _reduce("mul")(*[x] * int(abs(exponent)))
    return magnitude if exponent > 0 else ("div", 1.0, magnitude)


def is_supported_exponent(exponent: float) -> bool:
    return abs(exponent) in (0.5, *range(1, MAX_EXPONENT + 1))


def _less_or_equal(left: Term, right: Term) -> Term:
    return "max", ("less", left, right), ("equal", left, right)


# Each function takes the node's inputs, and as keyword-only parameters the attributes that affect its result.
TRANSLATIONS: dict[str, Callable[..., Term]] = {
    "Abs": _apply("abs"),
    "Add": _apply("add"),
    "And": _apply("min"),
    "Cast": lambda x: x,
    "Ceil": _apply("ceil"),
    "Clip": _clip,
    "Cos": _apply("cos"),
    "DequantizeLinear": lambda x, scale, _: ("mul", x, scale),
    "Div": _divide,
    "Elu": lambda x, *, alpha=1.0: ("where", ("less", x, 0.0), ("mul", ("sub", ("exp", x), 1.0), float(alpha)), x),
    "Equal": _apply("equal"),
    "Erf": _apply("erf"),
    "Exp": _apply("exp"),
    "Floor": _apply("floor"),
    "Greater": lambda left, right: ("less", right, left),
    "GreaterOrEqual": lambda left, right: _less_or_equal(right, left),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: ("mul", x, _hard_sigmoid(x, alpha=1 / 6)),
    "LeakyRelu": lambda x, *, alpha=0.01: _leaky_relu(x, float(alpha)),
    "Less": _apply("less"),
    "LessOrEqual": _less_or_equal,
    "Log": _apply("log"),
    "Max": _reduce("max"),
    "Min": _reduce("min"),
    "Mish": lambda x: ("mul", x, _tanh(_softplus(x))),
    "Mul": _apply("mul"),
    "Neg": lambda x: ("mul", x, -1.0),
    "Not": lambda x: ("sub", 1.0, x),
    "Or": _apply("max"),
    "Pow": _power,
    "PRelu": _leaky_relu,
    "QuantizeLinear": lambda x, scale, _: ("round", _clip(_divide(x, scale), -128.0, 127.0)),
    "Reciprocal": lambda x: ("div", 1.0, x),
    "Relu": lambda x: ("max", x, 0.0),
    "Sigmoid": _apply("sigmoid"),
    "Sign": lambda x: ("sub", ("less", 0.0, x), ("less", x, 0.0)),
    "Sin": _apply("sin"),
    "Softplus": _softplus,
    "Sqrt": _apply("sqrt"),
    "Sub": _apply("sub"),
    "Sum": _reduce("add"),
    "Tanh": _tanh,
    "Where": _apply("where"),
}


def translate_node(node: NodeProto, inputs: Sequence[Term | None]) -> Term:
    """Return the result of `node`, whose type is in `TRANSLATIONS`. `inputs` has None for an omitted input."""
    translate = TRANSLATIONS[node.op_type]
    names = inspect.getfullargspec(translate).kwonlyargs
    return translate(
        *inputs, **{item.name: helper.get_attribute_value(item) for item in node.attribute if item.name in names}
    )


class ExpressionBuilder:
    def __init__(self) -> None:
        self._instructions, self._scalars = list[str](), list[float]()

    def add_operand(self, index: int) -> int:
        return self._append("operand", index)

    def add_term(self, term: Term) -> int:
        """Append the instructions that compute `term`, and return the index of its result."""
        if isinstance(term, int):
            return term
        if isinstance(term, float):
            self._scalars.append(term)
            return self._append("scalar", len(self._scalars) - 1)
        return self._append(term[0], *map(self.add_term, term[1:]))

    def _append(self, operation: Operation, *indices: int) -> int:
        self._instructions.append(" ".join([operation, *map(str, indices)]))
        return len(self._instructions) - 1

    def build(self, result: int) -> Expression:
        """Return the expression whose value is that of the instruction at the index `result`."""
        return Expression(",".join(self._instructions[: result + 1]), tuple(self._scalars))
