"""Match a convolution or a linear layer with its epilogue, and arrange its weights for its kernel."""

import math

import numpy as np
import torch
from onnx import NodeProto, helper
from torch import Tensor

from fpn_trt.executors.native import steps
from fpn_trt.executors.native.epilogues import Epilogue, match_activation, match_channel_affine
from fpn_trt.executors.native.graph_index import GraphIndex
from fpn_trt.graph.ir import get_attribute
from fpn_trt.graph.passes.insert_qdq import is_linear
from fpn_trt.kernels.conv.params import MAX_TAPS, POINTWISE, ConvGeometry, ConvParams
from fpn_trt.kernels.conv.variant_params import (
    CHANNEL_ALIGNMENT,
    MAX_DEPTHWISE_KERNEL_W,
    DepthwiseParams,
    GroupConvParams,
    TransposedConvParams,
    VariantParams,
)
from fpn_trt.utils.arithmetic import ceil_div

MIN_CHANNELS = 8  # With fewer, most of a tile would be padding.


class ConvMatcher:
    def __init__(self, index: GraphIndex, device: torch.device) -> None:
        """Remove from the graph of `index` each flatten whose consumers are linear layers that become kernels."""
        self._index, self._device = index, device
        self._weights: dict[str, Tensor] = {}
        self._flattened: dict[str, int] = {}  # The channels of the map that a linear layer reads.
        for node in index.graph.find_nodes("Reshape", "Flatten"):
            self._drop_flatten(node)
        index.graph.sort_and_prune_nodes()
        index.index_nodes()

    def match_step(self, name: str, epilogue: Epilogue) -> steps.Step | None:
        """Return the step that produces the tensor `name`, which ends with `epilogue`, if it is a convolution."""
        index = self._index
        epilogue, result = match_activation(index, epilogue, name)
        if step := self._match_layer(name, epilogue, result):
            return step
        if not (add := index.get_fusible_producer(epilogue.source_name, "Add", result=result)):
            return None
        terms = sorted(add.input, key=lambda term: -index.order.get(term, -1))
        for term, other in terms, terms[::-1]:
            branch, result = match_activation(index, epilogue._replace(source_name=term), "", precedes_residual=True)
            if (addend := self._match_residual(other, term)) and (
                step := self._match_layer(name, branch, result, addend)
            ):
                return step
        return None

    def _match_layer(
        self, name: str, epilogue: Epilogue, result: str, addend: tuple[str, float | None, bool] | None = None
    ) -> steps.Step | None:
        """Match the layer before `epilogue`. Only the tensor `result` may have several consumers."""
        epilogue = match_channel_affine(self._index, epilogue, result)
        op_types = "Conv", "ConvTranspose", "DeformConv", "Gemm"
        if (node := self._index.get_fusible_producer(epilogue.source_name, *op_types, result=result)) is None:
            return None
        if node.op_type == "DeformConv":
            return None if addend else self._match_deformable(node, name, epilogue)
        source, _ = self._index.get_stored_tensor(node.input[0])
        if not (geometry := self.get_dense_geometry(node)):
            params = None if addend else self._make_variant_params(node, epilogue)
            return steps.ConvolutionVariant(params, (source,), (name,)) if params else None
        if addend and node.op_type == "Gemm":
            return None
        residual, residual_scale, upsample = addend or (None, None, False)
        layer = self.make_params(node, geometry, epilogue, residual_scale)
        return steps.Convolution((layer,), (source,), (name,), node.op_type == "Gemm", residual, upsample)

    def _match_deformable(self, node: NodeProto, name: str, epilogue: Epilogue) -> steps.DeformableConvolution | None:
        source, weight, offsets, bias, mask = [*node.input, "", ""][:5]
        # The same layer without its offsets and mask, with the inputs of a Conv.
        conv = helper.make_node("Conv", [source, weight, *filter(None, [bias])], node.output, node.name)
        conv.attribute.extend(node.attribute)
        inputs = source, offsets, *filter(None, [mask])
        if not (geometry := self._get_geometry(conv)) or not self._index.dependents.issuperset(inputs):
            return None
        group_count, offset_group_count = (get_attribute(node, key, 1) for key in ("group", "offset_group"))
        out_channels, group_size, *_ = self._get_weight_shape(conv)
        params, samples = self.make_params(conv, POINTWISE, epilogue), (f"{name}/samples",)
        product: steps.Step = steps.Convolution((params,), samples, (name,))
        if group_count > 1:
            if out_channels % CHANNEL_ALIGNMENT or group_count * group_size % CHANNEL_ALIGNMENT:
                return None
            product = steps.ConvolutionVariant(GroupConvParams.from_conv(params, group_count), samples, (name,))
        return steps.DeformableConvolution(product, inputs, geometry, group_count, offset_group_count)

    def _make_variant_params(self, node: NodeProto, epilogue: Epilogue) -> VariantParams | None:
        """Return the parameters of `node`, if the depthwise, group or transposed convolution kernel can run it."""
        if node.op_type == "Gemm" or not (geometry := self._get_geometry(node)):
            return None
        group_count, shape = get_attribute(node, "group", 1), self._get_weight_shape(node)
        if node.op_type == "ConvTranspose":
            tap_count = ceil_div(geometry.kernel_h, geometry.stride) * ceil_div(geometry.kernel_w, geometry.stride)
            is_supported = group_count == geometry.dilation == 1 and not get_attribute(node, "output_shape")
            if not is_supported or tap_count > MAX_TAPS or shape[0] < MIN_CHANNELS:
                return None
            output_padding = tuple(get_attribute(node, "output_padding", [0, 0]))
            return TransposedConvParams.from_conv(self.make_params(node, geometry, epilogue), output_padding)
        if group_count == 1 or shape[0] % CHANNEL_ALIGNMENT or shape[1] * group_count % CHANNEL_ALIGNMENT:
            return None
        if shape[:2] == (group_count, 1) and geometry.kernel_w <= MAX_DEPTHWISE_KERNEL_W:
            return DepthwiseParams.from_conv(self.make_params(node, geometry, epilogue))
        if geometry.tap_count > MAX_TAPS:
            return None
        return GroupConvParams.from_conv(self.make_params(node, geometry, epilogue), group_count)

    def _get_weight_shape(self, node: NodeProto) -> tuple[int, ...]:
        """Return the shape of the weight of `node`, or () unless it is an FP16 or INT8 layer with constant weights."""
        (name, scales), (_, input_scale) = self._index.get_weight(node), self._index.get_stored_tensor(node.input[0])
        constants = self._index.graph.constants
        has_constant_bias = all(bias in constants and constants[bias].ndim == 1 for bias in node.input[2:])
        is_supported = self._index.is_fp16(node.output[0]) and (scales is None) == (input_scale is None)
        return constants[name].shape if is_supported and has_constant_bias and name in constants else ()

    def _get_geometry(self, node: NodeProto) -> ConvGeometry | None:
        """Return the geometry of `node`, if its weights are supported and both axes have one stride and dilation."""
        shape = self._get_weight_shape(node)
        if node.op_type == "Gemm":
            return POINTWISE if shape and is_linear(node) else None
        strides, dilations = ({*get_attribute(node, key, [1])} for key in ("strides", "dilations"))
        has_explicit_pads = get_attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
        if len(shape) != 4 or len(strides) > 1 or len(dilations) > 1 or not has_explicit_pads:
            return None
        return ConvGeometry(shape[2], shape[3], *strides, *dilations, *get_attribute(node, "pads", [0] * 4))

    def get_dense_geometry(self, node: NodeProto) -> ConvGeometry | None:
        """Return the geometry of the layer `node`, if the dense convolution kernel can run it."""
        geometry = self._get_geometry(node)
        is_dense = node.op_type != "ConvTranspose" and get_attribute(node, "group", 1) == 1
        if not (geometry and is_dense) or geometry.tap_count > MAX_TAPS:
            return None
        return geometry if self._get_weight_shape(node)[1] >= MIN_CHANNELS else None

    def _upload_weight(self, node: NodeProto) -> Tensor:
        """Return the FP16 or INT8 weight of `node` with its input channels last, flattened to two dimensions."""
        name, scales = self._index.get_weight(node)
        if (
            cache_key := f"{name} {node.op_type} {scales is None} {self._flattened.get(node.name)}"
        ) not in self._weights:
            weight = torch.tensor(self._index.graph.constants[name], device=self._device)
            weight = weight.transpose(0, 1) if node.op_type == "ConvTranspose" else weight
            if scales is not None:
                channel_scales = torch.tensor(scales, dtype=torch.float32, device=self._device)
                quantized = (weight.flatten(1).float() / channel_scales[:, None]).round().clamp(-128, 127)
                weight = quantized.char().view_as(weight)
            by_channel = weight.reshape(len(weight), self._flattened.get(node.name, weight.shape[1]), -1)
            self._weights[cache_key] = by_channel.transpose(1, 2).flatten(1).contiguous()
        return self._weights[cache_key]

    def make_params(
        self, node: NodeProto, geometry: ConvGeometry, epilogue: Epilogue, residual_scale: float | None = None
    ) -> ConvParams:
        """Return the parameters of `node` and `epilogue`. `residual_scale` is the scale of an INT8 residual."""
        weight, (_, scales), out_scale = self._upload_weight(node), self._index.get_weight(node), epilogue.scale or 1.0
        bias_scale = np.zeros((2, len(weight)), np.float64)
        if node.input[2:]:
            bias_scale[0] = self._index.graph.fp32_biases.get(node.input[2], self._index.graph.constants[node.input[2]])
        input_scale = self._index.get_stored_tensor(node.input[0])[1] or 1
        bias_scale[1] = 1 if scales is None else scales.astype(np.float64) * input_scale
        bias_scale *= epilogue.channel_scale
        bias_scale[0] += epilogue.channel_shift
        # An activation needs its input in real units, so it converts to the output's units itself.
        activation = epilogue.activation and epilogue.activation._replace(out_multiplier=1 / out_scale)
        accumulator_unit = 1.0 if activation else out_scale
        residual_unit = out_scale if activation and activation.precedes_residual else accumulator_unit
        return ConvParams(
            weight, torch.tensor(bias_scale / accumulator_unit, dtype=torch.float32, device=self._device), geometry,
            epilogue.relu, epilogue.dtype, (residual_scale or 1.0) / residual_unit, activation,
            has_channel_scale=bool(np.any(epilogue.channel_scale != 1)),
        )  # fmt: skip

    def _drop_flatten(self, flatten: NodeProto) -> None:
        layers, (_, *shape) = self._index.consumers[flatten.output[0]], self._index.get_shape(flatten.input[0]) or [0]
        while len(layers) == 1 and layers[0] and layers[0].op_type in ("QuantizeLinear", "DequantizeLinear"):
            layers = self._index.consumers[layers[0].output[0]]
        linear = [layer for layer in layers if layer and layer.op_type == "Gemm" and self.get_dense_geometry(layer)]
        widths = {self._index.graph.constants[self._index.get_weight(layer)[0]].shape[1] for layer in linear}
        if len(shape) == 3 and len(linear) == len(layers) and widths == {math.prod(shape)}:
            self._flattened |= {layer.name: shape[0] for layer in linear}
            self._index.graph.nodes.remove(flatten)
            self._index.graph.rename_tensors({flatten.output[0]: flatten.input[0]})

    def _match_residual(self, name: str, other: str) -> tuple[str, float | None, bool] | None:
        """Return what to load to add `name` to `other`: a tensor name, its INT8 scale, and whether to upsample it."""
        (stored, scale), shape = self._index.get_stored_tensor(name), self._index.get_shape(other)
        quantizer = self._index.producers.get(stored) if scale else None
        resize = self._index.producers.get(quantizer.input[0] if quantizer else name)
        if (
            resize
            and self._index.is_nearest_upsampling(resize)
            and self._index.get_shape(resize.input[0])[1:2] == shape[1:2]
            and 1 not in shape[2:]
        ):
            resize_input, resize_input_scale = self._index.get_stored_tensor(resize.input[0])
            if resize_input_scale == scale:
                return resize_input, scale, True
        is_map = name in self._index.producers and len(shape) == 4 and self._index.get_shape(name)[1:] == shape[1:]
        return (stored, scale, False) if is_map and name in self._index.dependents else None
