"""Divide the half nodes of a graph, with its casts in place, into regions that share a scale.

A region has one exit, so that one measurement covers every gradient in it. A product is a region of
its own, with the views that feed it, so that no gain comes on top of its gain.
"""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxcast.analysis import flex_attention, nodes, operands, recurrences
from fxcast.analysis.decision import Decision
from fxcast.analysis.facts import Facts, Target
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.loops import spans_steps
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.policy import lists
from fxcast.runtime import casts, copies, half

_NEVER_IN_A_REGION = lists.ops("broadcast_to data detach expand expand_as getitem")
"""Views whose backward adds up, stops, or belongs to one of several results."""
_RESIZING = lists.ops("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d repeat tile
""")
_BROADCASTING = lists.ops("add clamp clamp_max clamp_min masked_fill")
_PLAIN_CONVOLUTIONS = frozenset(x for x in lists.CONVOLUTIONS if x.endswith("d"))
_JOINING = lists.ops("cat stack")


class Kind(enum.Enum):
    FOLLOWERS = enum.auto()
    SINGLE = enum.auto()
    """One op with a gain of its own."""
    LINEAR = enum.auto()
    """A product with a matrix, whose backward takes and gives float32."""
    CONVOLUTION = enum.auto()
    """The same for a convolution."""
    VIEW = enum.auto()
    """Its gradient goes round it, through the same view of its operand in float32."""
    WIDE = enum.auto()
    """A kernel that rounds no gradient, if it is given float32."""
    FOREIGN = enum.auto()
    """The user's own backward, which must see true gradients."""


@dataclasses.dataclass
class HalfRegion:
    kind: Kind
    members: list[Node]
    """The exit comes first."""


def result_of(node: Node) -> Node:
    """An emulated product is rounded by the node after it."""
    rounding = (x for x in node.users if x.target is half.rounded_like and x.args[0] is node)
    return next(rounding, node)


def origin(operand: Node) -> Node:
    """The cast, the half node or the float32 value that an operand's gradient goes to."""
    while operand.target in (half.emulated, half.rounded_like, casts.mute_masked_rows):
        operand = operand.all_input_nodes[0]
    return operand


def is_rewritten(node: Node) -> bool:
    return node.target in (half.linear, half.matmul)


def before_cast(operand: Node) -> Any:
    """What a cast or a cached copy was made from. Any other operand is its own source."""
    is_cast = operand.target in (casts.narrow, casts.narrow_mask, casts.reuse, copies.pack_weight)
    return operand.args[0] if is_cast else operand


def differentiable_keys(node: Node) -> Iterator[int | str]:
    """The arguments to which a half node's backward sends gradients."""
    if is_rewritten(node):
        yield from (key for key in range(len(node.args)) if key != 3)
        return
    if flex_attention.is_one(node):
        yield flex_attention.CAPTURED
    has_parameters = op_name(node) == "batch_norm" or op_name(node) in lists.RECURRENT
    for key, role in operands.roles(node).items():
        if role is not Role.ROUNDED and (role is not Role.TRACED or has_parameters):
            yield key


def differentiable_operands(node: Node) -> list[Node]:
    arguments = nodes.arguments(node)
    found = nodes.nodes_in([arguments[key] for key in differentiable_keys(node)])
    return list(filter(nodes.may_be_floating, dict.fromkeys(found)))


def _broadcasts(node: Node) -> bool:
    shapes = [getattr(value(x), "shape", None) for x in (node, *differentiable_operands(node))]
    if len(node.all_input_nodes) == 1:
        return False
    return None in shapes or not all(statically_known_true(sym_eq(shapes[0], x)) for x in shapes)


def _is_linear(node: Node, decision: Decision, facts: Facts) -> bool:
    """On a CPU with half arithmetic, torch's own backward is the faster."""
    product: Any = node.args if is_rewritten(node) else matrix_product(node)
    if product is None or not facts.policy.kernels:
        return False
    weight = facts.example_of(product[1])
    is_matrix = getattr(weight, "ndim", 0) == 2 or op_name(node) in ("addmm", "mm")
    has_wide_sums = facts.device_of(node).type == "cuda" and not facts.is_distributed(node)
    return is_matrix and (decision.kernel.is_ours or has_wide_sums or spans_steps(node))


def convolution_arguments(node: Node) -> dict[str, Any] | None:
    """By name, if a node is a convolution whose backward can be called from them."""
    name = op_name(node)
    if name not in _PLAIN_CONVOLUTIONS or node.op != "call_function":
        return None
    given = nodes.named_arguments(node, getattr(torch.ops.aten, name).overloads()[0])
    return None if isinstance(given["padding"], str | Node) else given


def _kind(node: Node, plan: dict[Node, Decision], facts: Facts) -> Kind:
    name = op_name(node)
    if name in lists.VIEWS:
        return Kind.VIEW
    if operands.is_library_kernel(node) and name not in lists.RECURRENT:
        return Kind.FOREIGN
    if name == "sru":
        takes_half = any(x in plan and plan[x].half for x in operands.with_role(node, Role.EITHER))
        return Kind.SINGLE if takes_half or _is_half(value(node.args[0])) else Kind.WIDE
    if name in lists.RECURRENT:
        may_round = facts.target is Target.MODULE or recurrences.is_on_cuda(node)
        return Kind.SINGLE if may_round else Kind.WIDE
    if _is_linear(node, plan[node], facts):
        return Kind.LINEAR
    if convolution_arguments(node) and not facts.is_distributed(node):
        return Kind.CONVOLUTION
    if name not in (lists.FOLLOW | _JOINING) - _RESIZING:
        return Kind.SINGLE
    return Kind.SINGLE if name in _BROADCASTING and _broadcasts(node) else Kind.FOLLOWERS


def _is_half(traced: Any) -> bool:
    return getattr(traced, "dtype", None) == torch.float16


def find_regions(plan: dict[Node, Decision], facts: Facts) -> dict[Node, HalfRegion]:
    """The region of each half node, in the order of the graph."""
    halves = [node for node in plan if plan[node].half]
    consumers: dict[Node, list[Node]] = {node: [] for node in halves}
    regions: dict[Node, HalfRegion] = {}
    for node in facts.walk(reversed(halves)):
        kind, users = _kind(node, plan, facts), consumers[node]
        region = regions[users[0]] if users else HalfRegion(kind, [])
        if kind is Kind.VIEW and op_name(node) not in _NEVER_IN_A_REGION:
            # In a module, a product may take its float32 sources, so its views need their own.
            hosts = [Kind.FOLLOWERS, *[Kind.SINGLE] * (facts.target is not Target.MODULE)]
        else:
            hosts = [Kind.FOLLOWERS] * (kind is Kind.FOLLOWERS)
        joins = (
            region.kind in hosts
            and all(regions[user] is region for user in users)
            and not any(user.target is casts.widen for user in node.users)
            and op_name(region.members[0] if users else node) not in lists.RECURRENT
            and facts.effects.share_modes([node, *users])
        )
        regions[node] = region if joins else HalfRegion(kind, [])
        regions[node].members.append(node)
        for operand in map(origin, differentiable_operands(node)):
            consumers.get(operand, []).append(node)
    return {node: regions[node] for node in halves}
