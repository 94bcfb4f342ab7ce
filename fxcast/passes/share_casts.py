"""Keep one cast per value.

A cast stays valid until its source, or an alias of it, is written. Only the value is shared: each
use keeps its own edge back to the source, because a gradient summed in half stops growing at 2048.
"""

import collections
from collections.abc import Hashable

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import nodes, operands
from fxcast.analysis.effects import GRAD_SWITCH, switches_mode
from fxcast.analysis.nodes import op_name
from fxcast.analysis.operands import Role
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.policy import lists
from fxcast.runtime import casts


class _Values:
    """Numbers values so that two reads of a parameter, or two equal views, count as one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._first: dict[Hashable, Node] = {}
        self._same: dict[Node, Node] = {}

    def add(self, node: Node) -> None:
        key: Hashable
        if node.op == "get_attr":
            tensor = self._context.tensors.get(node)
            key = node.target if tensor is None else id(tensor)
        elif op_name(node) in lists.VIEWS and not self._context.effects.is_written(node):
            if any(map(self._context.effects.is_written, node.all_input_nodes)):
                return
            key = (node.target, repr(map_arg((node.args, node.kwargs), self.of)))
        else:
            return
        self._same[node] = self._first.setdefault(key, node)

    def of(self, node: Node) -> Node:
        return self._same.get(node, node)


def _share(cast: Node, copy: Node, context: Context) -> None:
    (user,) = cast.users
    source = cast.args[0]
    context.shared[user] = context.shared.get(user, 0) + 1
    if op_name(user) in lists.RECURRENT and cast in operands.with_role(user, Role.ROUNDED):
        builder.replace(cast, copy)
    else:
        cast.target, cast.args = casts.reuse, (source, copy)


def share_casts(graph: Graph, context: Context) -> None:
    effects, values = context.effects, _Values(context)
    copies: dict[Hashable, dict[Hashable, Node]] = collections.defaultdict(dict)
    for node in context.walk(graph.nodes):
        values.add(node)
        source = node.args[0] if node.args else None
        if node.target is casts.widen:
            assert isinstance(source, Node)
            copies[effects.memory(node)][casts.narrow, node] = source
        elif node.target in (casts.narrow, casts.narrow_mask):
            assert isinstance(source, Node)
            key = (node.target, values.of(source))
            copy = copies[effects.memory(source)].setdefault(key, node)
            if copy is not node and node.target is casts.narrow:
                _share(node, copy, context)
            elif copy is not node and _has_no_gradient(source):
                builder.replace(node, copy)
        elif switches_mode(node) and op_name(node) != GRAD_SWITCH:
            # A copy made in inference mode, or on another stream, is of no use outside it.
            if not op_name(node).endswith("_autocast"):
                copies.clear()
        for memory in effects.writes(node):
            copies.pop(memory, None)


def _has_no_gradient(node: Node) -> bool:
    return not getattr(nodes.value(node), "requires_grad", True)
