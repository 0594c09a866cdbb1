"""Make every `Loop` run at least one iteration.

After a loop that runs no iteration, OpenCV 5.1's DNN module returns wrong results from its second call on, without an
error. The extra iteration changes no result, because `GraphBuilder.add_loop` requires a body to leave a final state
unchanged.
"""

import numpy as np

from fpn_trt.graph.ir import Graph


def enter_loops_unconditionally(graph: Graph) -> None:
    """Replace the initial condition of each `Loop` in `graph` with a constant true."""
    for loop in graph.find_nodes("Loop"):
        loop.input[1] = graph.add_constant(f"{loop.name}/initial_condition", np.array(True))
    graph.sort_and_prune_nodes()
