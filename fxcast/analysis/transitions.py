"""The products of a Markov chain, whose likelihoods may be far too small until they are scaled."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.facts import Facts
from fxcast.analysis.nodes import op_name
from fxcast.policy import lists
from fxcast.torch_internals import fakes

_EXPANSIONS = lists.ops("expand unsqueeze")
_DEEPEST_FACTOR = 5
_LONGEST_NORM = 10
_MOST_STATES_OF_A_SMALL_CHAIN = 64


def _factors(node: Node, depth: int = _DEEPEST_FACTOR) -> Iterator[Node]:
    """A value, and what it was before it was shifted, viewed or multiplied on either side."""
    yield node
    if depth and op_name(node) in lists.TERMS:
        for source in nodes.value_operands(node)[: 1 + (op_name(node) == "mul")]:
            yield from _factors(source, depth - 1)


def _follows_from(node: Node, source: Node) -> bool:
    """In a few ops, as a norm does."""
    reached = {node}
    for _ in range(_LONGEST_NORM):
        reached |= {x for later in reached if later > source for x in later.all_input_nodes}
    return source in reached


def _is_l1_normalisation(node: Node) -> bool:
    divides = op_name(node) in lists.VECTOR_NORMS and any(op_name(x) == "div" for x in node.users)
    orders = (nodes.argument(node, 1, name) for name in ("p", "ord"))
    return (divides or op_name(node) == "normalize") and 1 in orders


class Transitions:
    def __init__(self, facts: Facts, is_layer: Callable[[Node], bool]) -> None:
        self._facts, self._is_layer = facts, is_layer

    def _is_small(self, product: Node) -> bool:
        """However it is written, it takes states through a small square matrix, with no bias."""
        if len(operands := product.all_input_nodes) != 2:
            return False
        # What meets a weight is a batch, even if it happens to be square.
        has_weight = op_name(product) == "linear" or nodes.is_parameter(
            nodes.base(operands[1], lists.COPIES), self._facts.tensors
        )
        return any(map(self._is_small_square, operands[1:] if has_weight else operands))

    def _is_small_square(self, operand: Node) -> bool:
        matrix = self._facts.example_of(nodes.base(operand, _EXPANSIONS))
        if not isinstance(matrix, Tensor) or matrix.is_nested or matrix.dim() != 2:
            return False
        rows, columns = map(fakes.size_hint, matrix.shape)
        return rows == columns <= _MOST_STATES_OF_A_SMALL_CHAIN

    def _has_lone_matrix(self, product: Node) -> bool:
        return 2 in map(self._facts.rank_of, product.all_input_nodes) and not self._is_layer(
            product
        )

    def _behind(self, scaling: Node) -> Iterator[Node]:
        return (x for x in _factors(scaling.all_input_nodes[0]) if op_name(x) in lists.MATMULS)

    def summed_to_one_by(self, node: Node) -> list[Node]:
        """For a node that divides a value by its own sum."""
        return [x for x in self._behind(node) if self._is_small(x) or self._has_lone_matrix(x)]

    def scaled_by(self, node: Node) -> list[Node]:
        """For any node. A backward pass divides by the forward pass's sums."""
        if _is_l1_normalisation(node):
            return self.summed_to_one_by(node)
        if op_name(node) != "div" or len(node.all_input_nodes) != 2:
            return []
        divisor = node.all_input_nodes[1]
        small = list(filter(self._is_small, self._behind(node)))
        if not small or divisor in self._facts.fixed or not self._facts.rank_of(divisor):
            return []
        return [product for product in small if not _follows_from(divisor, product)]
