"""Insert INT8 Q/DQ pairs at positions where TensorRT can fuse all of them.

General-purpose quantizers put a pair on both inputs of an Add and a new scale after a Resize, which prevents an FPN's
convolutions from fusing with their Adds. Here, the last convolution of a branch feeds the Add directly, and only the
residual is quantized. Each activation has one scale for all consumers; each weight has one per output channel.
"""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto

from fpn_trt.errors import ModelError
from fpn_trt.graph.ir import Graph, get_attribute
from fpn_trt.schema.options import Quantization

INT8_MAX = 127


def find_weighted_layers(graph: Graph) -> list[NodeProto]:
    """Return the layers that can run in INT8: convolutions, and linear layers as PyTorch exports them."""
    return [
        node
        for node in graph.find_nodes("Conv", "Gemm")
        if node.input[1] in graph.constants and (node.op_type == "Conv" or is_linear(node))
    ]


def is_linear(gemm: NodeProto) -> bool:
    defaults = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}
    return [get_attribute(gemm, name, default) for name, default in defaults.items()] == [0, 1, 1, 1]


def get_layer_name(node: NodeProto) -> str:
    """Return the name of `node` without its level suffix, so that all copies of a shared layer have one name."""
    return node.name.partition("@")[0]


def is_subsampling_pool(node: NodeProto | None) -> bool:
    """Return whether `node` is a 1x1 MaxPool that only subsamples, as for an FPN's coarsest level."""
    if node is None or node.op_type != "MaxPool":
        return False
    if any(get_attribute(node, "pads", [])) or get_attribute(node, "ceil_mode"):
        return False
    return get_attribute(node, "kernel_shape") == [1, 1] and len(set(get_attribute(node, "strides", [1]))) == 1


def find_qdq_sites(graph: Graph, layers: Collection[str]) -> list[tuple[NodeProto, int, str]]:
    """Return a (node, input index, tensor that supplies the scale) for each pair that the INT8 `layers` need."""
    graph.sort_and_prune_nodes()
    convs = [conv for conv in find_weighted_layers(graph) if get_layer_name(conv) in layers]
    int8_inputs = {conv.input[0] for conv in convs}
    float_inputs = {conv.input[0] for conv in find_weighted_layers(graph) if get_layer_name(conv) not in layers}
    sites = []
    for conv in convs:
        if (
            (producer := graph.get_producer(conv.input[0]))
            and is_subsampling_pool(producer)
            and producer.input[0] in int8_inputs
        ):
            sites += [(producer, 0, producer.input[0]), (conv, 0, producer.input[0])]
        else:
            sites.append((conv, 0, conv.input[0]))
    conv_order = {conv.output[0]: index for index, conv in enumerate(convs)}
    for add in graph.find_nodes("Add"):
        branch = max((0, 1), key=lambda index: conv_order.get(add.input[index], -1))
        residual, producer = add.input[1 - branch], graph.get_producer(add.input[1 - branch])
        if add.input[branch] not in conv_order or producer is None:
            continue
        if producer.op_type == "Resize" and producer.input[0] in int8_inputs - float_inputs:
            sites += [(producer, 0, producer.input[0]), (add, 1 - branch, producer.input[0])]
        elif residual in (int8_inputs | conv_order.keys()) - float_inputs:
            sites.append((add, 1 - branch, residual))
    return sites


def compute_weight_scales(weight: np.ndarray) -> np.ndarray:
    rows = weight.reshape(len(weight), -1)
    return _round_up_to_fp16(np.maximum(rows.max(axis=1), -rows.min(axis=1)) / INT8_MAX)  # `abs` would copy it.


def _round_up_to_fp16(scale: np.ndarray) -> np.ndarray:
    """Round `scale` up to an FP16 value, so that the FP16 pass neither changes it nor flushes it to zero."""
    with np.errstate(over="ignore"):
        nearest = scale.astype(np.float16)
    rounded_up = np.where((nearest < scale) | (nearest == 0), np.nextafter(nearest, np.float16(np.inf)), nearest)
    return np.where(np.isfinite(rounded_up), rounded_up, scale).astype(np.float32)


def quantize_weight(weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return `weight` divided by its per-output-channel `scales` and rounded, as floats."""
    return np.rint(weight / scales.reshape(-1, *[1] * (weight.ndim - 1)))


def fake_quantize_weight(weight: np.ndarray) -> np.ndarray:
    scales = compute_weight_scales(weight)
    return (quantize_weight(weight, scales).T * scales).T


def insert_qdq(graph: Graph, quantization: Quantization, int8_outputs: Collection[str] = ()) -> None:
    """Insert the pairs for `quantization.layers`.

    Each of `int8_outputs` that is also the input of an INT8 layer is replaced by its dequantized value.
    """
    convs = [conv for conv in find_weighted_layers(graph) if get_layer_name(conv) in quantization.layers]
    sites = find_qdq_sites(graph, quantization.layers)
    if missing := [scale_source for _, _, scale_source in sites if scale_source not in quantization.scales]:
        raise ModelError(f"the INT8 calibration has no scale for {missing[0]!r}; export the model again.")
    scales = {}
    for tensor in dict.fromkeys(scale_source for _, _, scale_source in sites):
        scales[tensor] = _round_up_to_fp16(np.array(quantization.scales[tensor]))
        unsigned_scale = _round_up_to_fp16(scales[tensor] * INT8_MAX / 255)
        if _shift_to_signed_range(
            graph, tensor, 128 * unsigned_scale, [node for node, _, scale_source in sites if scale_source == tensor]
        ):
            scales[tensor] = unsigned_scale
    dequantized: dict[str, str] = {}

    def get_dequantized(tensor: str, scale: np.ndarray) -> str:
        if tensor not in dequantized:
            dequantized[tensor] = _add_qdq_pair(graph, tensor, scale, tensor)
        return dequantized[tensor]

    for node, index, scale_source in sites:
        node.input[index] = get_dequantized(node.input[index], scales[scale_source])
    for conv in convs:
        # A weight that levels share gets one pair per level, because ONNX Runtime cannot fuse a shared pair.
        conv.input[1] = _add_qdq_pair(
            graph, conv.input[1], compute_weight_scales(graph.constants[conv.input[1]]), f"{conv.name}/filters"
        )
    for output in graph.find_nodes("Identity"):
        if output.output[0] in int8_outputs:
            output.input[0] = dequantized.get(output.input[0], output.input[0])
    graph.drop_identities()  # An Identity between a layer and its pair would prevent their fusion.


def _shift_to_signed_range(graph: Graph, tensor: str, offset: np.ndarray, quantized_consumers: list[NodeProto]) -> bool:
    """Shift the ReLU output `tensor` to use all 256 INT8 values, and return whether that was possible.

    TensorRT has no zero points. The producer subtracts `offset` in its bias, saturation at -128 replaces the ReLU, and
    the consumers add the offset back in their biases. That is exact only if every consumer is in `quantized_consumers`
    and has no padding.
    """
    relu = producer = graph.get_producer(tensor)
    if producer and producer.op_type == "MaxPool":
        relu = graph.get_producer(producer.input[0])
    if not producer or not relu or relu.op_type != "Relu" or tensor in graph.output_names:
        return False
    bias_shifts = [(_find_bias_conv(graph, relu.input[0]), -offset)] if producer is relu else []
    for consumer in graph.get_consumers(tensor):
        if (
            consumer not in quantized_consumers
            or consumer.op_type not in ("Conv", "Add")
            or any(get_attribute(consumer, "pads", []))
        ):
            return False
        if consumer.op_type == "Conv":
            bias_shifts.append(
                (consumer, offset * fake_quantize_weight(graph.constants[consumer.input[1]]).sum(axis=(1, 2, 3)))
            )
        else:
            bias_shifts.append(
                (_find_bias_conv(graph, next(name for name in consumer.input if name != tensor)), offset)
            )
    if not all(conv and len(conv.input) > 2 and conv.input[2] in graph.constants for conv, _ in bias_shifts):
        return False
    for conv, shift in bias_shifts:
        assert conv is not None
        conv.input[2] = graph.add_constant(f"{conv.name}/shifted", graph.constants[conv.input[2]] + shift)
    if producer is relu:
        relu.op_type = "Identity"
    else:  # Leave a stem and its pool unchanged, so that they can be fused.
        producer.output[0] = f"{tensor}/unsigned"
        graph.add_node(
            "Add", [producer.output[0], graph.add_constant(f"{tensor}/offset", np.array(-offset, np.float32))], tensor
        )
    return True


def _find_bias_conv(graph: Graph, tensor: str) -> NodeProto | None:
    """Return the convolution whose bias shifts only `tensor`: its producer, or the last Conv that feeds an Add."""
    producer = graph.get_producer(tensor)
    if producer is None or not graph.get_sole_consumer(tensor):
        return None
    if producer.op_type == "Add":
        order = {node.output[0]: index for index, node in enumerate(graph.find_nodes("Conv"))}
        return _find_bias_conv(graph, max(producer.input, key=lambda name: order.get(name, -1)))
    return producer if producer.op_type == "Conv" else None


def _add_qdq_pair(graph: Graph, tensor: str, scale: np.ndarray, name: str) -> str:
    """Append a Q/DQ pair on `tensor`, with `name` as its prefix, and return the dequantized tensor."""
    parameters = (
        graph.add_constant(f"{name}/scale", scale),
        graph.add_constant(f"{name}/zero", np.zeros(scale.shape, np.int8)),
    )
    axis = {"axis": 0} if scale.ndim else {}
    quantized = graph.add_node("QuantizeLinear", [tensor, *parameters], f"{name}/q", **axis)
    return graph.add_node("DequantizeLinear", [quantized, *parameters], f"{name}/dq", **axis)
