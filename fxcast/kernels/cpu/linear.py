"""Matrix products in C++."""

from torch import Tensor

from fxcast.kernels.cpu.native import describe, library

__all__ = ["describe", "matmul"]


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor) -> None:
    library().matmul(left, right, bias, result)
