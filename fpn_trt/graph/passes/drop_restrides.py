"""Remove the Gather that PyTorch's exporter puts after the global pooling of a channels-last map.

`adaptive_avg_pool2d` restrides its result, which exports as a Gather of every element of the flattened tensor. Its
indices are computed from the input's batch size, which takes a dozen nodes and keeps the stem from being packed.
"""

import torch
from torch import Tensor

from fpn_trt.graph.ir import Graph, get_shape, is_batch_size, make_value_info, replace_node
from fpn_trt.graph.torch_ops import UnsupportedError, get_torch_operator

PROBE_BATCH_SIZES = (1, 2, 5)


def drop_restrides(graph: Graph) -> None:
    """Replace each such Gather with an Identity, so that its output keeps the name that keys its INT8 scale."""
    candidates = [
        (gather, flatten.input[0])
        for gather in graph.find_nodes("Gather")
        if (flatten := graph.get_producer(gather.input[0])) and flatten.op_type == "Reshape"
    ]
    value_infos = graph.infer_value_infos() if candidates else {}
    for gather, source in candidates:
        shape = get_shape(value_infos[source]) if source in value_infos else []
        is_flattened = len(get_shape(value_infos.get(gather.input[0], make_value_info("")))) == 1
        if is_flattened and shape[2:] == [1, 1] and _selects_all(graph, gather.input[1], shape[1]):
            replace_node(gather, "Identity", [source])


def _selects_all(graph: Graph, indices_name: str, channels: int) -> bool:
    """Return whether the tensor `indices_name` counts through a (batch, `channels`, 1, 1) tensor in order."""
    try:
        return all(
            torch.equal(_evaluate(graph, indices_name, size), torch.arange(size * channels).view(size, channels, 1, 1))
            for size in PROBE_BATCH_SIZES
        )
    except UnsupportedError:
        return False


def _evaluate(graph: Graph, name: str, batch_size: int) -> Tensor:
    """Return the tensor `name`. Raises `UnsupportedError` if it depends on more than the input's `batch_size`."""
    if name in graph.constants:
        return torch.tensor(graph.constants[name])
    if (node := graph.get_producer(name)) is None:
        raise UnsupportedError(f"the tensor {name!r} is an input")
    if is_batch_size(node):
        return torch.tensor([batch_size])
    arguments = [_evaluate(graph, item, batch_size) if item else None for item in node.input]
    return get_torch_operator(node)(*arguments)[list(node.output).index(name)]
