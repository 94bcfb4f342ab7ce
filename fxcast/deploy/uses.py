"""Where a value's numbers end up in a rewritten graph, and whether all are rounded there."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxcast.analysis import nodes, recurrences, weight_reads
from fxcast.analysis.loops import Group, Loop, is_loop
from fxcast.analysis.nodes import op_name, value
from fxcast.cells.call import CELL_OF, position
from fxcast.policy import lists
from fxcast.runtime import casts, copies, half

_MOVES = lists.VIEWS | lists.DROPOUTS | lists.ops("cat clone flip index index_select pack")
"""Give values of their first argument as they are."""
_WITH_BODIES = lists.ops("cond tag_activation_checkpoint wrap_with_set_grad_enabled")
_CASTS = (casts.narrow, casts.reuse, copies.pack_weight)


class Use(NamedTuple):
    operand: Node
    user: Node
    place: int | str


def _inside(call: Node, operand: Node) -> list[Node]:
    """The placeholders that stand for an operand in the subgraphs of a call."""
    if is_loop(call):
        given = Loop(call).operands(Group.ROWS, Group.CONSTANTS, Group.COPIES)
        is_state = operand in Loop(call).operands(Group.STATES).values()
        return [] if is_state else [inner for inner, outer in given.items() if outer is operand]
    if op_name(call) not in _WITH_BODIES:
        return []
    operands = [x for x in nodes.nodes_in(call.args) if x not in nodes.bodies(call)]
    bodies = (nodes.attribute(x).graph.find_nodes(op="placeholder") for x in nodes.bodies(call))
    pairs = (pair for body in bodies for pair in zip(body[::-1], operands[::-1], strict=False))
    return [inner for inner, outer in pairs if outer is operand]


def _passed_on(use: Use) -> list[Node]:
    is_cast = use.user.target in _CASTS or any(isinstance(x, torch.dtype) for x in use.user.args)
    if op_name(use.user) in _MOVES and use.place == 0 and not is_cast:
        return [use.user]
    return _inside(use.user, use.operand)


def of(source: Node) -> Iterator[Use]:
    """The uses of a node's values, beyond the ops that only pass them on."""
    seen, waiting = {source}, [source]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            for place, argument in nodes.arguments(user).items():
                if node not in nodes.nodes_in(argument) or op_name(user) in lists.QUERIES:
                    continue
                if not (onward := _passed_on(use := Use(node, user, place))):
                    yield use
                waiting += [x for x in onward if x not in seen and nodes.may_be_floating(x)]
                seen.update(onward)


def _is_half(node: Any) -> bool:
    return getattr(value(node), "dtype", None) in casts.HALF_DTYPES


def is_rounding(use: Use, dtype: torch.dtype) -> bool:
    if op_name(use.user) in ("to", "_to_copy"):
        return use.place == 0 and getattr(value(use.user), "dtype", None) == dtype
    return use.user.target in _CASTS


def takes_half(use: Use, dtype: torch.dtype) -> bool:
    """Whether a use belongs to a half op, which takes the operand in half as well."""
    _, user, place = use
    name = op_name(user)
    if is_rounding(use, dtype):
        return True
    if user.target in (half.linear, half.matmul):
        return place in (1, 4) and _is_half(user.args[3])
    if not nodes.is_fxcast_op(user):
        return False
    if name in ("linear", "sru"):
        return place == 1 and _is_half(user.args[3 if name == "linear" else 0])
    is_half = name in CELL_OF and _is_half(recurrences.call_of(user).rounded[0])
    return is_half and place in (position(name, "input"), position(name, "weights"))


def is_lookup(use: Use) -> bool:
    return weight_reads.indices_of(use.user, use.operand) is not None


def reads_values(use: Use) -> bool:
    """Not so `weight.new_zeros`, or the check of a dtype in an exported graph."""
    name = op_name(use.user)
    is_template = name.startswith("new_") or name.endswith("_like")
    return not (use.place == 0 and (is_template or name == "_assert_tensor_metadata"))


def past_lookups(uses: Iterable[Use]) -> Iterator[Use]:
    """Those that read values, with each lookup replaced by the uses of its rows."""
    for use in filter(reads_values, uses):
        yield from past_lookups(of(use.user)) if is_lookup(use) else [use]
