"""Fold constants, and fold batch norms into the preceding convolutions."""

import copy
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from onnx import NodeProto
from torch import nn

from fpn_trt.graph import torch_ops
from fpn_trt.graph.ir import Graph, get_attribute, set_attributes


def replace_frozen_norms(network: nn.Module) -> nn.Module:
    """Return a copy of `network` in which each frozen batch norm exports as one node instead of a dozen.

    The copy shares the other weights.
    """
    from torchvision.ops import FrozenBatchNorm2d  # Slow to import, and loading a bundle does not need it.

    replacements: dict[int, object] = {id(tensor): tensor for tensor in [*network.parameters(), *network.buffers()]}
    for module in network.modules():
        code = getattr(module.forward, "__code__", None)
        if type(module) is FrozenBatchNorm2d and code and code.co_qualname == "FrozenBatchNorm2d.forward":
            # FP64, because torchvision's COCO_V1 weights have an epsilon of 0.
            state = {name: value.double() for name, value in module.named_buffers()}
            scale = state["weight"] / (state["running_var"] + vars(module)["eps"]).sqrt()
            shift = state["bias"] - state["running_mean"] * scale
            batch_norm = nn.BatchNorm2d(len(scale), eps=0.5, device=scale.device, dtype=torch.float32).eval()
            batch_norm.weight, batch_norm.bias = nn.Parameter(scale.float()), nn.Parameter(shift.float())
            batch_norm.running_var = torch.full_like(batch_norm.weight, 0.5)
            replacements[id(module)] = batch_norm
    return copy.deepcopy(network, replacements)


def fold_constants(graph: Graph) -> None:
    """Evaluate the nodes that depend only on constants, such as a transposed weight or a reshaped scale."""
    graph.sort_and_prune_nodes()
    remaining_nodes, types = [], graph.infer_element_types()
    for node in graph.nodes:
        if node.op_type == "CastLike" and types.get(node.input[1]):
            node.op_type = "Cast"
            set_attributes(node, to=types[node.input.pop()])
        if all(name in graph.constants for name in node.input if name) and node.output[0] not in graph.output_names:
            with suppress(torch_ops.UnsupportedError):
                inputs = [torch.tensor(graph.constants[name]) if name else None for name in node.input]
                values = torch_ops.get_torch_operator(node)(*inputs)
                graph.constants |= {
                    name: value.contiguous().numpy() for name, value in zip(node.output, values, strict=False)
                }
                continue
        remaining_nodes.append(node)
    graph.nodes = remaining_nodes


def compute_norm_affine(
    norm: NodeProto, statistics: Iterable[np.ndarray], bias: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the FP64 scale and shift that equal adding `bias`, then the batch norm `norm` with its `statistics`."""
    gamma, beta, mean, variance = (value.astype(np.float64) for value in statistics)
    scale = gamma / np.sqrt(variance + get_attribute(norm, "epsilon", 1e-5))
    return scale, (bias - mean) * scale + beta


def fold_norms(graph: Graph) -> None:
    for conv in graph.find_nodes("Conv"):
        norm = graph.get_sole_consumer(conv.output[0])
        if norm is None or norm.op_type != "BatchNormalization" or len(norm.output) > 1:
            continue
        if not all(name in graph.constants for name in [*conv.input[1:], *norm.input[1:]]):
            continue
        bias = graph.constants[conv.input[2]] if len(conv.input) > 2 else 0
        scale, shift = compute_norm_affine(norm, [graph.constants[name] for name in norm.input[1:]], bias)
        weight = graph.constants[conv.input[1]]
        conv.input[1:] = [
            graph.add_constant(
                f"{conv.name}/weight", weight * scale.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
            ),
            graph.add_constant(f"{conv.name}/bias", shift.astype(np.float32)),
        ]
        graph.nodes.remove(norm)
        graph.rename_tensors({norm.output[0]: conv.output[0]})
