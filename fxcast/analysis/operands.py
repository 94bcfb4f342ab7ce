"""What an op that runs in half needs of each of its arguments."""

import enum

from torch.fx import Node

from fxcast.analysis import nodes, recurrences
from fxcast.analysis.nodes import op_name
from fxcast.cells.call import CELL_OF, position
from fxcast.policy import lists
from fxcast.torch_internals import aten


class Role(enum.Enum):
    HALF = enum.auto()
    ROUNDED = enum.auto()
    """Half, with no gradient: the op sends that to the weight itself."""
    EITHER = enum.auto()
    MASK = enum.auto()
    """An additive mask, which must stay finite in half."""
    TRACED = enum.auto()


_MASKS = {"scaled_dot_product_attention": (3, "attn_mask")}
_CONDITIONS = {"masked_fill": (1, "mask"), "index_put": (1, "indices")}
_FIRST = (0, "input", "self", "tensor", "x", "a")


def _role(node: Node, name: str, key: int | str) -> Role:
    if name == "sru":
        return Role.EITHER if key in (0, 1) else Role.TRACED
    if name in CELL_OF:
        input, state, rounded = (position(name, x) for x in ("input", "state", "rounded"))
        if key in (input, state) and recurrences.has_half_state(node):
            return Role.HALF
        return Role.EITHER if key == input else Role.ROUNDED if key == rounded else Role.TRACED
    if name == "flex_attention":
        return Role.HALF if key in (0, 1, 2) else Role.TRACED
    if key in _MASKS.get(name, ()):
        return Role.MASK
    if name in lists.STRUCTURAL:
        return Role.HALF if key in _FIRST else Role.TRACED
    if name == "where":
        condition = 1 if node.op == "call_method" else 0
        return Role.TRACED if key in (condition, "condition") else Role.HALF
    return Role.TRACED if key in _CONDITIONS.get(name, ()) else Role.HALF


def roles(node: Node) -> dict[int | str, Role]:
    """By position or keyword, for the arguments that hold nodes."""
    name = op_name(node)
    return {
        key: _role(node, name, key)
        for key, argument in nodes.arguments(node).items()
        if nodes.nodes_in(argument)
    }


def with_role(node: Node, *wanted: Role) -> list[Node]:
    """The operands in the given roles that may be floating."""
    arguments = nodes.arguments(node)
    return [
        operand
        for key, role in roles(node).items()
        if role in wanted
        for operand in nodes.nodes_in(arguments[key])
        if nodes.may_be_floating(operand)
    ]


def is_library_kernel(node: Node) -> bool:
    """A custom op or autograd function, which runs in half only if its author says that it can."""
    if aten.is_higher_order(node.target):
        return op_name(node) == "autograd_function_apply"
    return "::" in op_name(node)
