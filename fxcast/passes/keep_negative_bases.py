"""FX writes `(-1) ** n` as `-1 ** n`, which Python reads as `-(1 ** n)`. Write it otherwise."""

import itertools
import operator

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.passes.builder import splicing
from fxcast.passes.context import Context


def _take_the_sign_apart(node: Node) -> None:
    """Export and Inductor trace a power of a size again, however it is written."""
    with splicing(node) as splicer:
        base, size = splicer.proxies(node.args)
        sign = 1 - 2 * (size % 2)
        splicer.finish(sign if base == -1 else sign * (-base) ** size)


def keep_negative_bases(graph: Graph, context: Context) -> None:
    powers = [graph.find_nodes(op="call_function", target=x) for x in (operator.pow, pow)]
    for node in itertools.chain(*powers):
        if len(node.args) != 2 or not repr(node.args[0]).startswith("-"):
            continue
        exponent = node.args[1]
        if isinstance(exponent, Node) and isinstance(nodes.value(exponent), torch.SymInt):
            _take_the_sign_apart(node)
        else:
            node.target = pow
            node.meta["is_wrapped"] = True  # Or unpickling, which traces, brings the operator back.
