"""Enter forward mode as Python does.

Dynamo's graph calls the C function, which leaves no trace that fxcast's ops and casts could ask
for. They would take their usual routes, and those carry no tangents.
"""

from torch.autograd import forward_ad
from torch.fx import Graph

from fxcast.analysis.effects import outside_jvp
from fxcast.analysis.nodes import op_name
from fxcast.passes.context import Context

_IN_PYTHON = {
    "_enter_dual_level": forward_ad.enter_dual_level,
    "_exit_dual_level": forward_ad.exit_dual_level,
}


def track_dual_levels(graph: Graph, context: Context) -> None:
    for node in context.walk(outside_jvp(graph)):  # They can see `torch.func.jvp` as it is.
        if function := _IN_PYTHON.get(op_name(node)):
            node.target, node.args, node.kwargs = function, (), {}
