"""The matrix products that are one formula with a factorisation, as in a Kalman filter.

Such a formula magnifies each rounding by the condition of its matrices, be they parameters or not.
It ends at a layer, and at any op that is not a term of a sum.
"""

from collections.abc import Callable, Iterable

from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.nodes import op_name
from fxcast.policy import lists


def _with_linalg(names: str, in_linalg: str) -> frozenset[str]:
    spellings = (f"linalg_{name}{end}" for name in lists.ops(in_linalg) for end in ("", "_ex"))
    return lists.ops(names).union(spellings)


_SOLVES = _with_linalg(
    "cholesky_inverse cholesky_solve inverse lu_solve pinverse triangular_solve",
    "inv ldl_solve lstsq lu_solve pinv solve solve_triangular tensorinv tensorsolve",
)
FACTORISATIONS = _SOLVES | _with_linalg(
    "cholesky det geqrf logdet lu matrix_power pca_lowrank qr slogdet svd svd_lowrank",
    """
    cholesky cond det eig eigh eigvals eigvalsh ldl_factor lu lu_factor matrix_power matrix_rank qr
    slogdet svd svdvals
    """,
)
_PARTS = lists.MATMULS | lists.TERMS

Neighbours = Callable[[Node], Iterable[Node]]


def _solves(node: Node) -> bool:
    power = nodes.argument(node, 1, "n") if op_name(node).endswith("matrix_power") else None
    return op_name(node) in _SOLVES or (isinstance(power, int) and power < 0)


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if node in nodes.value_operands(user)]


def products_in_formulas(graph: Graph, is_layer: Callable[[Node], bool]) -> set[Node]:
    """Those that a solve leads to, and those that lead to them or to any factorisation."""

    def is_part(node: Node) -> bool:
        return op_name(node) in _PARTS and nodes.may_be_floating(node) and not is_layer(node)

    def reached(starts: Iterable[Node], neighbours: Neighbours) -> set[Node]:
        waiting, seen = list(starts), set[Node]()
        while waiting:
            new = {x for x in neighbours(waiting.pop()) if x not in seen and is_part(x)}
            seen |= new
            waiting += new
        return seen

    def products(parts: set[Node]) -> set[Node]:
        return {node for node in parts if op_name(node) in lists.MATMULS}

    factorisations = [node for node in graph.nodes if op_name(node) in FACTORISATIONS]
    later = products(reached(filter(_solves, factorisations), _readers))
    # As a posterior covariance, which takes a later product from the prior's.
    ends = [*factorisations, *later, *reached(later, _readers)]
    return later | products(reached(ends, nodes.value_operands))
