"""The layout in which the CPU kernels read a weight.

A packed matrix has four dimensions, `[runs, rows, runs, columns]`. One side is a single run, and
the other is cut into runs of `WIDTH`, the last of them padded. Each run is a panel, and lies in
memory as `[depth][WIDTH]`. Only the shape gives the values their meaning, so a copy with other
strides, as offloading makes, is still right.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

WIDTH = 16


def count(size: int) -> int:
    return (size + WIDTH - 1) // WIDTH


def packed_shapes(rows: int, columns: int) -> list[tuple[int, int, int, int]]:
    """With panels of rows, and with panels of columns."""
    return [(count(rows), WIDTH, 1, columns), (1, rows, count(columns), WIDTH)]


def is_packed(rounded: Tensor, shape: Sequence[int]) -> bool:
    """Whether the rounded copy of a weight of `shape` is packed."""
    return rounded.dim() == 4 and len(shape) != 4


def transposed(matrix: Tensor) -> Tensor:
    """Packed or not."""
    return matrix.permute(2, 3, 0, 1) if matrix.dim() == 4 else matrix.t()


def unpack(rounded: Tensor, shape: Sequence[int]) -> Tensor:
    """The values of a rounded copy, packed or not, in the `shape` of its weight."""
    if not is_packed(rounded, shape):
        return rounded
    if rounded.shape[0] == 1:
        matrix = rounded[0].flatten(1)
    else:
        matrix = transposed(rounded)[0].flatten(1).t()
    return matrix[: shape[0], : shape[1]]


def pack(right: Tensor, result: Tensor) -> None:
    """Fill `result[panels, depth, WIDTH]` from `right[depth, columns]`, and zeros."""
    panels, depth, _ = result.shape
    padded = F.pad(right, (0, panels * WIDTH - right.shape[1]))
    result.copy_(padded.reshape(depth, panels, WIDTH).transpose(0, 1))
