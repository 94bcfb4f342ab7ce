"""A matrix product of any mix of half and float32, summed in float32."""

from torch import Tensor

from fxcast.kernels.reference import widen
from fxcast.kernels.reference.panels import unpack


def product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    result = widen(left) @ widen(right)
    return result if bias is None else result + widen(bias)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor) -> None:
    """`result[rows, columns] = left[rows, depth] @ right[depth, columns] + bias[columns]`.

    The operands have any strides, and `right` may be packed; `result` is contiguous.
    """
    result.copy_(product(left, unpack(right, (left.shape[1], result.shape[1])), bias))
