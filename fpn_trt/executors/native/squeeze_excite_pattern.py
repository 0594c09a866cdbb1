"""Match squeeze-excite: a map times a gate that one or two layers compute from the mean of each of its channels."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from fpn_trt.executors.native.chains import ChainMatcher
from fpn_trt.executors.native.graph_index import GraphIndex
from fpn_trt.executors.native.layer_steps import SqueezeExcite
from fpn_trt.graph.ir import get_attribute
from fpn_trt.graph.passes.insert_qdq import is_linear, quantize_weight
from fpn_trt.kernels.layers.params import MAX_CHANNELS, WEIGHT_ALIGNMENT, Expression, SqueezeExciteParams


class _Layer(NamedTuple):
    node: NodeProto
    activation: Expression


class SqueezeExciteMatcher:
    def __init__(self, index: GraphIndex, chains: ChainMatcher, device: torch.device) -> None:
        self._index, self._chains, self._device = index, chains, device

    def match_step(self, name: str, dtype: torch.dtype) -> SqueezeExcite | None:
        """Return the step that produces the tensor `name`, if that is a gated map or its quantization."""
        quantizer = self._index.get_fusible_producer(name, "QuantizeLinear", result=name)
        multiply = self._index.get_fusible_producer(quantizer.input[0] if quantizer else name, "Mul", result=name)
        out_multiplier = 1 / self._index.get_scale(quantizer) if quantizer else 1.0
        for source, gate in [multiply.input, multiply.input[::-1]] if multiply else []:
            source, expand = self._index.skip_casts(source), self._index.find_producer(gate, "Expand")
            shape, gate = self._index.get_shape(source), expand.input[0] if expand else gate
            if len(shape) != 4 or shape[1] > MAX_CHANNELS or self._index.get_shape(gate)[1:] != [shape[1], 1, 1]:
                continue
            if not (last := self._match_layer(gate)):
                continue
            first = last if self._is_mean(last.node.input[0], source) else self._match_layer(last.node.input[0])
            if first and self._is_mean(first.node.input[0], source):
                params = self._make_params(first, None if first is last else last)
                return SqueezeExcite(params._replace(out_multiplier=out_multiplier), (source,), (name,), dtype)
        return None

    def _skip_reshapes(self, name: str) -> str:
        """Return the tensor from which `name` differs only by dimensions of size 1 after its channels."""
        node = self._index.find_producer(name, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
        shapes = [self._index.get_shape(item)[1:] for item in (name, node.input[0])] if node else []
        if node and all(shape and shape[0] == shapes[0][0] > 0 and set(shape[1:]) <= {1} for shape in shapes):
            return self._skip_reshapes(node.input[0])
        return name

    def _match_layer(self, name: str) -> _Layer | None:
        """Match a linear layer on one vector for each image, and the function of its result that produces `name`."""
        index, chain = self._index, self._chains.match_chain(self._skip_reshapes(name))
        (source, *view), *others = chain.operands
        if others or not isinstance(source, str) or view != [None] * len(view):
            return None
        node = index.find_producer(self._skip_reshapes(source), "Conv", "Gemm")
        if not node or not all(item in index.graph.constants for item in [index.get_weight(node)[0], *node.input[2:]]):
            return None
        weight = index.graph.constants[index.get_weight(node)[0]]
        if node.op_type == "Gemm":
            is_supported = is_linear(node) and all(index.graph.constants[bias].ndim == 1 for bias in node.input[2:])
        else:
            is_dense = get_attribute(node, "group", 1) == 1 and not any(get_attribute(node, "pads", []))
            is_supported = is_dense and weight.shape[2:] == (1, 1)
        return _Layer(node, chain.expression) if is_supported else None

    def _is_mean(self, name: str, source: str) -> bool:
        """Return whether the tensor `name` is the mean of each channel of `source`. The kernel never quantizes it."""
        stored, scale = self._index.get_stored_tensor(self._index.skip_casts(name))
        quantizer = self._index.find_producer(stored, "QuantizeLinear") if scale else None
        mean = self._skip_reshapes(quantizer.input[0] if quantizer else name)
        return self._index.get_mean_input(mean, {2, 3}, require_keepdims=False) == source

    def _make_params(self, first: _Layer, second: _Layer | None) -> SqueezeExciteParams:
        weight, bias, hidden_size = self._upload_layer(first.node)
        if second is None:
            return SqueezeExciteParams(weight, bias, hidden_size, gate=first.activation)
        second_weight, second_bias, _ = self._upload_layer(second.node)
        return SqueezeExciteParams(
            weight, bias, hidden_size, second.activation, first.activation, second_weight, second_bias
        )

    def _upload_layer(self, node: NodeProto) -> tuple[Tensor, Tensor, int]:
        """Return the padded (inputs, outputs) weight of `node`, its padded bias, and its output count."""
        graph, (name, scales) = self._index.graph, self._index.get_weight(node)
        weight = graph.constants[name].reshape(len(graph.constants[name]), -1)
        if scales is not None:  # An INT8 layer's bias may compensate for the rounding of its weight.
            weight = (quantize_weight(weight.astype(np.float32), scales) * scales[:, None]).astype(weight.dtype)
        bias = np.zeros(len(weight), np.float32)
        if node.input[2:]:
            bias[:] = graph.fp32_biases.get(node.input[2], graph.constants[node.input[2]])
        return self._upload_padded(weight.T), self._upload_padded(bias), len(weight)

    def _upload_padded(self, value: np.ndarray) -> Tensor:
        padded = np.pad(value, [(0, -size % WEIGHT_ALIGNMENT) for size in value.shape])
        return torch.tensor(padded, device=self._device).contiguous()
