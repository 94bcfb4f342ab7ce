"""Carry out the plan: every edge that changes precision gets a cast.

A half result is widened once, right where it is made, so that the cast has its grad mode and
later writes to it are seen by every consumer. Each narrowing is its own node until `share_casts`.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import nodes, operands
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.passes.plan import gives_half, is_half_value
from fxcast.policy import lists
from fxcast.runtime import casts


class _Inserter:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context, self.dtype = graph, context, context.policy.dtype
        self.retype = builder.Retyper(self.dtype)
        self.widened: dict[Node, Node] = {}
        self.traced_dtypes: dict[Node, Any] = {}

    def traced(self, operand: Node) -> Node:
        return self.widened.get(operand, operand)

    def operand(self, user: Node, role: Role, operand: Node) -> Node:
        if role is not Role.TRACED and is_half_value(operand, self.context.plan):
            return operand
        source = self.traced(operand)
        if role in (Role.TRACED, Role.EITHER) or not nodes.may_be_floating(operand):
            return source
        cast = casts.narrow_mask if role is Role.MASK else casts.narrow
        return builder.call(user, cast, source, self.dtype, traced=self.retype(value(source)))

    def traced_dtype(self, node: Node) -> Any:
        """What `node` would have given: a dtype, or a node that finds it out at run time."""
        if self.context.exact:
            return torch.float32
        data = operands.with_role(node, Role.HALF, Role.EITHER)
        sources = list(dict.fromkeys(self.traced_dtypes.get(x, x) for x in data))
        if len(sources) == 1 and data[0] in self.traced_dtypes:
            return sources[0]
        return builder.call(node, casts.traced_dtype, *sources)

    def narrow_operands(self, node: Node) -> None:
        roles, arguments = operands.roles(node), nodes.arguments(node)
        for key, role in roles.items():
            original = arguments[key]
            arguments[key] = map_arg(original, functools.partial(self.operand, node, role))
            if role is Role.MASK and getattr(arguments[key], "target", None) is casts.narrow_mask:
                first: int | str = 0 if node.args else "query"
                query, mask = arguments[first], self.traced(original)
                arguments[first] = builder.call(
                    node, casts.mute_masked_rows, query, mask, traced=value(query)
                )
        node.args = tuple(arguments[index] for index in range(len(node.args)))
        node.kwargs = {key: arguments[key] for key in node.kwargs}

    def widen_result(self, node: Node) -> None:
        self.context.half_results.add(node)
        traced = value(node)
        with self.graph.inserting_after(node):
            self.widened[node] = widened = builder.call(
                node, casts.widen, node, self.traced_dtypes[node], traced=traced
            )
        self.context.effects.join(widened, node)
        builder.set_value(node, self.retype(traced), like=node)

    def visit(self, node: Node) -> None:
        plan = self.context.plan
        if node in plan and plan[node].half:
            with self.graph.inserting_before(node):
                if gives_half(node, plan):
                    self.traced_dtypes[node] = self.traced_dtype(node)
                self.narrow_operands(node)
            if gives_half(node, plan):
                self.widen_result(node)
        elif op_name(node) not in lists.QUERIES and any(
            operand in self.widened for operand in node.all_input_nodes
        ):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), self.traced)


def insert_casts(graph: Graph, context: Context) -> None:
    inserter = _Inserter(graph, context)
    for node in context.walk(graph.nodes):
        inserter.visit(node)
    for node in reversed(graph.nodes):
        if node.target in (casts.widen, casts.traced_dtype) and not node.users:
            graph.erase_node(node)
