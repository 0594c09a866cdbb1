"""ONNX operators as torch functions, for constant folding and for layers that have no Triton kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from fpn_trt.errors import ModelError
from fpn_trt.graph.torch_layers import LAYER_FACTORIES, linear, require_supported
from fpn_trt.utils.arithmetic import ceil_div

Operator = Callable[..., Sequence[Tensor]]
# For each operator, the indices of the inputs that are read as Python numbers and so stay on the host.
HOST_INPUTS = {
    **dict.fromkeys(["Reshape", "Expand", "Squeeze", "Unsqueeze", "Tile", "Split", "CumSum"], (1,)),
    **dict.fromkeys(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"], (1,)),
    **{"Resize": (1, 2, 3), "Slice": (1, 2, 3, 4), "Pad": (1, 2, 3), "Clip": (1, 2)},
}
# Operators whose output may alias their input.
VIEW_OPS = {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"}
VIEW_OPS |= {"Expand", "Max", "Min", "Sum", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"}


class UnsupportedError(ModelError):
    """An operator, or one of its attribute values, has no torch implementation."""


def get_torch_operator(node: NodeProto) -> Operator:
    """Return a function that maps the inputs of `node`, with None for an omitted one, to its outputs."""
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
    if node.op_type == "Split":
        attributes.setdefault("num_outputs", len(node.output))
    try:
        require_supported(not node.domain and attributes.pop("auto_pad", "NOTSET") == "NOTSET")
        function = _FUNCTIONS.get(node.op_type) or _FACTORIES[node.op_type](**attributes)
    except (KeyError, NotImplementedError, TypeError):
        raise UnsupportedError(f"the native backend has no {node.op_type} operator for node {node.name}") from None

    def run(*inputs: Tensor | None) -> Sequence[Tensor]:
        result = function(*inputs)
        return (result,) if isinstance(result, Tensor) else result

    return run


def to_torch_dtype(element_type: int) -> torch.dtype:
    return torch.from_numpy(np.empty(0, helper.tensor_dtype_to_np_dtype(element_type))).dtype


def _make_pad(mode: str = "constant") -> Callable[..., Tensor]:
    mode = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}[mode]

    def run(x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
        before, after = pads.view(2, -1).tolist()
        selected_axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in axes.tolist()]
        pairs = dict(zip(selected_axes, zip(before, after, strict=True), strict=True))
        torch_pads = [count for axis in reversed(range(x.ndim)) for count in pairs.get(axis, (0, 0))]
        if mode != "constant":
            return functional.pad(x, torch_pads[: 2 * (x.ndim - 2)], mode)
        return functional.pad(x, torch_pads, value=0 if value is None else value.item())

    return run


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = index if axes is None else int(axes[index]) % x.ndim, 1 if steps is None else int(steps[index])
        indices = range(x.shape[axis])[start:end:step]
        forward_slice = slice(min(indices, default=0), max(indices, default=-1) + 1, abs(step))
        x = x[(*[slice(None)] * axis, forward_slice)]
        x = x.flip(axis) if step < 0 else x
    return x


def _make_gather(axis: int = 0) -> Callable[[Tensor, Tensor], Tensor]:
    def run(x: Tensor, indices: Tensor) -> Tensor:
        gathered = x.index_select(axis, indices.flatten() % x.shape[axis])
        return gathered.view((*x.shape[: axis % x.ndim], *indices.shape, *x.shape[axis % x.ndim + 1 :]))

    return run


def _make_gather_nd(batch_dims: int = 0) -> Callable[[Tensor, Tensor], Tensor]:
    require_supported(batch_dims == 0)
    return lambda x, indices: x[indices.unbind(-1)]


def _make_scatter_nd(reduction: str = "none") -> Callable[..., Tensor]:
    require_supported(reduction == "none")
    return lambda x, indices, values: x.index_put(indices.unbind(-1), values)


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in axes.flatten().tolist()), x)


def _make_reshape(allowzero: int = 0) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, shape: x.reshape(
        [dim if dim or allowzero else x.shape[axis] for axis, dim in enumerate(shape.tolist())]
    )


def _make_split(num_outputs: int, axis: int = 0) -> Callable[..., Sequence[Tensor]]:
    return lambda x, sizes=None: x.split(
        ceil_div(x.shape[axis], num_outputs) if sizes is None else sizes.tolist(), axis
    )


def _make_reduction_factory(function: Callable[..., Tensor]) -> Callable[..., Callable[..., Tensor]]:
    def make_reduction(keepdims: int = 1, noop_with_empty_axes: int = 0) -> Callable[..., Tensor]:
        def run(x: Tensor, axes: Tensor | None = None) -> Tensor:
            selected_axes = [] if axes is None else axes.flatten().tolist()
            if not selected_axes and noop_with_empty_axes:
                return x
            return function(x, dim=selected_axes or list(range(x.ndim)), keepdim=bool(keepdims))

        return run

    return make_reduction


def _broadcast_scale(axis: int, scale: Tensor, rank: int) -> Tensor:
    return scale.view([-1 if index == axis % rank else 1 for index in range(rank)]) if scale.ndim else scale


def _make_quantize(axis: int = 1) -> Callable[..., Tensor]:
    """Return a symmetric quantization function. `insert_qdq` writes only zero points of 0."""
    return lambda x, scale, _: (
        (x.float() / _broadcast_scale(axis, scale, x.ndim)).round_().clamp_(-128, 127).to(torch.int8)
    )


def _make_constant(**value: Any) -> Callable[[], Tensor]:
    ((attribute_name, content),) = value.items()
    require_supported(attribute_name.startswith(("value_int", "value_float")))
    return lambda: torch.tensor(content, dtype=torch.int64 if "int" in attribute_name else torch.float32)


def _make_constant_of_shape(value: Any = None) -> Callable[[Tensor], Tensor]:
    fill_value = (
        torch.zeros((), dtype=torch.float32)
        if value is None
        else torch.tensor(numpy_helper.to_array(value)).reshape(())
    )
    return lambda shape: fill_value.expand(shape.tolist()).clone()


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clone() if low is high is None else x.clamp(*(None if end is None else end.item() for end in (low, high)))


_SAME_NAME_OPS = ["Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Relu"]
_SAME_NAME_OPS += ["Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where", "Greater", "Less", "IsNaN"]
# Operators that need no attributes.
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME_OPS} | {
    "And": torch.logical_and,
    "CastLike": lambda x, other: x.to(other.dtype),
    "Clip": _clip,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LessOrEqual": torch.le,
    "MatMul": lambda a, b: linear(a, b.T) if b.ndim == 2 else a @ b,
    "Max": lambda *tensors: functools.reduce(torch.maximum, tensors),
    "Min": lambda *tensors: functools.reduce(torch.minimum, tensors),
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Range": lambda start, stop, step: torch.arange(start.item(), stop.item(), step.item(), dtype=start.dtype),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Softplus": functional.softplus,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.flatten().tolist()),
    "Sum": lambda *tensors: functools.reduce(torch.add, tensors),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Unsqueeze": _unsqueeze,
}
# Each factory takes the node's attributes as keyword arguments, and returns the function.
_FACTORIES: dict[str, Callable[..., Callable[..., Any]]] = {
    **LAYER_FACTORIES,
    "Cast": lambda to, **_: functools.partial(Tensor.to, dtype=to_torch_dtype(to)),
    "Concat": lambda axis: lambda *tensors: torch.cat(tensors, axis),
    "Constant": _make_constant,
    "ConstantOfShape": _make_constant_of_shape,
    "DequantizeLinear": lambda axis=1: lambda x, scale, _: x.to(scale.dtype) * _broadcast_scale(axis, scale, x.ndim),
    "Einsum": lambda equation: functools.partial(torch.einsum, equation),
    "Elu": lambda alpha=1.0: lambda x: functional.elu(x, alpha),
    "Flatten": lambda axis=1: lambda x: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _make_gather,
    "GatherND": _make_gather_nd,
    "HardSigmoid": lambda alpha=0.2, beta=0.5: lambda x: (x * alpha).add_(beta).clamp_(0, 1),
    "LeakyRelu": lambda alpha=0.01: lambda x: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda axis=-1: lambda x: x.log_softmax(axis),
    "Mod": lambda fmod=0: torch.fmod if fmod else torch.remainder,
    "Pad": _make_pad,
    "QuantizeLinear": _make_quantize,
    "ReduceL2": _make_reduction_factory(torch.linalg.vector_norm),
    "ReduceMax": _make_reduction_factory(torch.amax),
    "ReduceMean": _make_reduction_factory(torch.mean),
    "ReduceMin": _make_reduction_factory(torch.amin),
    "ReduceSum": _make_reduction_factory(torch.sum),
    "Reshape": _make_reshape,
    "ScatterND": _make_scatter_nd,
    "Shape": lambda start=0, end=None: lambda x: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Softmax": lambda axis=-1: lambda x: x.softmax(axis),
    "Split": _make_split,
    "Transpose": lambda perm=None: lambda x: x.permute(perm or list(reversed(range(x.ndim)))),
}
