"""FX writes `(-1) ** n` as `-1 ** n`, which Python reads as `-(1 ** n)`. Write it as a call."""

import operator

from torch.fx import Graph

from fxcast.passes.context import Context


def keep_negative_bases(graph: Graph, context: Context) -> None:
    for node in graph.find_nodes(op="call_function", target=operator.pow, sort=False):
        if repr(node.args[0]).startswith("-"):
            node.target = pow
            node.meta["is_wrapped"] = True  # Or unpickling, which traces, brings the operator back.
