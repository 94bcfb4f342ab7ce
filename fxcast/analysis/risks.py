"""What a graph shows to be unsafe in half, also where the cause lies across a subgraph's border.

A product before a loop may feed a logarithm in its step, or in the step after that. So the analyses
read a scratch copy of the graph, in which each loop is unrolled for two steps, and the body of a
checkpoint or a branch stands in the place of its call.
"""

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import nodes, ranges
from fxcast.analysis.effects import Effects
from fxcast.analysis.facts import Facts
from fxcast.analysis.loops import Group, Loop, loops_in, obstacle_to
from fxcast.analysis.sensitivity import Use, sensitive_products
from fxcast.torch_internals import fx_graphs

_OUT_OF_RANGE, _USE = "fxcast_out_of_range", "fxcast_use"

Copies = list[tuple[Node, Node]]
"""Each original with a node of the scratch graph that stands for it."""


class Risks(NamedTuple):
    out_of_range: set[Node]
    sensitive: dict[Node, Use]


def _stand_in(like: Node, graph: Graph, function: Any, *args: Any) -> Node:
    node = graph.call_function(function, args)
    node.meta["example_value"] = nodes.value(like)
    return node


def _inline(body: Graph, graph: Graph, copies: dict[Node, Node]) -> dict[Node, Node]:
    """`copies` has a node for each placeholder, and gets one for every other node."""
    for node in body.nodes:
        if nodes.is_call(node):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node.op == "get_attr":
            copies[node] = _stand_in(node, graph, torch.empty, 0)
    return copies


def _inline_step(loop: Loop, states: list[Node]) -> dict[Node, Node]:
    graph, copies = loop.node.graph, loop.operands(Group.CONSTANTS)
    copies |= dict(zip(loop.operands(Group.STATES), states, strict=True))
    for inner, rows in loop.operands(Group.ROWS).items():
        copies[inner] = _stand_in(inner, graph, operator.getitem, rows, 0)
    return _inline(loop.graph, graph, copies)


def _redefine(node: Node, function: Any, argument: Any) -> None:
    node.target, node.args = function, (argument,)
    node.meta.pop("fxcast_op", None)


def _open(call: Node) -> Copies:
    """Put its bodies before a call. Each of its results becomes a stack of what they give."""
    found, results = Copies(), []
    for body in (nodes.attribute(x).graph for x in nodes.bodies(call)):
        given = nodes.operands_of_body(call, body)
        # A constant operand, or a module of the body's own, has no node in this graph.
        if any(x.op in ("placeholder", "call_module") and x not in given for x in body.nodes):
            return found
        with call.graph.inserting_before(call):
            copies = _inline(body, call.graph, given)
        found += copies.items()
        results.append(map_arg(body.output_node().args[0], copies.__getitem__))
    for item in [x for x in call.users if x.target is operator.getitem]:
        index = item.args[1]
        parts = [x[index] for x in results if isinstance(x, tuple | list) and type(index) is int]
        if parts and all(isinstance(x, Node) for x in parts):
            _redefine(item, torch.stack, parts)
    return found


def _unroll(loop: Loop) -> Copies:
    graph, count, results = loop.node.graph, loop.state_count, loop.results
    with graph.inserting_before(loop.node):
        first = _inline_step(loop, list(loop.operands(Group.STATES).values()))
        second = _inline_step(loop, [first[x] for x in results[:count]])
    for item in loop.node.users.copy():
        index: Any = item.args[1]
        steps = [first[results[index]], second[results[index]]]
        _redefine(item, *((torch.clone, steps[1]) if index < count else (torch.stack, steps)))
    graph.erase_node(loop.node)
    return [*first.items(), *second.items()]


def _mark_across_bodies(graph: Graph, facts: Facts) -> None:
    """The marks are in the nodes' `meta`, which is still there when a body is planned."""
    module = fx_graphs.copy_graph_module(facts.module)
    copies: Copies = list(zip(graph.nodes, module.graph.nodes, strict=True))
    tensors = {copy: facts.tensors[node] for node, copy in copies if node in facts.tensors}
    fixed = {copy for node, copy in copies if node in facts.fixed and not nodes.is_call(node)}
    calls = nodes.calls_of_bodies(module.graph)
    for loop in loops_in(module.graph):
        copies += [] if obstacle_to(loop) else _unroll(loop)
    copies += [pair for call in calls for pair in _open(call)]
    unrolled = dataclasses.replace(facts, module=module, tensors=tensors, fixed=fixed)
    unrolled.effects = Effects(module.graph, tensors)
    ranges.find_fixed(module.graph, unrolled)
    out_of_range = ranges.out_of_range(module.graph, unrolled)
    sensitive = sensitive_products(module.graph, unrolled)
    for node, copy in copies:
        if copy in out_of_range:
            node.meta[_OUT_OF_RANGE] = True
        if copy in sensitive:
            node.meta[_USE] = sensitive[copy]


def find_risks(graph: Graph, facts: Facts) -> Risks:
    if loops_in(graph) or nodes.calls_of_bodies(graph):
        _mark_across_bodies(graph, facts)
    out_of_range = {node for node in graph.nodes if _OUT_OF_RANGE in node.meta}
    sensitive = {node: node.meta[_USE] for node in graph.nodes if _USE in node.meta}
    return Risks(
        out_of_range | ranges.out_of_range(graph, facts),
        sensitive | sensitive_products(graph, facts),
    )
