"""Convert a graph to FP16, except for the layers whose values are outside FP16's range."""

from collections.abc import Mapping

import numpy as np
import torch
from onnx import NodeProto

from fpn_trt.graph.ir import FLOAT16, FLOAT32, Graph, get_attribute, set_attributes

FP16_MAX = 65504.0
HEADROOM = 8  # Ranges are measured on a few probe images, and real images may exceed them.
MIN_PEAK = 1e-3  # Below this peak, most of a tensor's values are FP16 subnormals.


def fits_fp16(peak: float) -> bool:
    """Return whether FP16 can represent an activation whose largest FP32 magnitude is `peak`."""
    return peak == 0 or MIN_PEAK <= peak <= FP16_MAX / HEADROOM


def weight_fits_fp16(weight: np.ndarray) -> bool:
    """Return whether FP16 can represent `weight`. A bias may underflow, because it is added to larger values."""
    peak = max(float(weight.max(initial=0)), -float(weight.min(initial=0)))
    return peak <= FP16_MAX and (weight.ndim == 1 or not 0 < peak < MIN_PEAK / 10)


def _round_to_fp16(weight: np.ndarray) -> np.ndarray:
    """Return `weight.astype(np.float16)`, which torch computes several times faster."""
    return torch.tensor(np.asarray(weight, order="C"), dtype=torch.float16, device="cpu").numpy()


def convert_to_fp16(graph: Graph, peaks: Mapping[str, float], *, fp16_input: bool, fp16_outputs: bool) -> list[str]:
    """Convert `graph` in place, and return the names of the layers that stay in FP32.

    `peaks` maps each activation to its largest FP32 magnitude. If one output must stay in FP32, all outputs do.
    """
    types, activations = graph.infer_element_types(), set(graph.find_activations())
    fp32_tensors = {name for name, peak in peaks.items() if not fits_fp16(peak)}
    fp32_tensors |= {
        name for name, value in graph.constants.items() if value.dtype == np.float32 and not weight_fits_fp16(value)
    }
    fp32_tensors -= _find_negligible_underflows(graph, peaks)
    casts: dict[tuple[str, int], str] = {}

    def cast(name: str, element_type: int) -> str:
        if types.get(name) not in (FLOAT16, FLOAT32) or types[name] == element_type:
            return name
        if (name, element_type) not in casts:
            cast_name = f"{name}/{'fp16' if element_type == FLOAT16 else 'fp32'}"
            if name in graph.constants:
                casts[name, element_type] = graph.add_constant(cast_name, _round_to_fp16(graph.constants[name]))
                if graph.constants[name].ndim == 1:
                    graph.fp32_biases[cast_name] = graph.constants[name]
            else:
                casts[name, element_type] = graph.add_node("Cast", [name], cast_name, to=element_type)
        return casts[name, element_type]

    for value in graph.inputs:
        types[value.name] = value.type.tensor_type.elem_type = (
            FLOAT16 if fp16_input and value.name not in fp32_tensors else FLOAT32
        )
    fp32_layers, scale_types = [], dict[str, int]()
    for node in list(graph.nodes):
        if node.op_type in ("Shape", "Size") or not _is_convertible(node, activations):
            continue
        element_type = FLOAT16 if fp32_tensors.isdisjoint([*node.input, *node.output]) else FLOAT32
        if element_type == FLOAT32:
            fp32_layers.append(node.name)
        if node.op_type == "InstanceNormalization":  # Its sums grow with the image size, beyond the probed range.
            element_type = FLOAT32
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            element_type = scale_types.setdefault(node.input[1], element_type)  # A pair shares one scale and its type.
            graph.opset = 19  # The first opset that allows FP16 scales.
            fp32_tensors.update(node.output if element_type == FLOAT32 else [])
        input_count = 1 if node.op_type == "Resize" else len(node.input)  # A Resize's scales are always FP32.
        node.input[:input_count] = [cast(name, element_type) for name in node.input[:input_count]]
        if node.op_type == "Cast" and get_attribute(node, "to") == FLOAT32:
            set_attributes(node, to=element_type)
        types |= {name: element_type for name in node.output if types.get(name) == FLOAT32}

    element_type = (
        FLOAT16 if fp16_outputs and all(types[output.name] == FLOAT16 for output in graph.outputs) else FLOAT32
    )
    for output in graph.outputs:
        if types[output.name] != element_type:
            graph.rename_tensors({output.name: f"{output.name}/narrow"})
            graph.add_node("Cast", [f"{output.name}/narrow"], output.name, to=element_type)
            graph.nodes[-1].name += "/widened"
        output.type.tensor_type.elem_type = element_type
    return fp32_layers


def _find_negligible_underflows(graph: Graph, peaks: Mapping[str, float]) -> set[str]:
    """Return the result and the constant factor of each small product that is only added to larger values.

    A layer scale starts at 1e-6, and would otherwise put a whole residual stream in FP32. An FP16 subnormal has an
    absolute error of 2**-25, which must be below the sum's own rounding error after it is multiplied by the input.
    """
    names = set[str]()
    for multiply in graph.find_nodes("Mul"):
        factors = [name for name in multiply.input if name in graph.constants]
        if len(factors) != 1 or peaks.get(multiply.output[0], np.inf) >= MIN_PEAK:
            continue
        add, (source,) = graph.get_sole_consumer(multiply.output[0]), set(multiply.input) - set(factors)
        sum_peak = peaks.get(add.output[0], 0) if add and add.op_type == "Add" else 0
        is_negligible = sum_peak >= max(MIN_PEAK, peaks.get(source, np.inf) * 2**-13)
        if is_negligible and graph.get_sole_consumer(factors[0]) and abs(graph.constants[factors[0]]).max() < 1:
            names |= {multiply.output[0], factors[0]}
    return names


def _is_convertible(node: NodeProto, activations: set[str]) -> bool:
    """Return whether `node` reads an activation or is a Q/DQ node. Shape arithmetic stays in FP32."""
    return node.op_type in ("QuantizeLinear", "DequantizeLinear") or not activations.isdisjoint(node.input)
