"""Move nodes out of a step: to before the loop, or to after it."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import value
from fxcast.passes.loops import batching, edits, purity


class _Mover:
    def __init__(self, loop: Loop, moved: Collection[Node] = ()) -> None:
        self._loop, self._moved, self._steady = loop, moved, purity.steady_nodes(loop)
        self._batcher = batching.Batcher(loop, self.outside)
        self._found: dict[Node, Node] = loop.operands(Group.ROWS, Group.CONSTANTS)

    def outside(self, node: Node) -> Node:
        """A node of the step in the graph around it, where it is stacked unless it is steady."""
        if node not in self._found:
            self._found[node] = self._build(node)
        return self._found[node]

    def _build(self, node: Node) -> Node:
        if node in self._steady:
            return self._loop.node.graph.node_copy(node, self.outside)
        if node not in self._moved:
            return edits.add_output(self._loop, node)
        varying = [x for x in batching.data_operands(node) if x not in self._steady]
        rule = batching.rule_for(node, varying)
        assert rule is not None
        return rule(self._batcher, node, varying)


def _hand_in(loop: Loop, moved: Collection[Node], group: Group) -> None:
    """The step gets, as an operand, each moved value that it still reads."""
    mover, kinds = _Mover(loop, moved), (Tensor,) if group is Group.ROWS else (Tensor, torch.SymInt)
    staying = set[Node]()
    for node in reversed(list(loop.graph.nodes)):
        if node not in moved:
            staying.add(node)
        elif staying.isdisjoint(node.users):
            continue
        elif isinstance(value(node), kinds):
            with loop.node.graph.inserting_before(loop.node):
                operand = mover.outside(node)
            node.replace_all_uses_with(
                edits.add_operand(loop, group, operand, node), staying.__contains__
            )
        else:
            staying.add(node)
    purity.prune(loop, moved)


def hoist_steady(loop: Loop) -> None:
    """What is the same at each step runs once, before the loop."""
    _hand_in(loop, set(filter(nodes.is_call, purity.steady_nodes(loop))), Group.CONSTANTS)


def move_before(loop: Loop, moved: Collection[Node]) -> None:
    """They must depend on nothing but the rows, steady values and each other."""
    _hand_in(loop, moved, Group.ROWS)


def move_after(loop: Loop, moved: Collection[Node]) -> None:
    """They must lead to nothing but outputs and each other. An output that is a row goes too."""
    mover, rows = _Mover(loop, moved), loop.operands(Group.ROWS)
    outputs = list(enumerate(loop.results))[loop.state_count :]
    with loop.node.graph.inserting_before(edits.gather_items(loop)):
        for index, inner in outputs:
            if inner in moved or inner in rows:
                edits.replace_result(loop, index, mover.outside(inner))
    purity.prune(loop, moved)
