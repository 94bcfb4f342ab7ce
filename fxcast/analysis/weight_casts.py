"""Which casts round a parameter, or a view of one, that stays as it is while the graph runs."""

import collections
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes, operands
from fxcast.analysis.facts import Facts, Target
from fxcast.analysis.loops import Group, is_loop
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.policy import lists
from fxcast.runtime import cache, casts, copies, half
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import fakes, fx_graphs

_OUTERMOST_INPUT = "fxcast_outermost_input"


class Casts(NamedTuple):
    steady: dict[Node, Node]
    """Each with its weight."""
    others: dict[str, list[Node]]
    """Other casts of weights and buffers, by the reason why they must run on every call."""


def passes_copies_on(call: Node) -> bool:
    """Whether a call is a checkpoint with a body of its own, which can be given more operands."""
    if op_name(call) != "tag_activation_checkpoint":
        return False
    body: Any = call.args[0]
    attributes = call.graph.find_nodes(op="get_attr", sort=False)
    return sum(len(x.users) for x in attributes if x.target == body.target) == 1


def outermost_input(placeholder: Node) -> str:
    """The name under which the graph around all checkpoints takes it."""
    return placeholder.meta.get(_OUTERMOST_INPUT, placeholder.target)


def follow_into_body(operand: Node, placeholder: Node, outer: Facts, body: Facts) -> None:
    """Let a checkpoint's body cache an input that the graph around it leaves as it is."""
    if operand in outer.examples and not outer.effects.is_written(operand):
        body.examples[placeholder] = outer.examples[operand]
        placeholder.meta[_OUTERMOST_INPUT] = outermost_input(operand)


def viewed(node: Node) -> Node | None:
    """The tensor whose values `node` only selects or rearranges."""
    source = node.args[0] if node.args else None
    if op_name(node) not in lists.VIEWS or node.op == "call_module" or not isinstance(source, Node):
        return None
    others = nodes.nodes_in([node.args[1:], node.kwargs])
    constants = nodes.constants_in(list(nodes.arguments(node).values()))
    reinterprets = any(isinstance(x, torch.dtype) for x in constants) or any(
        op_name(x) == "dtype" for x in others
    )
    # A lookup reads a few rows, which is no reason to cast the whole table.
    looks_up = op_name(node) == "getitem" and any(
        isinstance(value(x), torch.Tensor) and value(x).dim() for x in others
    )
    return None if reinterprets or looks_up else source


def _find_bases(graph: Graph, facts: Facts) -> dict[Node, Node | None]:
    """For each value made from weights alone, the weight that it is a view of, if any."""
    bases: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if nodes.is_parameter(node, facts.tensors) or _is_buffer(node, facts):
            bases[node] = node
        elif (source := viewed(node)) in bases:
            bases[node] = bases[source]
        elif node.all_input_nodes and all(x in bases for x in node.all_input_nodes):
            bases[node] = None
    return bases


def _is_buffer(node: Node, facts: Facts) -> bool:
    return node in facts.tensors and (
        node.op == "get_attr" or "_buffers" in fx_graphs.dynamo_source(node)
    )


def _obstacle(weight: Node | None, facts: Facts) -> str | None:
    if weight is None:
        return "computed on each call"
    tensor = facts.tensors[weight]
    if facts.effects.is_written(weight):
        return "the graph may write to it"
    if facts.target is not Target.MODULE:
        if weight not in facts.examples:
            return "not an input of the outermost graph"
        if not all(isinstance(size, int) for size in getattr(value(weight), "shape", ())):
            return "its shape is dynamic"
    # The real parameter behind a fake or meta one is judged when the graph runs.
    is_stand_in = fakes.fake_mode_of(tensor) or tensor.is_meta
    if (is_stand_in or isinstance(tensor, FrozenWeight)) and nodes.is_parameter(
        weight, facts.tensors
    ):
        return None
    return cache.why_not_cached(tensor)


def wants_value_only(user: Node, position: int | str) -> bool:
    """Whether an argument is only read, while its gradient goes to another."""
    if user.target is casts.reuse:
        return position == 1
    if user.target in (half.linear, half.matmul):
        return position == 3
    if is_loop(user):
        return position == Group.COPIES
    return op_name(user) in lists.RECURRENT and operands.roles(user).get(position) is Role.ROUNDED


def _is_layer_input(cast: Node) -> bool:
    """Whether it is data and no weight, as a state that a model keeps in a buffer is."""
    layers = lists.RECURRENT | {"linear"}
    return all(op_name(user) in layers and user.args[:1] == (cast,) for user in cast.users)


def find_casts(graph: Graph, facts: Facts) -> Casts:
    bases = _find_bases(graph, facts)
    obstacles: dict[Node | None, str | None] = {}
    found = Casts({}, collections.defaultdict(list))
    for cast in facts.walk(
        x for x in graph.nodes if x.target in (casts.narrow, copies.pack_weight)
    ):
        if (source := cast.args[0]) not in bases:
            continue
        weight = bases[source]  # type: ignore[index]
        if weight not in obstacles:
            obstacles[weight] = _obstacle(weight, facts)
        # A "view" such as `reshape` may be a copy, and be written while its source is not.
        reason = obstacles[weight] or (
            "computed on each call" if facts.effects.is_written(cast.all_input_nodes[0]) else None
        )
        if weight and not reason:
            found.steady[cast] = weight
        elif reason and not _is_layer_input(cast):
            found.others[reason].append(cast)
    return found
