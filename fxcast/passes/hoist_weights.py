"""Take the half value of each parameter from the weight cache.

One node at the top of the graph fetches every copy. The cast of a view of a parameter becomes the
same view of its copy, or a window on it. Copies have no history, so a use that needs a
gradient gets its own edge to the float32 source.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast.analysis import recurrences, weight_casts
from fxcast.analysis.facts import Target
from fxcast.analysis.nodes import value
from fxcast.formats import Flat
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.runtime import cache, casts, copies
from fxcast.runtime.frozen import FrozenWeight

_MOST_MODULES_NAMED = 3


def _buffers(indices: dict[Node, int], context: Context) -> list[cache.Layout]:
    """The stacks whose weights can lie in one buffer. No weight can lie in two places."""
    found: list[cache.Layout] = []
    taken: set[int] = set()
    for node, decision in context.plan.items():
        if (buffer := decision.kernel.buffer) is None:
            continue
        call = recurrences.call_of(node)
        size = len(call.rounded) // call.layers * buffer.layers
        for start in range(0, len(call.rounded), size):
            members = tuple(indices[x] for x in call.rounded[start : start + size] if x in indices)
            if len(set(members) - taken) == size:
                taken.update(members)
                found.append((buffer.key, members))
    return found


class _Hoister:
    def __init__(self, graph: Graph, context: Context, steady: dict[Node, Node]) -> None:
        self.graph, self.context, self.steady = graph, context, steady
        self.retype = builder.Retyper(context.policy.dtype)
        # A module reads an attribute anew for each use.
        distinct = {weight.target: weight for weight in steady.values()}
        order = {target: index for index, target in enumerate(distinct)}
        whole = {cast: order[x.target] for cast, x in steady.items() if cast.args[0] is x}
        may_be_on_cuda = context.target is Target.MODULE or any(
            Flat.serves(context.tensors[weight]) for weight in steady.values()
        )
        buffers = _buffers(whole, context) if may_be_on_cuda else []
        inputs = graph.find_nodes(op="placeholder")
        with graph.inserting_before(inputs[-1].next if inputs else next(iter(graph.nodes))):
            items = self.fetch(list(distinct.values()), buffers)
        self.copies = {weight: items[order[weight.target]] for weight in steady.values()}

    def fetch(self, sources: list[Node], buffers: list[cache.Layout]) -> list[Node]:
        graph, policy = self.graph, self.context.policy
        formats = self.context.formats
        keys = [formats[x].key if x in formats else None for x in sources]
        layouts = [*((key, (index,)) for index, key in enumerate(keys) if key), *buffers]
        read = [x if x.op == "placeholder" else graph.node_copy(x) for x in sources]
        fetch = graph.call_function(
            cache.half_copies, (read, policy.dtype, policy.weight_cache, layouts)
        )
        items = [graph.call_function(operator.getitem, (fetch, i)) for i in range(len(sources))]
        for item, source, key in zip(items, sources, keys, strict=True):
            builder.set_value(item, self.retype(value(source), key), like=source)
        if all(value(item) is not None for item in items):
            builder.set_value(fetch, [value(item) for item in items], like=sources[0])
        return items

    def copy_of(self, view: Node) -> Node:
        if view not in self.copies:
            source = self.copy_of(view.all_input_nodes[0])
            with self.graph.inserting_after(view):
                self.copies[view] = replayed = self.graph.node_copy(view)
            replayed.update_arg(0, source)
            builder.set_value(replayed, self.retype(value(view)), like=view)
        return self.copies[view]

    def hoist_packed(self, cast: Node) -> None:
        weight, view = self.steady[cast], cast.all_input_nodes[0]
        if view is weight:
            builder.replace(cast, self.copies[weight])
            return
        shape, key = tuple(self.context.tensors[weight].shape), self.context.formats[weight].key
        cast.target = copies.window
        cast.args = (self.copies[weight], weight, view, shape, key, *self.context.windows[cast])

    def hoist(self, cast: Node) -> None:
        if cast.target is copies.pack_weight:
            return self.hoist_packed(cast)
        source = cast.all_input_nodes[0]
        copy = self.copy_of(source)

        def swap(argument: Any) -> Any:
            return torch.fx.map_arg(argument, lambda x: copy if x is cast else x)

        for user in list(cast.users):
            user.args = tuple(
                swap(argument) if weight_casts.wants_value_only(user, position) else argument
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
    frozen = {node for node, x in context.tensors.items() if isinstance(x, FrozenWeight)}
    if context.policy.weight_cache == "off" and not frozen:
        return
    steady, others = weight_casts.find_casts(graph, context)
    if context.policy.weight_cache == "off":
        steady, others = {cast: x for cast, x in steady.items() if x in frozen}, {}
    context.notes += [_note(reason, found, context) for reason, found in others.items()]
    if not steady:
        return
    hoister = _Hoister(graph, context, steady)
    for cast in context.walk(steady):
        hoister.hoist(cast)
    context.cached = {cast: context.tensors[weight] for cast, weight in steady.items()}
