"""Which loops are over time, and so worth a scan or a note.

A misfit can end a step's trace before it has shown that, so a note waits for the unrolled steps.
"""

import collections
import operator
from typing import Any

from torch._dynamo import variables
from torch.fx import Node

from fxcast.analysis import effects, nodes
from fxcast.capture.loops import dynamo
from fxcast.capture.loops.dynamo import Size
from fxcast.torch_internals import memory

SHORTEST_OF_ANY_KIND = 16
"""A loop with a fixed length below this is rolled only if it is like a cell's."""
_MOST_NODES_OF_A_CELL = 200
_FEWEST_ROWS = 3
"""Two pieces of a tensor may as well be its halves."""
_INDEXING = ("getitem", "select", "narrow", "unbind", "split", "chunk", "tensor_split")


def is_short(length: Size | None) -> bool:
    return length is not None and dynamo.is_static(length) and length < SHORTEST_OF_ANY_KIND


def is_over_time(is_short: bool, has_state: bool, has_sequence: bool, calls: int) -> bool:
    """A few rounds of a large block, or over separate items, are best compiled as they are."""
    is_small = calls <= _MOST_NODES_OF_A_CELL
    return has_state and has_sequence and is_small if is_short else has_state or is_small


def _tensors_of(node: Node) -> list[Any]:
    return list(nodes.tensors_in(nodes.value(node)))


def can_hold_note(node: Node) -> bool:
    """Dynamo drops sizes and items that turn out to be unused."""
    return nodes.is_call(node) and bool(_tensors_of(node)) and node.target is not operator.getitem


def _listed(tx: Any) -> int:
    held = (*tx.symbolic_locals.values(), *tx.stack)
    return sum(len(x.items) for x in held if type(x) is variables.ListVariable)


class UnrolledSteps:
    """What the steps of a loop show as Dynamo unrolls it."""

    def __init__(self, tx: Any, is_short: bool) -> None:
        self._tx, self._graph, self._is_short = tx, dynamo.output().graph, is_short
        self._seen, self._listed = set(self._graph.nodes), _listed(tx)
        self._changed: set[Node] = set()
        """The tensors that the steps so far have computed or written."""
        self._indices: dict[Node, set[str]] = collections.defaultdict(set)
        self._has_state = self._has_sequence = False
        self._holder: Node | None = None

    def end_step(self) -> Node | None:
        """A node for the note, once they have shown a loop over time."""
        calls = self._new_calls()
        earlier = self._changed.copy()
        for node in calls:
            # A row is assigned whatever the others hold.
            read = node.all_input_nodes[node.target is operator.setitem :]
            self._has_state |= not earlier.isdisjoint(read)
            if nodes.op_name(node) in _INDEXING and self._changed.isdisjoint(read):
                self._note_row(node)
            elif _tensors_of(node):
                self._changed.add(node)
            if effects.is_in_place(node):
                self._changed.update(effects.written_operands(node))
        before, self._listed = self._listed, _listed(self._tx)
        self._has_sequence |= bool(earlier) and self._listed > before
        self._holder = self._holder or next(filter(can_hold_note, calls), None)
        is_shown = is_over_time(self._is_short, self._has_state, self._has_sequence, len(calls))
        return self._holder if calls and is_shown else None

    def _new_calls(self) -> list[Node]:
        new = []
        for node in reversed(self._graph.nodes):
            if node in self._seen:
                break
            new.append(node)
        self._seen.update(new)
        return list(filter(nodes.is_call, reversed(new)))

    def _note_row(self, node: Node) -> None:
        whole = node.all_input_nodes[0]
        if _tensors_of(node) and not any(map(memory.is_parameter_or_view, _tensors_of(whole))):
            self._indices[whole].add(str((node.args[1:], node.kwargs)))
            self._has_sequence |= len(self._indices[whole]) >= _FEWEST_ROWS
