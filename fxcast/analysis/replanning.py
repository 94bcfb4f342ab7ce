"""What `transform` or `export` has left in float32 stays so, if its result is planned again.

The rules that chose it are gone by then. Dynamo, `torch.export` and its archives all keep a node's
`custom` annotations, so those carry the choice.
"""

import torch
from torch import nn
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes
from fxcast.analysis.facts import Facts
from fxcast.policy import lists

_KEY = "fxcast_planned"


def mark_as_planned(module: GraphModule) -> None:
    for node in filter(nodes.is_call, module.graph.nodes):
        node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: True}
        if nodes.op_name(node) in lists.WITH_PLANNED_BODIES:
            for body in nodes.bodies(node):
                mark_as_planned(nodes.attribute(body))


def is_planned(module: nn.Module | None) -> bool:
    graph = module.graph.nodes if isinstance(module, GraphModule) else ()
    return any(map(_is_marked, graph))


def _is_marked(node: Node) -> bool:
    return _KEY in node.meta.get("custom", {})


def was_left_in_float32(node: Node, facts: Facts) -> bool:
    if not _is_marked(node) or nodes.op_name(node) not in lists.WHITELIST:
        return False
    return all(
        x.dtype == torch.float32 for x in facts.tensors_around(node) if x.is_floating_point()
    )
