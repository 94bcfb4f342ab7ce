"""The layout in which a CPU's bfloat16 dot products read a weight.

It is `Panels` with the other side cut too, into runs of two, and padded with zeros. A panel lies in
memory as `[depth / 2][WIDTH][2]`. A recurrent layer that is given pairs may round to bfloat16
whatever it multiplies, forward and backward. Every build of the kernels reads them.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.formats.panels import WIDTH, Panels, count, without_padding
from fxcast.formats.plain import Spans


def is_paired(copy: Tensor) -> bool:
    """A single pair is no different from a panel of that depth."""
    return copy.dim() == 4 and any(copy.shape[i] > 1 and copy.shape[i + 1] == 2 for i in (0, 2))


@dataclasses.dataclass(frozen=True)
class Pairs(Panels):
    name = "pairs"

    def suits(self, shape: Sequence[int], blocks: Iterable[Spans]) -> bool:
        blocks, depth = list(blocks), 1 - self.side
        edges = (edge for spans in blocks for edge in spans[depth] if edge < shape[depth])
        has_whole_pairs = shape[depth] > 0 and all(edge % 2 == 0 for edge in edges)
        return has_whole_pairs and super().suits(shape, blocks)

    def cut(self, matrix: Tensor, dtype: torch.dtype, ops: Any = None) -> Tensor:
        right = matrix.detach().t() if self.side == 0 else matrix.detach()
        panels = (ops or torch.ops.fxcast).pack_pairs(right, dtype, self.gates)
        by_lane = panels.unflatten(2, (WIDTH, 2))
        return by_lane.permute((0, 2, 1, 3) if self.side == 0 else (1, 3, 0, 2))

    def window(self, copy: Tensor, spans: Spans) -> Tensor:
        (start, end), (first, last) = spans[self.side], spans[1 - self.side]
        runs, pairs = slice(start // WIDTH, count(end)), slice(first // 2, (last + 1) // 2)
        return copy[runs, :, pairs] if self.side == 0 else copy[pairs, :, runs]

    @staticmethod
    def shapes(rows: int, columns: int, gates: int) -> Sequence[tuple[int, ...]]:
        of_rows = gates * count(rows // gates), WIDTH, (columns + 1) // 2, 2
        of_columns = (rows + 1) // 2, 2, count(columns), WIDTH
        return [*Panels.shapes(rows, columns, gates), of_rows, *[of_columns] * (gates == 1)]

    @staticmethod
    def unpack(copy: Tensor, shape: Sequence[int], gates: int) -> Tensor:
        if not is_paired(copy):
            return Panels.unpack(copy, shape, gates)
        return without_padding(copy.flatten(2).flatten(0, 1), shape, gates)


def new_pairs(matrix: Tensor, dtype: torch.dtype, gates: int) -> Tensor:
    """Room for the panels of a matrix's columns, in the order of their memory."""
    depth, columns = matrix.shape
    shape = gates * count(columns // gates), (depth + 1) // 2, 2 * WIDTH
    return matrix.new_empty(shape, dtype=dtype)
