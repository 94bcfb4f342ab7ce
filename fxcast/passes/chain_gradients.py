"""Add up the gradients of a much-used weight one at a time.

Inductor would fuse all the additions into one kernel, and so hold a weight-sized gradient for
every use until the last is ready.
"""

import operator

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.effects import GRAD_SWITCH
from fxcast.analysis.facts import Target
from fxcast.analysis.nodes import op_name, value
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.policy import lists
from fxcast.runtime import casts, half

_MOST_FUSED_GRADIENTS = 4


def _is_much_used_weight(node: Node, context: Context) -> bool:
    weight = context.tensors.get(node)
    return (
        weight is not None
        and weight.requires_grad
        and weight.dim() > 1
        and casts.is_plain(weight)
        and len(node.users) > _MOST_FUSED_GRADIENTS
        and not context.effects.is_written(node)
        and not context.effects.is_exposed(node)
    )


def _records_gradient(node: Node) -> bool:
    """Only these uses may be links: a link made under `no_grad` would cut the chain."""
    if node.target is not casts.reuse and op_name(node) not in lists.LISTED:
        return False
    return any(tensor.requires_grad for tensor in nodes.tensors_in(value(node)))


def chain_gradients(graph: Graph, context: Context) -> None:
    if context.target is not Target.INDUCTOR or not context.policy.kernels:
        return
    ends = {x: x for x in graph.find_nodes(op="placeholder") if _is_much_used_weight(x, context)}
    grad_enabled = torch.is_grad_enabled()
    for node in context.walk(graph.nodes if ends else ()):
        if op_name(node) == GRAD_SWITCH:
            grad_enabled = bool(node.args[0])
        for weight in node.all_input_nodes:
            if weight in ends and grad_enabled and _records_gradient(node):
                traced = value(weight)
                with graph.inserting_before(node):
                    pair = builder.call(node, half.fork, ends[weight], traced=(traced, traced))
                    own, ends[weight] = (
                        builder.call(node, operator.getitem, pair, index, traced=traced)
                        for index in range(2)
                    )
                node.replace_input_with(weight, own)
