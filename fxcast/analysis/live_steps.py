"""The steps at which eager code's backward would enter each node of a loop's step.

It does not enter what only feeds an output that was dropped, a last state that nothing reads, or a
result that is detached. Every span here may be too wide, and none is too narrow.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import SymInt
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.analysis import nodes
from fxcast.analysis.effects import ARGUMENTS, Effects, exposes_operands
from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.policy import lists
from fxcast.torch_internals import fakes


class Span(NamedTuple):
    """Of steps, with both ends. A negative one counts from the end, as an index does."""

    first: int
    last: int

    def joined(self, other: "Span") -> "Span":
        firsts, lasts = zip(self, other, strict=True)
        return Span(
            min(firsts) if _count_alike(*firsts) else 0, max(lasts) if _count_alike(*lasts) else -1
        )


EVERY_STEP, _LAST_STEP = Span(0, -1), Span(-1, -1)


def _count_alike(one: int, other: int) -> bool:
    return (one < 0) == (other < 0)


def _stops_gradients(node: Node) -> bool:
    tensors = list(nodes.tensors_in(value(node)))
    is_discrete = tensors and not any(x.is_floating_point() or x.is_complex() for x in tensors)
    return is_discrete or op_name(node) == "detach" or op_name(node) in lists.QUERIES


class _Backward:
    """The ways that gradients take through a graph: to operands, and to the writes before them."""

    def __init__(self, graph: Graph) -> None:
        self._effects, self._last_writes = Effects(graph, {}), dict[Hashable, Node]()
        self._earlier: dict[Node, list[Node]] = {}
        self._seen_outside: list[Node] = []
        group, kept = self._effects.group, set[Hashable]()
        for node in graph.nodes:
            written = set(map(group, self._effects.written_by(node)))
            operands = [] if _stops_gradients(node) and not written else node.all_input_nodes
            self._earlier[node] = [x for operand in operands for x in self._makers_of(operand)]
            self._last_writes |= dict.fromkeys(written, node)
            if is_inspector := nodes.is_call(node) and exposes_operands(node):
                kept.update(map(group, operands))
            if is_inspector or written & kept or ARGUMENTS in self._effects.writes(node):
                self._seen_outside.append(node)

    def _makers_of(self, node: Node) -> list[Node]:
        return [node, *filter(None, [self._last_writes.get(self._effects.group(node))])]

    def spread(
        self, results: Iterable[tuple[Node, Span]], updates: Mapping[Node, Node]
    ) -> dict[Node, Span]:
        """`updates` gives the result that each state was, one step earlier."""
        spans, waiting = dict[Node, Span](), [(x, EVERY_STEP) for x in self._seen_outside]
        waiting += [(x, span) for result, span in results for x in self._makers_of(result)]
        while waiting:
            node, span = waiting.pop()
            if (span := span.joined(spans.get(node, span))) != spans.get(node):
                spans[node] = span
                waiting += [(earlier, span) for earlier in self._earlier[node]]
                if node in updates and span.last != 0:
                    waiting += [(x, Span(0, span.last - 1)) for x in self._makers_of(updates[node])]
        return spans


def _position(index: Any, count: Any) -> Any:
    """Counted from the start. None unless that holds for every length."""
    if type(index := value(index) if isinstance(index, Node) else index) not in (int, SymInt):
        return None
    position = index + count if statically_known_true(index < 0) else index
    return position if statically_known_true(position >= 0) else None


def _key_of(user: Node, rows: Node) -> Any:
    """What `user` indexes the first dimension of `rows` with, if that is all it does."""
    if op_name(user) == "select" and user.args[:2] == (rows, 0):
        return user.args[2]
    key = user.args[1] if op_name(user) == "getitem" and user.args[0] is rows else None
    return key[0] if isinstance(key, tuple) and len(key) == 1 else key


def _keeps_rows(permute: Node) -> bool:
    order = nodes.argument(permute, 1, "dims")
    return (order[0] if isinstance(order, tuple | list) else order) == 0


def _steps_read(
    rows: Node, first: Any, stride: int, reached: Mapping[Node, Span]
) -> Iterator[tuple[Any, Any]]:
    """Follows what capture makes of a list's items. `first` is the step of the first row."""
    count = value(rows).shape[0]
    for user in (x for x in rows.users if x in reached):
        name, key = op_name(user), _key_of(user, rows)
        is_slice = isinstance(key, slice) and key.step in (None, 1)
        start = _position(key.start or 0 if is_slice else key, count)
        if start is not None and is_slice:
            yield from _steps_read(user, first + stride * start, stride, reached)
        elif start is not None:
            yield (first + stride * start,) * 2
        elif name == "clone" or (name == "permute" and _keeps_rows(user)):
            yield from _steps_read(user, first, stride, reached)
        elif name == "flip" and user.args[1:] == (0,):
            yield from _steps_read(user, first + stride * (count - 1), -stride, reached)
        elif name == "cat" and user.args[1:] == (0,):
            pieces = nodes.nodes_in(user.args[0])
            for place in (i for i, piece in enumerate(pieces) if piece is rows):
                before = sum(value(piece).shape[0] for piece in pieces[:place])
                yield from _steps_read(user, first - stride * before, stride, reached)
        else:
            yield (first, first + stride * (count - 1))[::stride]


def _span(first: Any, last: Any, length: Any) -> Span:
    """An end that is at no fixed distance from the start or the end of the loop is given up."""

    def from_start(step: Any) -> list[int]:
        return [max(x, 0) for x in [fakes.expression(step)] if type(x) is int]

    def from_end(step: Any) -> list[int]:
        return [min(x, -1) for x in [fakes.expression(step - length)] if type(x) is int]

    firsts, lasts = from_start(first) + from_end(first), from_end(last) + from_start(last)
    return Span(firsts[0] if firsts else 0, lasts[0] if lasts else -1)


def live_steps(loop: Loop) -> dict[Node, Span | None]:
    """For each node that the backward of a scan enters. None where eager code never would."""
    outer, step, sources = loop.node.graph, _Backward(loop.graph), list[tuple[Node, Span]]()
    reached = _Backward(outer).spread([(outer.output_node(), EVERY_STEP)], {})
    for index, result in enumerate(loop.results):
        for item in (x for x in loop.items(index) if x in reached):
            if index < loop.state_count:
                sources.append((result, _LAST_STEP))
            else:
                read = _steps_read(item, 0, 1, reached)
                sources += [(result, _span(*ends, loop.traced_length)) for ends in read]
    updates = dict(zip(loop.operands(Group.STATES), loop.results, strict=False))
    entered = step.spread([(loop.graph.output_node(), EVERY_STEP)], {})
    spans = step.spread(sources, updates)
    return {node: spans.get(node) for node in entered}
