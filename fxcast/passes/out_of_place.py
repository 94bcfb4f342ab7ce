"""Rewrite `relu_` and `+=` as new values where nothing can tell the difference.

A value that is written stays in float32. Most writes only save memory, on a fresh result that has
no other name, and would cost a ResNet its half activations.
"""

import operator

import torch
from torch.fx import Graph, Node

from fxcast.analysis import effects, nodes
from fxcast.analysis.nodes import op_name, value
from fxcast.passes.context import Context
from fxcast.policy import lists
from fxcast.torch_internals import aten

_MAY_BE_HALF = (lists.WHITELIST | lists.FOLLOW) - {"einsum"}
_READERS = lists.LISTED | lists.QUERIES
_REWRITABLE = lists.FOLLOW - lists.VIEWS
_GIVE_CONTIGUOUS = lists.ops("masked_fill tril triu")


def _is_fresh(node: Node) -> bool:
    return op_name(node) in _MAY_BE_HALF and not effects.aliased_operands(node)


def _only_reads(node: Node) -> bool:
    return op_name(node) in _READERS and not effects.aliased_operands(node)


def _keeps_type(node: Node, exact: bool) -> bool:
    """Whether the result's dtype and layout would be the same out of place."""
    if op_name(node) in _GIVE_CONTIGUOUS:
        return exact and value(node).is_contiguous()
    if op_name(node) != "add":
        return len(node.all_input_nodes) == 1
    traced = [value(operand) for operand in node.all_input_nodes]
    return all(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in traced)


def _remove_write(node: Node) -> bool:
    name, position = op_name(node), nodes.position_of(node.target, "inplace")
    if node.op == "call_module":
        return False
    if position is not None:
        node.args = node.args[:position]
        node.kwargs = {key: item for key, item in node.kwargs.items() if key != "inplace"}
    elif node.op == "call_method":
        node.target = name
    elif node.target is operator.iadd:
        node.target = operator.add
    else:
        packet = getattr(torch.ops.aten, nodes.spelling(node).removesuffix("_"), None)
        schema = aten.operator_schema(node.target)
        target = getattr(packet, schema.overload_name or "default", None) if schema else packet
        if target is None:
            return False
        node.target = target
    return True


def out_of_place(graph: Graph, context: Context) -> None:
    latest: dict[Node, Node] = {}
    private: set[Node] = set()
    for node in context.walk(graph.nodes):
        for operand in node.all_input_nodes:
            if operand in latest:
                node.replace_input_with(operand, _follow(latest, operand))
        if not nodes.is_call(node):
            continue
        if effects.switches_mode(node):
            private.clear()
        written = node.args[0] if node.args else None
        if (
            isinstance(written, Node)
            and written in private
            and op_name(node) in _REWRITABLE
            and effects.is_in_place(node)
            and _keeps_type(node, context.exact)
            and _remove_write(node)
        ):
            latest[written] = node
            private.add(node)
        elif not _only_reads(node):
            private.difference_update(node.all_input_nodes)
        elif _is_fresh(node):
            private.add(node)


def _follow(latest: dict[Node, Node], node: Node) -> Node:
    first = node
    while node in latest:
        node = latest[node]
    latest[first] = node
    return node
