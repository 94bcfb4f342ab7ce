"""Trace the `score_mod` of a half `flex_attention` on float32 scores.

That is what its kernels give it. torch traces it on the query's dtype, which fails in an op that
does not promote, such as `lerp`, and rounds or refuses a constant outside half's range.
"""

import torch
from torch.fx import Graph, GraphModule

from fxcast.analysis import flex_attention, nodes
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.torch_internals import fx_graphs


def _widened(score_mod: GraphModule) -> GraphModule:
    result = fx_graphs.copy_graph_module(score_mod)
    score, *_, last = result.graph.find_nodes(op="placeholder")
    with result.graph.inserting_after(last):
        wide = builder.call(score, torch.ops.aten.to.dtype, score, torch.float32)
    score.replace_all_uses_with(wide, lambda user: user is not wide)
    result.recompile()
    return result


def widen_scores(graph: Graph, context: Context) -> None:
    for node in context.walk(filter(flex_attention.is_one, graph.nodes)):
        if node in context.half_results:
            score_mod = nodes.attribute(nodes.bodies(node)[0])
            builder.give_body(node, context.module, _widened(score_mod))
