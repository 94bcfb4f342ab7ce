"""Measure every op of a model, once in float32 and once under a policy.

The two runs are whole and separate, so each sees its own writes and takes its own branches. Their
graphs have the same planned nodes, and a node's n-th call in one matches its n-th in the other.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes, operands
from fxcast.analysis.half_regions import result_of
from fxcast.analysis.operands import Role
from fxcast.diagnose import statistics
from fxcast.diagnose.statistics import Statistics
from fxcast.diagnose.strict_recurrence import round_activations
from fxcast.diagnose.tracing import Runner, Traced, running_module_name
from fxcast.policy import Policy, lists
from fxcast.reporting import Row, coverage
from fxcast.reporting.records import unmatched_in_all
from fxcast.torch_internals import dispatcher, fx_graphs

_ALLOCATIONS = ("empty", "empty_like", "empty_permuted", "empty_strided")


@dataclasses.dataclass(eq=False)
class Op:
    """A planned node or, with no row, an input of a graph."""

    row: Row | None
    modules: tuple[str, ...]
    """After a graph break, one node can serve every instance of a class."""
    code: str
    is_half: bool
    operands: list["Op"]
    pinned_as: str


class Reading(NamedTuple):
    op: Op
    module: str
    result: Statistics
    operand_peak: float
    """Over what a half op rounds. Only the float32 run has it."""


Readings = dict[tuple[Op, int], Reading]
"""By op and by the number of its call, in the order that they ran."""


def _nodes(module: GraphModule) -> Iterator[tuple[tuple[str, str], Node]]:
    """Those of subgraphs too, each under a key that the other version of the graph shares."""
    for path, inner in module.named_modules():
        if isinstance(inner, GraphModule) and _is_planned(inner):
            yield from (((path, node.name), node) for node in list(inner.graph.nodes))


def _is_planned(module: GraphModule) -> bool:
    return any("fxcast_row" in node.meta for node in module.graph.nodes)


def _producers(node: Node, ops: dict[Node, Op]) -> list[Op]:
    """The nearest measured nodes before `node`."""
    found, seen, waiting = [], set(), node.all_input_nodes
    while waiting:
        if (operand := waiting.pop()) not in seen:
            seen.add(operand)
            found += [ops[operand]] if operand in ops else []
            waiting += [] if operand in ops else operand.all_input_nodes
    return found


class Probes:
    is_strict = True
    """Whether recurrent ops round what they would on a GPU."""

    def __init__(self, policy: Policy) -> None:
        self._policy = dataclasses.replace(policy, weight_cache="off")
        self._versions: dict[Traced, tuple[GraphModule, GraphModule]] = {}
        self._ops: list[Op] = []
        self._readings: Readings = {}
        self._calls: collections.Counter[Op] = collections.Counter()
        self._caller = ""

    def warn_of_unmatched(self, model: object) -> None:
        """Of the rules and pins that have matched nothing in any graph so far."""
        unmatched = unmatched_in_all([x.meta["fxcast_record"] for _, x in self._versions.values()])
        coverage.warn_of_unmatched(unmatched, model if isinstance(model, nn.Module) else None)

    def runner(self, readings: Readings, half: bool) -> Runner:
        """For one run of the model, which fills `readings`."""
        calls: collections.Counter[Op] = collections.Counter()

        def run(graph: Traced, inputs: Sequence[Any]) -> Any:
            if graph not in self._versions:
                self._versions[graph] = self._instrument(graph, inputs)
            self._readings, self._calls, self._caller = readings, calls, running_module_name()
            try:
                return fx_graphs.call_quietly(self._versions[graph][half], *inputs)
            finally:
                # A checkpointed subgraph runs again in the backward.
                self._readings = {}

        return run

    def _read(self, index: int, result: Any, rounded: list[Any]) -> None:
        # `cond` and `vmap` also call their subgraphs on tensors that have no values.
        if dispatcher.is_recording_ops():
            return
        with dispatcher.without_autocast():
            summary, operand_peak = statistics.summarize(result), statistics.peak(rounded)
        if summary is not None:
            op = self._ops[index]
            self._readings[op, self._calls[op]] = Reading(
                op, self._module(op), summary, operand_peak
            )
            self._calls[op] += 1

    def _module(self, op: Op) -> str:
        running = (name for name in op.modules if f"{name}.".startswith(f"{self._caller}."))
        return next(running, op.modules[0])

    def _points(self, wide: Node, narrow: Node) -> tuple[Node, Node | None] | None:
        """Where to read a node in each version of its graph, if at all."""
        is_weight = wide.op == "placeholder" and "_parameters" in fx_graphs.dynamo_source(wide)
        return None if is_weight else (wide, result_of(narrow))

    def _instrument(self, graph: Traced, inputs: Sequence[Any]) -> tuple[GraphModule, GraphModule]:
        wide, narrow = (graph.rewrite(inputs, self._policy, half) for half in (False, True))
        twins, ops = dict(_nodes(narrow)), dict[Node, Op]()
        allocations = [x for _, x in (*_nodes(wide), *twins.items()) if _is_uninitialized(x)]

        def probe(index: int, result: Any, rounded: list[Any]) -> None:
            self._read(index, result, rounded)

        for key, node in _nodes(wide):
            points = key in twins and _is_measured(node) and self._points(node, twins[key])
            if not points:
                continue
            row = twins[key].meta.get("fxcast_row")
            is_half = twins[key].meta.get("fxcast_is_half", False)
            modules = node.meta.get("fxcast_modules", ("",))
            code, producers = nodes.source(node)[1], _producers(node, ops)
            ops[node] = Op(row, modules, code, is_half, producers, nodes.pinned_as(node))
            rounded: list[Node] = (
                operands.with_role(node, Role.HALF, Role.ROUNDED, Role.EITHER) * is_half
            )
            for result, extra in zip(points, (rounded, []), strict=True):
                if result is not None:
                    with result.graph.inserting_before(_next_call(result)):
                        result.graph.call_function(probe, (len(self._ops), result, extra))
            self._ops.append(ops[node])
        for node in allocations:  # Or the two runs would differ by what the memory held before.
            with node.graph.inserting_after(node):
                node.graph.call_function(_clear, (node,))
        for module in (*wide.modules(), *narrow.modules()):
            if isinstance(module, GraphModule):
                module.recompile()
        return wide, round_activations(narrow) if self.is_strict else narrow


def _is_uninitialized(node: Node) -> bool:
    """Dynamo names a call of NumPy's `empty` after its wrapper."""
    return nodes.op_name(node).removeprefix("new_").removeprefix("wrapped_") in _ALLOCATIONS


def _clear(tensor: Tensor) -> None:
    tensor.detach().zero_()


def _is_measured(node: Node) -> bool:
    if node.op == "placeholder":
        return nodes.may_be_floating(node)
    return "fxcast_row" in node.meta and nodes.op_name(node) not in lists.VIEWS


def _next_call(node: Node) -> Node:
    node = node.next
    while node.op == "placeholder":
        node = node.next
    return node
