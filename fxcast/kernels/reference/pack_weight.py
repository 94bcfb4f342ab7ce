"""Rounding a matrix and cutting it into panels."""

from collections.abc import Hashable

from torch import Tensor

from fxcast.formats.panels import WIDTH, padded


def describe() -> str:
    return "reference"


def classify(right: Tensor, gates: int, result: Tensor) -> tuple[str, Hashable]:
    depth, columns = right.shape
    return f"packing a {depth} x {columns} matrix", (right.dtype, result.dtype, gates)


def pack(right: Tensor, gates: int, result: Tensor) -> None:
    """Fill `result[panels, depth, WIDTH]` from `right[depth, columns]`."""
    result.copy_(padded(right, gates).unflatten(1, (result.shape[0], WIDTH)).transpose(0, 1))
