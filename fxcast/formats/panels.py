"""The layout in which the CPU kernels read a weight.

A matrix in panels has four dimensions, `[runs, rows, runs, columns]`. One side is a single run, and
the other is cut into runs of `WIDTH`, the last of them padded. Each run is a panel, and lies in
memory as `[depth][WIDTH]`. Only the shape gives the values their meaning, so a copy with other
strides, as offloading makes, is still right.

A recurrent layer's weight has panels of rows, and each of its gates is padded, with zeros.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.formats.plain import Spans, WeightFormat
from fxcast.torch_internals import dispatcher

WIDTH = 16


def count(size: int) -> int:
    return (size + WIDTH - 1) // WIDTH


@dataclasses.dataclass(frozen=True)
class Panels(WeightFormat):
    side: int = 0
    """The dimension that is cut into panels."""
    gates: int = 1

    name = "panels"
    transposing = (2, 3, 0, 1)

    @property
    def is_private(self) -> bool:
        return self.gates > 1  # Only a recurrent op knows of the padding between gates.

    @staticmethod
    def serves(weight: Tensor) -> bool:
        return weight.is_cpu

    def suits(self, shape: Sequence[int], blocks: Iterable[Spans]) -> bool:
        # Less than one panel would be mostly padding.
        is_wide = shape[self.side] >= self.gates * WIDTH
        return is_wide and all(spans[self.side][0] % WIDTH == 0 for spans in blocks)

    def of_transpose(self) -> "Panels":
        return dataclasses.replace(self, side=1 - self.side)

    def pack(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [self.cut(x, dtype) if self.fits(x) else x.to(dtype) for x in weights]

    def fits(self, weight: Tensor) -> bool:
        return (
            weight.layout == torch.strided
            and weight.dim() == 2
            and weight.shape[self.side] % self.gates == 0
            # `torch.func` has no rule for the op, and an exported program may be translated.
            and not dispatcher.in_function_transform()
            and not torch.compiler.is_exporting()
        )

    def cut(self, matrix: Tensor, dtype: torch.dtype, ops: Any = None) -> Tensor:
        """`ops` stands in for `torch.ops.fxcast`."""
        ops = ops or torch.ops.fxcast
        if self.side == 0:
            panels = ops.pack_weight(matrix.detach().t(), dtype, self.gates)
            return panels.transpose(1, 2).unsqueeze(2)
        return ops.pack_weight(matrix.detach(), dtype, self.gates).transpose(0, 1).unsqueeze(0)

    def window(self, copy: Tensor, spans: Spans) -> Tensor:
        (start, end), depth = spans[self.side], slice(*spans[1 - self.side])
        runs = slice(start // WIDTH, count(end))
        return copy[runs, :, :, depth] if self.side == 0 else copy[:, depth, runs]

    def rows(self, copy: Tensor, shape: Sequence[int], indices: Tensor) -> Tensor:
        """As `F.embedding`, it refuses an index that would wrap around, or reach the padding."""
        runs, length = copy.shape[:2]
        beyond = runs * length
        indices = torch.where((indices < 0) | (indices >= shape[0]), beyond, indices)
        flat = indices.reshape(-1)
        found = copy[flat // length, flat % length]
        return found.flatten(1)[:, : shape[1]].reshape(*indices.shape, shape[1])

    @staticmethod
    def shapes(rows: int, columns: int, gates: int) -> Sequence[tuple[int, ...]]:
        of_rows = gates * count(rows // gates), WIDTH, 1, columns
        return [of_rows, (1, rows, count(columns), WIDTH)] if gates == 1 else [of_rows]

    @staticmethod
    def unpack(copy: Tensor, shape: Sequence[int], gates: int) -> Tensor:
        if copy.shape[0] == 1:
            matrix = copy[0].flatten(1)
        else:
            matrix = copy.permute(Panels.transposing)[0].flatten(1).t()
        return without_padding(matrix, shape, gates)


def without_padding(matrix: Tensor, shape: Sequence[int], gates: int) -> Tensor:
    by_gate = matrix.unflatten(0, (gates, matrix.shape[0] // gates))
    return by_gate[:, : shape[0] // gates, : shape[1]].flatten(0, 1)


def new_panels(matrix: Tensor, dtype: torch.dtype, gates: int) -> Tensor:
    """Room for the panels of a matrix's columns, in the order of their memory."""
    depth, columns = matrix.shape
    return matrix.new_empty((gates * count(columns // gates), depth, WIDTH), dtype=dtype)


def padded(matrix: Tensor, gates: int) -> Tensor:
    """The columns of each gate, followed by zeros up to a whole panel."""
    units = matrix.shape[1] // gates
    if units % WIDTH == 0:
        return matrix
    return F.pad(matrix.unflatten(1, (gates, units)), (0, -units % WIDTH)).flatten(1)
