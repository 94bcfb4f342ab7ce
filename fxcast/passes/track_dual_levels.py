"""Enter forward mode as Python does.

Dynamo's graph calls the C function, which leaves no trace that fxcast's ops and casts could ask
for. They would take their usual routes, and those carry no tangents.
"""

from torch.autograd import forward_ad
from torch.fx import Graph

from fxcast.analysis.nodes import op_name
from fxcast.passes.context import Context

_IN_PYTHON = {
    "_enter_dual_level": forward_ad.enter_dual_level,
    "_exit_dual_level": forward_ad.exit_dual_level,
}


def track_dual_levels(graph: Graph, context: Context) -> None:
    depth = 0  # Of `torch.func.jvp`, which they can see as it is.
    for node in context.walk(graph.nodes):
        name = op_name(node)
        depth += (name == "_jvp_increment_nesting") - (name == "_jvp_decrement_nesting")
        if not depth and (function := _IN_PYTHON.get(name)):
            node.target, node.args, node.kwargs = function, (), {}
