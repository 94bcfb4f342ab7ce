"""`fxcast::pack_weight`: round a weight, and lay it out as the CPU kernels read it."""

import torch
from torch import Tensor

from fxcast.formats.panels import WIDTH, count
from fxcast.ops import dispatch, library
from fxcast.ops.checks import check_operands

Packing = tuple[int, int]
"""Which dimension of a matrix is cut into panels, and how many gates lie along it."""


def _check(right: Tensor, dtype: torch.dtype, gates: int) -> None:
    if right.dim() != 2 or gates < 1 or right.shape[1] % gates:
        raise RuntimeError(f"pack_weight: {list(right.shape)} is not a matrix of {gates} gates")
    check_operands("pack_weight", right, right.new_empty(0, dtype=dtype))


def _allocate(right: Tensor, dtype: torch.dtype, gates: int) -> Tensor:
    depth, columns = right.shape
    return right.new_empty((gates * count(columns // gates), depth, WIDTH), dtype=dtype)


def _run(device: str, right: Tensor, dtype: torch.dtype, gates: int) -> Tensor:
    result = _allocate(right, dtype, gates)
    dispatch.run("pack_weight", "pack", device, dtype, right, gates, result)
    return result


_pack = library.primitive(
    "pack_weight(Tensor right, ScalarType dtype, int gates) -> Tensor", _run, _allocate, _check
)


def pack(matrix: Tensor, dtype: torch.dtype, side: int, gates: int = 1) -> Tensor:
    """`matrix` in `dtype`, detached, with its dimension `side` cut into panels."""
    if side == 0:
        return _pack(matrix.detach().t(), dtype, gates).transpose(1, 2).unsqueeze(2)
    return _pack(matrix.detach(), dtype, gates).transpose(0, 1).unsqueeze(0)
