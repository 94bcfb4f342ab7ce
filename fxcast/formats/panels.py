"""The layout in which the CPU kernels read a weight.

A packed matrix has four dimensions, `[runs, rows, runs, columns]`. One side is a single run, and
the other is cut into runs of `WIDTH`, the last of them padded. Each run is a panel, and lies in
memory as `[depth][WIDTH]`. Only the shape gives the values their meaning, so a copy with other
strides, as offloading makes, is still right.

A recurrent layer's weight has panels of rows, and each of its gates is padded, with zeros.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

WIDTH = 16


def count(size: int) -> int:
    return (size + WIDTH - 1) // WIDTH


def packed_shapes(rows: int, columns: int, gates: int = 1) -> list[tuple[int, int, int, int]]:
    """With panels of rows, and with panels of columns."""
    shapes = [(gates * count(rows // gates), WIDTH, 1, columns), (1, rows, count(columns), WIDTH)]
    return shapes if gates == 1 else shapes[:1]


def transposed(matrix: Tensor) -> Tensor:
    """Packed or not."""
    return matrix.permute(2, 3, 0, 1) if matrix.dim() == 4 else matrix.t()


def unpack(rounded: Tensor, shape: Sequence[int], gates: int = 1) -> Tensor:
    """The values of a rounded copy, packed or not, in the `shape` of its weight."""
    if rounded.dim() == len(shape):
        return rounded
    if rounded.shape[0] == 1:
        matrix = rounded[0].flatten(1)
    else:
        matrix = transposed(rounded)[0].flatten(1).t()
    by_gate = matrix.unflatten(0, (gates, matrix.shape[0] // gates))
    return by_gate[:, : shape[0] // gates, : shape[1]].flatten(0, 1)


def padded(matrix: Tensor, gates: int) -> Tensor:
    """The columns of each gate, followed by zeros up to a whole panel."""
    units = matrix.shape[1] // gates
    if units % WIDTH == 0:
        return matrix
    return F.pad(matrix.unflatten(1, (gates, units)), (0, -units % WIDTH)).flatten(1)
