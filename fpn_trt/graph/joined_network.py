"""Append a detector's per-level network to its backbone, so that one executor runs both."""

from collections.abc import Sequence

from fpn_trt.graph.ir import Graph
from fpn_trt.graph.network import Network


class JoinedNetwork(Network):
    """A network that returns the levels in `output_levels`, then each prediction of `head` for every level.

    `head` reads `input_levels`, or all levels if that is None. A head with one input runs once per level. A head with
    one input per level runs once, and must return its predictions in the same order.
    """

    def __init__(
        self, backbone: Network, head: Network, output_levels: Sequence[str], input_levels: Sequence[str] | None
    ) -> None:
        self._backbone, self._head, self._output_levels, self._input_levels = (
            backbone,
            head,
            tuple(output_levels),
            input_levels,
        )
        self.is_transient = backbone.is_transient or head.is_transient

    @property
    def fingerprint(self) -> str:
        return repr((self._backbone.fingerprint, self._head.fingerprint, self._output_levels, self._input_levels))

    def get_graph(self) -> Graph:
        graph, head = self._backbone.get_graph(), self._head.get_graph()
        # Bypass the Identity nodes, so that all consumers of a level share one INT8 scale.
        levels = {name: graph.resolve_identities(name) for name in self._input_levels or graph.output_names}
        if len(head.inputs) == 1:
            outputs = [append_subgraph(graph, head, [source], f"@{name}") for name, source in levels.items()]
        else:
            outputs = [append_subgraph(graph, head, list(levels.values()), "@all")]
        graph.set_outputs(
            [*self._output_levels, *(name for prediction in zip(*outputs, strict=True) for name in prediction)]
        )
        graph.sort_and_prune_nodes()
        return graph


def append_subgraph(graph: Graph, subgraph: Graph, inputs: list[str], suffix: str, scope: str = "levels") -> list[str]:
    """Append a copy of `subgraph` that reads the tensors `inputs`, and return the names of its outputs.

    `suffix` is appended to its node and tensor names. Copies with the same `scope` share their constants.
    """
    copied = subgraph.copy()
    names = {name: name + suffix for node in copied.nodes for name in node.output if name}
    names |= {name: graph.add_constant(f"{scope}/{name}", value) for name, value in copied.constants.items()}
    copied.rename_tensors(names | dict(zip(copied.input_names, inputs, strict=True)))
    for node in copied.nodes:
        node.name += suffix
    graph.nodes += copied.nodes
    graph.opset = max(graph.opset, copied.opset)
    return [names[name] for name in copied.output_names]
