"""The parts of a node that calls `runtime.loops.loop`, and of its step."""

import dataclasses
import enum
import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fxcast.analysis import nodes
from fxcast.runtime import casts
from fxcast.runtime.loops import loop
from fxcast.torch_internals import fakes

_SPANS_STEPS = "fxcast_spans_steps"


class Group(enum.IntEnum):
    """Of a step's arguments, by its position among the loop's."""

    STATES = 2
    ROWS = 3
    CONSTANTS = 4
    COPIES = 5


@dataclasses.dataclass(frozen=True)
class Loop:
    """Reads the graphs anew each time, so it stays true while they are edited."""

    node: Node

    @property
    def step(self) -> GraphModule:
        return nodes.attribute(self.node.all_input_nodes[0])

    @property
    def graph(self) -> Graph:
        return self.step.graph

    @property
    def length(self) -> Any:
        return self.node.args[1]

    @property
    def traced_length(self) -> Any:
        return nodes.value(self.length) if isinstance(self.length, Node) else self.length

    def operands(self, *groups: Group) -> dict[Node, Any]:
        """By the step's placeholder: what the loop is given, in those groups or else in all."""
        placeholders = (node for node in self.graph.nodes if node.op == "placeholder")
        given: Any = zip(Group, self.node.args[Group.STATES :], strict=False)
        pairs = [(group, next(placeholders), x) for group, items in given for x in items]
        return {inner: outer for group, inner, outer in pairs if group in (groups or Group)}

    @property
    def results(self) -> list[Node]:
        """Of the step: the next states, and then the outputs."""
        return nodes.nodes_in(self.graph.output_node().args)

    @property
    def state_count(self) -> int:
        return len(self.node.args[Group.STATES])  # type: ignore[arg-type]

    def items(self, index: int) -> list[Node]:
        """The nodes that take one result of the loop."""
        return [user for user in self.node.users if user.args[1] == index]

    @property
    def is_unpacked(self) -> bool:
        """Whether the loop's results are only ever taken one by one."""
        return all(
            user.target is operator.getitem and isinstance(user.args[1], int) and user.args[1] >= 0
            for user in self.node.users
        )


def is_loop(node: Node) -> bool:
    return node.target is loop


def loops_in(graph: Graph) -> list[Loop]:
    return [Loop(node) for node in graph.find_nodes(op="call_function", target=loop)]


def obstacle_to(loop: Loop) -> str:
    """Why a loop must stay the Python loop that it is, if its graphs show that."""
    given = [nodes.value(x) for x in loop.node.all_input_nodes]
    tensors = list(nodes.tensors_in(given))
    if nodes.value(loop.node) is None or not tensors or not loop.is_unpacked:
        return "its graph has no traced tensors, or passes its results on as one tuple"
    if not all(map(casts.is_plain, tensors)):
        return "it reads a tensor subclass, or a tensor that is not dense"
    if any(fakes.outside_transforms(x) is not x for x in tensors):
        return "it runs under torch.func"
    if any(node.meta.get("unbacked_bindings") for node in loop.graph.nodes):
        return "a size or a number in its step depends on data"
    return ""


def has_sparse_gradient(loop: Loop) -> bool:
    """A scan adds each step's gradient to a dense total."""
    graphs = (x.graph for x in loop.step.modules() if isinstance(x, GraphModule))
    return any(
        nodes.option(node, "sparse") is True or nodes.option(node, "sparse_grad") is True
        for graph in graphs
        for node in graph.nodes
        if getattr(nodes.value(node), "requires_grad", False)
    )


def mark_as_spanning_steps(node: Node) -> None:
    node.meta[_SPANS_STEPS] = True


def spans_steps(node: Node) -> bool:
    """Whether a node was moved out of a step, and does its work for all the steps at once.

    Gradients can shrink or grow without bound along a sequence, so one scale cannot serve it.
    """
    return _SPANS_STEPS in node.meta
