"""The products that half ruins whatever their weights, by what their results go on to.

Each search starts at a consumer and walks back to the products behind it. Forward, every product
of a transformer would walk the whole residual stream.
"""

import collections
import enum
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxcast.analysis import effects, formulas, nodes
from fxcast.analysis.facts import Facts
from fxcast.analysis.nodes import op_name
from fxcast.analysis.transitions import Transitions
from fxcast.policy import lists
from fxcast.torch_internals import fakes


class Use(enum.Enum):
    """Each with the reason that the report gives."""

    RANGE = "feeds a logarithm, a root or a reciprocal"
    COORDINATES = "gives sampling coordinates"
    FACTORISATION = "feeds a factorisation, an inverse or a solve"
    FORMULA = "in one formula with a factorisation, an inverse or a solve"
    DISTANCE = "cancels against sums of squares"


_STEEP_AT_ZERO = lists.ops("log log10 log1p log2 reciprocal rsqrt sqrt")
_COORDINATES = {
    "affine_grid": (0, "theta"),
    "affine_grid_generator": (0, "theta"),
    "grid_sample": (1, "grid"),
    "torchvision::deform_conv2d": (2, "offset"),
    "torchvision::roi_align": (1, "rois"),
}

_STORES = lists.TERMS | {"setitem"}
_SUMS = lists.ops("amax amin cumsum max mean min nanmean nansum sum trace") | {
    name for name in lists.STRUCTURAL if "pool" in name
}
_DIVISIONS = lists.ops("div reciprocal rsqrt")
_DIAGONALS = lists.ops("diag diagonal linalg_diagonal")
_LONGEST_CHAIN = 6
_LARGEST_MATRIX_OF_A_FORMULA = 64 * 64
_POWERS = lists.ops("abs hypot pow square")
_UNBOUNDED = (lists.TERMS | _SUMS | _POWERS | lists.CLAMPS) | lists.ops("""
    addcdiv addcmul gelu interpolate leaky_relu lerp nan_to_num relu silu threshold
""")
_CURVES = lists.ops("acos asin atan atan2 cos exp normalize sin softplus tan") | lists.REMAINDERS
# A bound on the range does not give back the digits that these uses need.
_POINTWISE = (_UNBOUNDED | _STEEP_AT_ZERO | _CURVES | lists.FOLLOW) - {"batch_norm"}
_PASSED = {
    Use.RANGE: _UNBOUNDED | lists.VECTOR_NORMS,
    Use.COORDINATES: _POINTWISE,
    Use.FACTORISATION: _POINTWISE,
    Use.DISTANCE: lists.TERMS | _POWERS,
}


class _Step(NamedTuple):
    """A node on the way back, and what lies between it and the consumer."""

    node: Node
    has_sum: bool = False
    has_power: bool = False
    has_product: bool = False
    has_norm: bool = False
    """Then only a product with a fixed filter counts, as in a spectrum's energy."""


def _is_same(one: Any, other: Any, depth: int = 3) -> bool:
    """Whether two arguments have one value, as two evaluations of `x - mean` do."""
    if not (isinstance(one, Node) and isinstance(other, Node)):
        return bool(one == other)
    if one is other or not (depth and nodes.is_call(one) and one.target == other.target):
        return one is other
    given, others = nodes.arguments(one), nodes.arguments(other)
    return given.keys() == others.keys() and all(
        _is_same(given[x], others[x], depth - 1) for x in given
    )


def _is_power(node: Node) -> bool:
    if op_name(node) != "mul":
        return op_name(node) in _POWERS
    return _is_same(nodes.argument(node, 0, "input"), nodes.argument(node, 1, "other"))


def _is_square(node: Node) -> bool:
    is_other_power = op_name(node) == "pow" and nodes.argument(node, 1, "exponent") != 2
    return _is_power(node) and op_name(node) != "abs" and not is_other_power


def _is_inexact(node: Node) -> bool:
    return nodes.is_complex(node) or nodes.may_be_floating(node)


def _is_reflected(node: Node) -> bool:
    """As in `2 / x`, when a tracer has recorded the method of `x`."""
    return nodes.spelling(node).strip("_") in ("rdiv", "rtruediv")


def _uncopied(node: Node) -> Node:
    return nodes.base(node, lists.COPIES)


def _may_be_below_one(exponent: object) -> bool:
    if isinstance(exponent, Node):
        return nodes.may_be_floating(exponent)
    return isinstance(exponent, int | float) and exponent < 1


def _consumed(node: Node) -> Iterator[tuple[Use, object]]:
    """The arguments of a node that need more than half can give."""
    name, exponent = op_name(node), nodes.argument(node, 1, "exponent")
    may_be_root = name in ("pow", "float_power") and _may_be_below_one(exponent)
    takes_rates = name == "poisson_nll_loss" and False in (
        nodes.option(node, "log_input"),
        nodes.argument(node, 2, "log_input"),
    )
    if name in _STEEP_AT_ZERO or name == "binary_cross_entropy" or may_be_root or takes_rates:
        yield Use.RANGE, nodes.argument(node, 0, "input")
    elif name == "kl_div" and not nodes.option(node, "log_target"):
        yield Use.RANGE, nodes.argument(node, 1, "target")
    elif name in ("div", "xlogy", "xlog1py"):
        yield Use.RANGE, node.args[0] if _is_reflected(node) else nodes.argument(node, 1, "other")
    elif name in _COORDINATES:
        yield Use.COORDINATES, nodes.argument(node, *_COORDINATES[name])
    elif name in formulas.FACTORISATIONS:
        yield Use.FACTORISATION, nodes.value_operands(node)


class _Search:
    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._facts = facts
        self.found: dict[Node, Use] = {}
        self.transitions = Transitions(facts, self.is_layer)
        self._stores = collections.defaultdict[Hashable, list[Node]](list)
        for node in graph.nodes:
            if node.args and op_name(node) in _STORES and effects.is_in_place(node):
                self._stores[facts.effects.group(node.args[0])] += nodes.nodes_in(node.args[1:])

    def _weights(self, product: Node) -> list[Node]:
        given = map(_uncopied, product.all_input_nodes)
        return [x for x in given if nodes.is_parameter(x, self._facts.tensors)]

    def is_layer(self, node: Node) -> bool:
        """However it is written, a product with a large parameter is one."""
        weights = self._weights(node) if op_name(node) in lists.MATMULS else []
        sizes = (fakes.size_hint(self._facts.tensors[x].numel()) for x in weights)
        return op_name(node) == "linear" or max(sizes, default=0) > _LARGEST_MATRIX_OF_A_FORMULA

    def _bounds(self, node: Node) -> bool:
        """Whether a clamp leaves only values that are in half's range."""
        limits = [nodes.argument(node, *pair) for pair in ((1, "min"), (2, "max"))]
        if op_name(node) != "clamp" or not all(isinstance(x, int | float) for x in limits):
            return False
        info = torch.finfo(self._facts.policy.dtype)
        return info.smallest_normal <= limits[0] and limits[1] <= info.max

    def _is_norm(self, step: _Step) -> bool:
        """A sum of powers is a norm, and the power of a difference is a loss."""
        is_difference = op_name(step.node) == "sub" and len(step.node.all_input_nodes) > 1
        return step.has_power and (step.has_sum or is_difference)

    def _at_product(self, step: _Step, use: Use) -> list[_Step]:
        node, sources = step.node, nodes.value_operands(step.node)
        has_weight = bool(self._weights(node))
        is_filter = not has_weight and not self._facts.fixed.isdisjoint(sources)
        if (has_weight and step.has_product) or (step.has_norm and not is_filter):
            return []
        self.found.setdefault(node, use)
        # One with no weight, such as a filter bank or a camera, is one more step of arithmetic.
        goes_on = (
            not has_weight and use is not Use.DISTANCE and op_name(node) not in lists.ATTENTION
        )
        return [_Step(x, has_product=True) for x in sources] * goes_on

    def _before(self, step: _Step, use: Use) -> list[_Step]:
        node, name = step.node, op_name(step.node)
        if name in lists.STOCK_PRODUCTS:
            return self._at_product(step, use)
        step = step._replace(
            has_sum=step.has_sum or name in _SUMS, has_power=step.has_power or _is_power(node)
        )
        if use is Use.RANGE:
            if self._bounds(node):
                return []
            step = step._replace(
                has_norm=step.has_norm or name in lists.VECTOR_NORMS or self._is_norm(step)
            )
        sources = nodes.value_operands(node) if name in _PASSED[use] else []
        stored = self._stores.get(self._facts.effects.group(node), [])
        return [step._replace(node=x) for x in (*sources, *stored)]

    def back_from(self, consumer: Node, starts: list[Node], use: Use) -> None:
        normalises = any(op_name(x) in _DIVISIONS for x in (consumer, *consumer.users))
        numerators = _numerators(consumer)
        waiting, seen = list(map(_Step, starts)), set[_Step]()
        while waiting:
            step = waiting.pop()
            # A value that is divided by its own size is normalised.
            is_own_size = (step.has_sum or step.has_power) and step.node in numerators
            if is_own_size and not step.has_power:
                self.found |= dict.fromkeys(self.transitions.summed_to_one_by(consumer), Use.RANGE)
            if step not in seen and not is_own_size and not (normalises and step.has_norm):
                seen.add(step)
                waiting += self._before(step, use) if _is_inexact(step.node) else []


def _numerators(node: Node) -> set[Node]:
    """What a quotient divides, and that value before it was shifted, scaled or viewed."""
    chain = nodes.value_operands(node)[:1] if op_name(node) == "div" else []
    while chain and op_name(chain[-1]) in lists.TERMS and len(chain) < _LONGEST_CHAIN:
        chain += nodes.value_operands(chain[-1])[:1] or chain[-1:]
    return set(chain)


def _is_weighted_square(node: Node) -> bool:
    factors = nodes.value_operands(node) if op_name(node) in ("mul", "div") else []
    return _is_square(node) or any(_is_square(_uncopied(x)) for x in factors)


def _terms(node: Node, facts: Facts) -> list[Node]:
    """The operands that a node adds up or copies, or scales by a single number."""
    name, sources = op_name(node), nodes.value_operands(node)
    if name == "div":
        return sources[:1]
    if name == "mul" and sources[1:]:
        pairs = zip(sources, reversed(sources), strict=True)
        return [x for x, other in pairs if facts.rank_of(other) == 0]
    return sources if name in lists.TERMS else []


def _sums_of_squares(graph: Graph, facts: Facts) -> set[Node]:
    """With the values that have one as a term."""
    found = set[Node]()
    for node in graph.nodes:
        name, sources = op_name(node), nodes.value_operands(node)
        if not sources:
            continue
        first = _uncopied(sources[0])
        is_own_dot = name in ("dot", "einsum", "linalg_vecdot") and len(sources) == 1
        is_sum = name in ("sum", "mean") or (name == "einsum" and len(sources) == 1)
        is_filtered = (
            name in lists.STOCK_PRODUCTS
            and _is_square(first)
            and not facts.fixed.isdisjoint(sources)
        )
        if (
            (is_sum and _is_weighted_square(first))
            or (_is_square(node) and op_name(first) in lists.VECTOR_NORMS)
            or (name in _DIAGONALS and op_name(first) in lists.MATMULS)
            or (is_own_dot and len(nodes.nodes_in(node.args)) == 2)
            or is_filtered
            or not found.isdisjoint(_terms(node, facts))
        ):
            found.add(node)
    return found


def _adds_squares_itself(product: Node, squares: set[Node]) -> bool:
    """As its bias, or as columns that both its operands have been given."""
    given = nodes.value_operands(product)
    are_columns = len(given) == 2 and squares.issuperset(given)
    return are_columns or not squares.isdisjoint(nodes.nodes_in(nodes.addend(product)))


def sensitive_products(graph: Graph, facts: Facts) -> dict[Node, Use]:
    search, squares = _Search(graph, facts), _sums_of_squares(graph, facts)
    for node in graph.nodes:
        name, sources = op_name(node), nodes.value_operands(node)
        search.found |= dict.fromkeys(search.transitions.scaled_by(node), Use.RANGE)
        for use, argument in _consumed(node):
            search.back_from(node, nodes.nodes_in(argument), use)
        if name in ("add", "sub") and not squares.isdisjoint(sources):
            search.back_from(node, sources, Use.DISTANCE)
        elif name in lists.STOCK_PRODUCTS and _adds_squares_itself(node, squares):
            search.back_from(node, [node], Use.DISTANCE)
    in_formulas = formulas.products_in_formulas(graph, search.is_layer)
    return dict.fromkeys(in_formulas, Use.FORMULA) | search.found
