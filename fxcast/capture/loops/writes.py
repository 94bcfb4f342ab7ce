"""A step writes to none of its inputs, so it writes to copies of them and returns those."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from fxcast.analysis import effects
from fxcast.analysis.effects import Effects
from fxcast.analysis.nodes import value
from fxcast.capture.loops import dynamo
from fxcast.capture.loops.body import Body
from fxcast.reporting.unrolled import Reason


def _writes(traced: Effects, node: Node) -> list[Hashable]:
    return [traced.group(x) for x in traced.written_by(node) if isinstance(value(x), torch.Tensor)]


def _cause_of_hidden_write(node: Node) -> Reason:
    if effects.is_in_place(node):
        return Reason.WRITE
    return Reason.TRANSFORM if effects.has_function_transform(node.graph) else Reason.STATISTICS


class Writes:
    def __init__(self, body: Body, graph: Graph) -> None:
        rows = {row.variable.as_proxy().node for row in body.rows.values()}
        self._graph, self._traced = graph, Effects(graph, {})
        self.inputs = [node for node in body.tracer.before if body.is_written(node)]
        # A version shows most writes, but not one that depends on strides or is hidden in an op.
        seen = {self._traced.group(node) for node in self.inputs}
        unseen = {self._traced.group(node) for node in body.tracer.before} - seen
        for node in graph.nodes:
            if unseen.intersection(_writes(self._traced, node)):
                raise body.misfit(_cause_of_hidden_write(node))
        if body.records_gradients and any(
            isinstance(value(x), nn.Parameter) and value(x).requires_grad for x in self.inputs
        ):
            raise body.misfit(Reason.PARAMETER)
        assigned = {node: self._take_assignment(node) for node in self.inputs if node in rows}
        copies = {node: self._copy(node) for node in self.inputs if not assigned.get(node)}
        self.afterwards = copies | {x: copies.get(y, y) for x, y in assigned.items() if y}
        """The node that holds each written input's value at the end of the step."""

    def _take_assignment(self, row: Node) -> Node | None:
        """If all that happens to a row is `row[...] = value`, erase that and return the value."""
        if len(row.users) != 1 or any(map(effects.switches_mode, self._graph.nodes)):
            return None
        (user,) = row.users
        if user.target is not operator.setitem or user.args[0] is not row:
            return None
        key: Any = user.args[1]
        assigned: Any = user.args[2]
        is_basic = all(
            x in (None, ..., 0, slice(None)) for x in (key if type(key) is tuple else [key])
        )
        if not is_basic or assigned is row or not isinstance(value(assigned), torch.Tensor):
            return None
        with dynamo.faking():
            target = value(row)[key]
        is_whole = dynamo.are_equal([target.numel()], [value(row).numel()])
        if not is_whole or not dynamo.are_equal(target.shape, value(assigned).shape):
            return None
        group = self._traced.group(assigned)
        if any(node > user and group in _writes(self._traced, node) for node in self._graph.nodes):
            return None
        self._graph.erase_node(user)
        return assigned

    def _copy(self, placeholder: Node) -> Node:
        """Every use of an input becomes one of the copy."""
        first_call = next(node for node in self._graph.nodes if node.op != "placeholder")
        with self._graph.inserting_before(first_call):
            copy = self._graph.call_method("clone", (placeholder,))
        placeholder.replace_all_uses_with(copy, lambda user: user is not copy)
        written = value(placeholder)
        source = next(iter(copy.users), placeholder).meta
        copy.meta = {x: source[x] for x in ("stack_trace", "nn_module_stack") if x in source}
        copy.meta["example_value"] = written
        return copy
