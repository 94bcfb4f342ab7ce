"""Packing in C++."""

import torch
from torch import Tensor

from fxcast.formats import transposed, unpack
from fxcast.formats.pairs import is_paired
from fxcast.kernels.cpu.native import describe, library

__all__ = ["describe", "pack", "widened"]


def pack(right: Tensor, gates: int, result: Tensor) -> None:
    library().pack(right, gates, result)


def widened(packed: Tensor, rows: int, columns: int) -> Tensor:
    """A packed matrix as a plain one in float32, in a third of the time that torch takes."""
    if is_paired(packed):
        return unpack(packed, (rows, columns)).float()
    if packed.shape[0] != 1:
        return widened(transposed(packed), columns, rows).t()
    result = packed.new_empty((rows, columns), dtype=torch.float32)
    library().unpack(packed, result)
    return result
