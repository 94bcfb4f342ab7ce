"""Rounding a matrix and cutting it into panels."""

from collections.abc import Hashable

import torch.nn.functional as F
from torch import Tensor

from fxcast.formats.panels import WIDTH, padded


def describe() -> str:
    return "reference"


def classify(right: Tensor, gates: int, result: Tensor) -> tuple[str, Hashable]:
    depth, columns = right.shape
    return f"packing a {depth} x {columns} matrix", (right.dtype, result.dtype, gates)


def pack(right: Tensor, gates: int, result: Tensor) -> None:
    """Fill `result[panels, steps, values]` from `right[depth, columns]`.

    A step is one row of a panel, or two rows with their values in pairs.
    """
    panels, steps, together = *result.shape[:2], result.shape[2] // WIDTH
    whole = F.pad(padded(right, gates), (0, 0, 0, steps * together - right.shape[0]))
    result.copy_(whole.reshape(steps, together, panels, WIDTH).permute(2, 0, 3, 1).flatten(2))
