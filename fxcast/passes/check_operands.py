"""Have each product of a transformed module look at its real operands before it takes them in half.

Dynamo compiles again for another kind of tensor. A module from `transform` has one plan for all,
and may later get a sparse or quantised operand that the plan would have left in float32.
"""

import operator
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import half_regions, nodes, operands
from fxcast.analysis.facts import Target
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.policy import lists
from fxcast.runtime import casts, half, scales

_UNCHECKED = lists.FOLLOW | lists.RECURRENT | lists.ops("cat stack")
"""These take operands of mixed dtypes."""


def _entry_of(operand: Node) -> tuple[Any, Any] | None:
    """The source and the copy behind an operand that has entered a region of scaled gradients."""
    if (
        operand.target is not operator.getitem
        or operand.all_input_nodes[0].target is not scales.enter
    ):
        return None
    entered: Any = operand.all_input_nodes[0].args
    index: Any = operand.args[1]
    return entered[0][index - 1], entered[1][index - 1]


def _rounded(operand: Node) -> Node:
    """An operand as it was before it was widened for an emulated product."""
    if entry := _entry_of(operand):
        return _rounded(entry[1])
    return operand.all_input_nodes[0] if operand.target is half.emulated else operand


def _source(operand: Node) -> Any:
    if entry := _entry_of(operand):
        return entry[0]
    if operand.target in (half.emulated, casts.mute_masked_rows):
        return _source(operand.all_input_nodes[0])
    return half_regions.before_cast(operand)


def _check(node: Node, context: Context) -> None:
    if half_regions.is_rewritten(node):
        rounded, given = node.args[3], nodes.nodes_in(node.args)
        checked = [_rounded(x) for x in nodes.nodes_in((node.args[0], node.args[2], rounded))]
    else:
        rounded, given = None, operands.with_role(node, Role.HALF, Role.MASK)
        checked = list(map(_rounded, given))
    rounding = half_regions.result_of(node)
    given = list(dict.fromkeys([*given, *(rounding.all_input_nodes[1:] * (rounding is not node))]))
    sources = [_source(node.args[1] if x is rounded else x) for x in given]  # type: ignore[arg-type]
    chosen = builder.call(node, casts.half_or_source, given, sources, checked, context.policy.dtype)
    items = {
        x: builder.call(node, operator.getitem, chosen, index, traced=value(x))
        for index, x in enumerate(given)
    }
    for user in {node, rounding}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: items.get(x, x))


def check_operands(graph: Graph, context: Context) -> None:
    if context.target is not Target.MODULE:
        return
    for node in context.walk(x for x, decision in context.plan.items() if decision.half):
        is_unchecked = op_name(node) in _UNCHECKED or operands.is_library_kernel(node)
        if not is_unchecked and not context.is_distributed(node):
            with graph.inserting_before(node):
                _check(node, context)
