"""Which nodes of a step can run for all the steps at once, and which of them gain by it.

Products and lookups gain: their weight is read once. Pointwise ops cost nothing in a fused step,
and outside it a pass over memory, so they go only where those need them.
"""

from collections.abc import Collection, Iterable

import torch
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.ops.scan.beforehand import MOST_GROWTH
from fxcast.passes.loops import batching, purity
from fxcast.policy import lists
from fxcast.torch_internals import fakes

_GAINS = lists.PRODUCTS | lists.ops("embedding layer_norm one_hot rms_norm")
# At 32 times its weight, a result took as long either way. At 97, leaving the step cost 20%.
_MOST_RESULT_PER_WEIGHT = 64


def _size(node: Node) -> int:
    return sum(fakes.size_hint(x.numel()) for x in nodes.tensors_in(value(node)))


def _largest(among: Iterable[Node]) -> int:
    return max(map(_size, among), default=0)


def _is_per_step_work(node: Node) -> bool:
    """A convolution's backward has one scale for all of its input's gradient."""
    return op_name(node) in lists.CONVOLUTIONS and value(node.all_input_nodes[0]).requires_grad


def _is_bound_by_its_result(node: Node, steady: Collection[Node]) -> bool:
    """As a projection of one feature is. It gains nothing, unless the rest then gets a kernel."""
    weights = [x for x in node.all_input_nodes if x in steady]
    return (
        op_name(node) in lists.MATMULS
        and value(node).is_cpu
        and value(node).dtype == torch.float64
        and 0 < _MOST_RESULT_PER_WEIGHT * _largest(weights) < _size(node)
    )


def of_rows_alone(loop: Loop, keeps_draws: bool) -> list[Node]:
    """Those that depend on no state, unless all steps of one would dwarf what the loop holds."""
    steady, found = purity.steady_nodes(loop), dict.fromkeys(rows := loop.operands(Group.ROWS))
    limit = MOST_GROWTH * _largest([*rows, *loop.results])
    for node in purity.pure_nodes(loop, keeps_draws):
        given = batching.data_operands(node)
        if all(x in steady or x in found for x in given) and batching.rule_for(node, found):
            room = limit if op_name(node) in _GAINS else sum(_size(x) for x in given if x in found)
            stays = _is_per_step_work(node) or _is_bound_by_its_result(node, steady)
            if _size(node) <= room and not stays:
                found[node] = None
    return [node for node in found if node not in rows]


def for_outputs_alone(loop: Loop, keeps_draws: bool) -> list[Node]:
    """Those that lead to no state, under the same limit."""
    steady, found = purity.steady_nodes(loop), list[Node]()
    varying, updates = set(loop.graph.nodes) - steady, loop.results[: loop.state_count]
    limit = MOST_GROWTH * _largest([*loop.operands(Group.ROWS), *loop.results[len(updates) :]])
    for node in reversed(purity.pure_nodes(loop, keeps_draws)):
        if node not in updates and all(x in found or x.op == "output" for x in node.users):
            given = batching.varying_operands(node, varying)
            if batching.rule_for(node, varying) and _largest([node, *given]) <= limit:
                found += [] if _is_per_step_work(node) else [node]
    return found[::-1]


def leading_to(ends: Iterable[Node], among: list[Node]) -> set[Node]:
    found = set(ends).intersection(among)
    for node in reversed(among):
        if not found.isdisjoint(node.users):
            found.add(node)
    return found


def following(starts: Iterable[Node], among: list[Node]) -> set[Node]:
    found = set(starts).intersection(among)
    for node in among:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def that_gain(among: Collection[Node]) -> list[Node]:
    return [node for node in among if op_name(node) in _GAINS]
