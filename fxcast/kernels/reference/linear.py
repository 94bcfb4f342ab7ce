"""A matrix product of any mix of half and float32, summed in float32."""

from collections.abc import Hashable

from torch import Tensor

from fxcast.formats import unpack
from fxcast.kernels.reference import widen


def describe() -> str:
    return "reference"


def label(depth: int, columns: int) -> str:
    return f"a product with a {depth} x {columns} matrix"


def classify(left: Tensor, right: Tensor, bias: object, result: Tensor) -> tuple[str, Hashable]:
    details = left.dtype, right.dtype, result.dtype, right.dim(), len(left).bit_length()
    return label(left.shape[1], result.shape[1]), details


def product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    result = widen(left) @ widen(right)
    return result if bias is None else result + widen(bias)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor) -> None:
    """`result[rows, columns] = left[rows, depth] @ right[depth, columns] + bias[columns]`.

    The operands have any strides, and `right` may be packed; `result` is contiguous.
    """
    result.copy_(product(left, unpack(right, (left.shape[1], result.shape[1])), bias))
