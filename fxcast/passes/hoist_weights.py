"""Take the half value of each parameter from the weight cache.

One node at the top of the graph fetches every copy. The cast of a view of a parameter becomes the
same view of its copy. Copies have no history, so a use that needs a gradient gets its own edge to
the float32 source.
"""

import collections
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast import cache, casts, compat, lists
from fxcast.passes import builder, nodes, operands
from fxcast.passes.context import Context, Target
from fxcast.passes.nodes import op_name, value
from fxcast.passes.operands import Role
from fxcast.runtime import half

_MOST_MODULES_NAMED = 3


def _viewed(node: Node) -> Node | None:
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


def _find_bases(graph: Graph, context: Context) -> dict[Node, Node | None]:
    """For each value made from weights alone, the weight that it is a view of, if any."""
    bases: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if nodes.is_parameter(node, context.tensors) or _is_buffer(node, context):
            bases[node] = node
        elif (source := _viewed(node)) in bases:
            bases[node] = bases[source]
        elif node.all_input_nodes and all(x in bases for x in node.all_input_nodes):
            bases[node] = None
    return bases


def _is_buffer(node: Node, context: Context) -> bool:
    return node in context.tensors and (
        node.op == "get_attr" or "_buffers" in compat.dynamo_source(node)
    )


def _obstacle(weight: Node | None, context: Context) -> str | None:
    if weight is None:
        return "computed on each call"
    tensor = context.tensors[weight]
    if context.effects.is_written(weight):
        return "the graph may write to it"
    if context.target is not Target.MODULE:
        if weight not in context.examples:
            return "not an input of the outermost graph"
        if not all(isinstance(size, int) for size in getattr(value(weight), "shape", ())):
            return "its shape is dynamic"
    # The real parameter behind a fake or meta one is judged when the graph runs.
    is_stand_in = compat.fake_mode_of(tensor) or tensor.is_meta
    if is_stand_in and nodes.is_parameter(weight, context.tensors):
        return None
    return cache.why_not_cached(tensor)


def _wants_value_only(user: Node, position: int) -> bool:
    if user.target is casts.reuse:
        return position == 1
    if user.target in (half.linear, half.matmul):
        return position == 3
    return op_name(user) in lists.RECURRENT and operands.roles(user).get(position) is Role.ROUNDED


class _Hoister:
    def __init__(self, graph: Graph, context: Context, weights: list[Node]) -> None:
        self.graph, self.retype = graph, builder.Retyper(context.policy.dtype)
        self.copies: dict[Node, Node] = {}
        policy = context.policy
        inputs = graph.find_nodes(op="placeholder")
        top = inputs[-1].next if inputs else next(iter(graph.nodes))
        # A module reads an attribute anew for each use.
        distinct = {weight.target: weight for weight in weights}
        with graph.inserting_before(top):
            read = [x if x.op == "placeholder" else graph.node_copy(x) for x in distinct.values()]
            fetch = graph.call_function(
                cache.half_copies, (read, policy.dtype, policy.weight_cache)
            )
            items = {
                target: graph.call_function(operator.getitem, (fetch, index))
                for index, target in enumerate(distinct)
            }
        for weight in weights:
            self.copies[weight] = items[weight.target]
            builder.set_value(items[weight.target], self.retype(value(weight)), like=weight)
        if all(value(item) is not None for item in items.values()):
            builder.set_value(fetch, [value(item) for item in items.values()], like=weights[0])

    def copy_of(self, view: Node) -> Node:
        if view not in self.copies:
            source = self.copy_of(view.all_input_nodes[0])
            with self.graph.inserting_after(view):
                self.copies[view] = replayed = self.graph.node_copy(view)
            replayed.update_arg(0, source)
            builder.set_value(replayed, self.retype(value(view)), like=view)
        return self.copies[view]

    def hoist(self, cast: Node) -> None:
        source = cast.all_input_nodes[0]
        copy = self.copy_of(source)

        def swap(argument: Any) -> Any:
            return torch.fx.map_arg(argument, lambda x: copy if x is cast else x)

        for user in list(cast.users):
            user.args = tuple(
                swap(argument) if _wants_value_only(user, position) else argument
                for position, argument in enumerate(user.args)
            )
        if cast.users:
            cast.target, cast.args = casts.reuse, (source, copy)
        else:
            self.graph.erase_node(cast)


def _note(reason: str, skipped: list[Node], context: Context) -> str:
    modules = list(dict.fromkeys(context.scopes_of(x)[0].name or "(model)" for x in skipped))
    named, more = modules[:_MOST_MODULES_NAMED], len(modules) - _MOST_MODULES_NAMED
    where = ", ".join(named) + (f" and {more} more" if more > 0 else "")
    return f"A weight is not cached in {where}: {reason}."


def hoist_weights(graph: Graph, context: Context) -> None:
    if context.policy.weight_cache == "off":
        return
    bases = _find_bases(graph, context)
    obstacles: dict[Node | None, str | None] = {}
    hoisted: dict[Node, Node] = {}
    skipped = collections.defaultdict(list)
    for cast in context.walk(node for node in graph.nodes if node.target is casts.narrow):
        if (source := cast.args[0]) not in bases:
            continue
        weight = bases[source]  # type: ignore[index]
        if weight not in obstacles:
            obstacles[weight] = _obstacle(weight, context)
        # A "view" such as `reshape` may be a copy, and be written while its source is not.
        reason = obstacles[weight] or (
            "computed on each call" if context.effects.is_written(cast.all_input_nodes[0]) else None
        )
        if reason:
            skipped[reason].append(cast)
        elif weight:
            hoisted[cast] = weight
    context.notes += [_note(reason, found, context) for reason, found in skipped.items()]
    if not hoisted:
        return
    hoister = _Hoister(graph, context, list(dict.fromkeys(hoisted.values())))
    for cast in context.walk(hoisted):
        hoister.hoist(cast)
    context.cached = {cast: context.tensors[weight] for cast, weight in hoisted.items()}
