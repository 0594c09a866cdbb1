"""Give every selection of channels one form, a Slice of the map itself, which a kernel can read in place."""

import numpy as np

from fpn_trt.graph.ir import Graph, get_attribute, get_shape, replace_node


def normalize_channel_slices(graph: Graph) -> None:
    """Remove each Slice of a whole axis, as in `x[:, 8:]`, and replace each Split of channels with Slices."""
    nodes = list(graph.find_nodes("Slice", "Split"))
    for node in graph.find_nodes("Slice"):
        starts, ends, _, steps = (graph.constants.get(name, ()) for name in (*node.input[1:], "", "")[:4])
        has_unit_steps = len(node.input) < 5 or np.array_equal(steps, [1])
        if np.array_equal(starts, [0]) and np.array_equal(ends, [np.iinfo(np.int64).max]) and has_unit_steps:
            replace_node(node, "Identity", node.input[:1])
    splits = [node for node in graph.find_nodes("Split") if get_attribute(node, "axis") == 1]
    shapes = {name: get_shape(value) for name, value in graph.infer_value_infos().items()} if splits else {}
    for split in splits:
        if not all(len(shapes.get(name, ())) == 4 and shapes[name][1] for name in split.output):
            continue
        graph.nodes.remove(split)
        stop = 0
        for name in split.output:
            start, stop = stop, stop + shapes[name][1]
            bounds = {"start": start, "stop": stop, "axis": 1}
            parameters = [
                graph.add_constant(f"{name}/{key}", np.array([value], np.int64)) for key, value in bounds.items()
            ]
            graph.add_node("Slice", [split.input[0], *parameters], name)
    if nodes:
        graph.drop_identities()
