"""The rules of matrix products. One with a weight is a stage of its own, any other is a sum."""

import math
from typing import Any, NamedTuple

from fxcast.kernels.scan import values
from fxcast.kernels.scan.aten_ops import Call, rule
from fxcast.kernels.scan.aten_pointwise import sum_of_two
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.values import Value, apply

# BLAS is faster at a product of two matrices with more multiplications than the first of these. The
# second is about as many as a call from Python costs.
_MOST_IN_A_MATRIX, _MOST_IN_ALL = 1 << 15, 1 << 20

WEIGHTS = {
    "mm": {1: False, 0: True},
    "addmm": {2: False, 1: True},
    "matmul": {1: False},
    "linear": {3: True},
    "mv": {0: True},
}
"""For each product, the operands that may be its weight, and whether that is to be transposed."""


class Weight(NamedTuple):
    """An operand of a product that is the same at each step."""

    place: int


@rule("mm bmm")
def _mm(call: Call, left: Any, right: Any, out_dtype: Any = None) -> Value:
    if isinstance(right, Weight):
        return values.product(left, right.place, call.result.shape[-1])
    if isinstance(left, Weight):
        product = values.product(values.permute(right, (1, 0)), left.place, call.result.shape[0])
        return values.permute(product, (1, 0))
    sizes = (*left.shape[-2:], right.shape[-1])
    is_large = min(sizes) > 1 and math.prod(sizes) > _MOST_IN_A_MATRIX
    if is_large and values.volume(left) * sizes[-1] > _MOST_IN_ALL:
        raise Unsupported("of two large matrices, neither of which is a weight")
    terms = apply("mul", values.unsqueeze(left, -1), values.unsqueeze(right, -3))
    return values.reshape(values.reduce("sum", terms, [terms.rank - 2]), call.result.shape)


@rule("mv")
def _mv(call: Call, matrix: Any, vector: Value) -> Value:
    if isinstance(matrix, Weight):
        return values.product(vector, matrix.place, *call.result.shape)
    return values.reduce("sum", apply("mul", matrix, vector), [1])


@rule("addmm")
def _addmm(call: Call, bias: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _mm(call, left, right)
    product = product if alpha == 1 else call.apply("mul", product, alpha)
    return product if bias is None or beta == 0 else sum_of_two("add", call, product, bias, beta)


@rule("matmul")
def _matmul(call: Call, left: Value, right: Any, bias: Value | None, dtype: Any = None) -> Value:
    if not isinstance(right, Weight):
        left = values.reshape(left, (values.volume(left) // left.shape[-1], left.shape[-1]))
    return _addmm(call, bias, left, right)


@rule("linear")
def _linear(call: Call, input: Value, weight: Any, bias: Value | None, rounded: Any) -> Value:
    if not isinstance(rounded, Weight) and rounded.rank != 2:
        raise Unsupported("with a weight that changes")
    right = rounded if isinstance(rounded, Weight) else values.permute(rounded, (1, 0))
    return _matmul(call, input, right, bias)
