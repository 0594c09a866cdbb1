"""Match the layers that are not convolutions: layer norm, squeeze-excite, pooling and elementwise chains."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto

from fpn_trt.executors.native import layer_steps
from fpn_trt.executors.native.chains import ChainMatcher
from fpn_trt.executors.native.conv_patterns import MIN_CHANNELS
from fpn_trt.executors.native.epilogues import Epilogue, match_channel_affine
from fpn_trt.executors.native.expressions import TRANSLATIONS
from fpn_trt.executors.native.graph_index import FLOAT_DTYPES
from fpn_trt.executors.native.patterns import Matcher
from fpn_trt.executors.native.squeeze_excite_pattern import SqueezeExciteMatcher
from fpn_trt.executors.native.steps import Conversion, Step
from fpn_trt.graph.ir import Graph, get_attribute
from fpn_trt.graph.passes.channel_slices import normalize_channel_slices
from fpn_trt.graph.passes.channels_first import TO_NCHW, TO_NHWC, convert_to_channels_first
from fpn_trt.graph.passes.patchify import split_patch_embeddings
from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.layers.params import MAX_CHANNELS

MAX_POOL_WIDTH = 16  # The kernel unrolls one row of the window.
# A chain of only these is one `Conversion` or torch operator, which needs no new kernel to be compiled.
_TRIVIAL_OPS = {"Cast", "DequantizeLinear", "QuantizeLinear", "Relu"}


class _Norm(NamedTuple):
    source_name: str
    epsilon: float
    scale: np.ndarray | float = 1.0
    bias: np.ndarray | float = 0.0


class LayerMatcher(Matcher):
    """Matches a convolution with all that it can fuse, and otherwise one of the other layers."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        """Modifies `graph`, so that more of its layers match."""
        split_patch_embeddings(graph, MIN_CHANNELS)
        normalize_channel_slices(graph)
        convert_to_channels_first(graph, TRANSLATIONS)
        super().__init__(graph, device)
        self._chains = ChainMatcher(self._index, device)
        self._squeeze_excite = SqueezeExciteMatcher(self._index, self._chains, device)
        self._has_fp16_tensors = any(map(self._index.is_fp16, self._index.dependents))

    def match_step(self, name: str) -> Step | None:
        if not self._has_fp16_tensors:  # An FP32 graph's convolutions are torch's, so compiling gains it little.
            return super().match_step(name)
        return self._match_layer(name) or self._match_chain(name) or super().match_step(name)

    def _match_layer(self, name: str) -> Step | None:
        """Return the step that produces the tensor `name`, unless that is only elementwise."""
        step = super().match_step(name)
        if step and not (isinstance(step, Conversion) and step.stride == 1):
            return step
        node, dtype = self._index.producers.get(name), self._index.get_dtype(name)
        if not (node and dtype) or len(self._index.get_shape(name)) != 4:
            return None
        if node.op_type == "SpaceToDepth":
            return layer_steps.SpaceToDepth((node.input[0],), (name,), get_attribute(node, "blocksize"))
        return (
            self._match_pooling(node)
            or self._match_layer_norm(name, dtype)
            or self._squeeze_excite.match_step(name, dtype)
        )

    def _match_chain(self, name: str) -> layer_steps.Elementwise | None:
        index = self._index
        shape, dtype = index.get_shape(name), index.get_dtype(name)
        if len(shape) != 4 or dtype not in (*FLOAT_DTYPES, torch.int8):
            return None
        chain = self._chains.match_chain(name, self._match_layer)
        if chain.op_types <= _TRIVIAL_OPS:
            return None
        # A slice is a view, which only a convolution needs as a copy.
        if chain.op_types == {"Slice"} and not any(node and node.op_type == "Conv" for node in index.consumers[name]):
            return None
        return layer_steps.Elementwise(chain.expression, chain.operands, (name,), shape[1], dtype)

    def _match_pooling(self, node: NodeProto) -> layer_steps.Pooling | None:
        if (
            node.op_type not in ("MaxPool", "AveragePool")
            or len(node.output) > 1
            or not self._index.is_fp16(node.output[0])
        ):
            return None
        (kernel_h, kernel_w), pads = get_attribute(node, "kernel_shape"), get_attribute(node, "pads", [0] * 4)
        strides, dilations = ({*get_attribute(node, key, [1])} for key in ("strides", "dilations"))
        has_explicit_pads = get_attribute(node, "auto_pad", b"NOTSET") == b"NOTSET" and pads[:2] == pads[2:]
        if len(strides) > 1 or dilations != {1} or kernel_w > MAX_POOL_WIDTH or not has_explicit_pads:
            return None
        return layer_steps.Pooling(
            self._chains.get_operand(node.input[0], allow_resize=False), (node.output[0],),
            ConvGeometry(kernel_h, kernel_w, strides.pop(), 1, *pads), is_max=node.op_type == "MaxPool",
            count_padding=bool(get_attribute(node, "count_include_pad")),
            ceil_mode=bool(get_attribute(node, "ceil_mode")),
        )  # fmt: skip

    def _match_layer_norm(self, name: str, dtype: torch.dtype) -> layer_steps.LayerNorm | None:
        affine = match_channel_affine(self._index, Epilogue(name), name)
        norm = self._match_transposed_norm(affine.source_name) or self._match_decomposed_norm(affine.source_name)
        if not norm or not 0 < (channels := self._index.get_shape(name)[1]) <= MAX_CHANNELS:
            return None
        bias_scale = np.zeros((2, channels), np.float32)
        bias_scale[0] = norm.bias * affine.channel_scale + affine.channel_shift
        bias_scale[1] = norm.scale * affine.channel_scale
        on_device = torch.tensor(bias_scale, device=self._device)
        return layer_steps.LayerNorm(
            on_device, (self._index.skip_casts(norm.source_name),), (name,), norm.epsilon, dtype
        )

    def _match_transposed_norm(self, name: str) -> _Norm | None:
        index, graph = self._index, self._index.graph
        outer = index.find_producer(name, "Transpose")
        norm = outer and index.find_producer(outer.input[0], "LayerNormalization")
        inner = norm and index.find_producer(norm.input[0], "Transpose")
        if not (outer and norm and inner) or get_attribute(norm, "axis", -1) not in (-1, 3):
            return None
        if [get_attribute(node, "perm") for node in (inner, outer)] != [TO_NHWC, TO_NCHW]:
            return None
        if not all(item in graph.constants for item in norm.input[1:]):
            return None
        scale_and_bias = (graph.fp32_biases.get(item, graph.constants[item]).ravel() for item in norm.input[1:])
        return _Norm(inner.input[0], get_attribute(norm, "epsilon", 1e-5), *scale_and_bias)

    def _match_decomposed_norm(self, name: str) -> _Norm | None:
        """Match `(x - mean) / sqrt(variance + epsilon)`, or a product with the reciprocal of that root."""
        index = self._index
        if not (quotient := index.find_producer(name, "Div", "Mul")):
            return None
        numerator, root = quotient.input
        if quotient.op_type == "Mul":
            reciprocal = index.find_producer(root, "Reciprocal")
            root = reciprocal.input[0] if reciprocal else ""
        sqrt = index.find_producer(root, "Sqrt")
        add = sqrt and index.find_producer(sqrt.input[0], "Add")
        square = add and index.find_producer(index.get_mean_input(add.input[0], {1}), "Pow", "Mul")
        if not (add and square) or (epsilon := index.get_scalar(add.input[1])) is None:
            return None
        if square.op_type == "Pow" and index.get_scalar(square.input[1]) != 2:
            return None
        centered = [numerator, *square.input[: 1 if square.op_type == "Pow" else 2]]
        source_name, *others = set(map(self._get_centered_input, centered))
        return _Norm(source_name, epsilon) if source_name and not others else None

    def _get_centered_input(self, name: str) -> str:
        """Return the `x` for which the tensor `name` is `x` minus its mean over the channels, or an empty string."""
        subtract = self._index.find_producer(name, "Sub")
        source_name = self._index.skip_casts(subtract.input[0]) if subtract else ""
        return source_name if subtract and self._index.get_mean_input(subtract.input[1], {1}) == source_name else ""
