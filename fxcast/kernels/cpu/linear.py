"""Matrix products in C++."""

from torch import Tensor

from fxcast.kernels.cpu import native, pack_weight
from fxcast.kernels.reference import linear as reference

LEAST_BLAS_SIZE = 256
"""From this size on every side, widening the operands costs little beside multiplying them."""


def prefers_blas_if_large(right: Tensor) -> bool:
    # On Skylake, BLAS loses more in unpacking a weight than it gains over AVX-512's tiles.
    return native.is_outrun_by_blas() and (right.dim() == 2 or not native.is_avx512())


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor) -> None:
    library = native.library()
    if prefers_blas_if_large(right) and min(*left.shape, result.shape[1]) >= LEAST_BLAS_SIZE:
        if right.dim() == 4:
            right = pack_weight.widened(right, left.shape[1], result.shape[1])
        reference.matmul(left, right, bias, result)
    else:
        library.matmul(left, right, bias, result)


def describe() -> str:
    """Of a product with a packed weight."""
    uses_blas = native.is_outrun_by_blas() and not native.is_avx512()
    return native.describe() + (", BLAS if large" if uses_blas else "")
