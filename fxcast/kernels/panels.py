"""`fxcast::pack_weight`: round a weight, and lay it out as the CPU kernels read it."""

import torch
from torch import Tensor

from fxcast.kernels import dispatch, library
from fxcast.kernels.checks import check_operands
from fxcast.kernels.reference.panels import WIDTH, count


def _check(right: Tensor, dtype: torch.dtype) -> None:
    if right.dim() != 2:
        raise RuntimeError(f"pack_weight: expected a matrix, got shape {list(right.shape)}")
    check_operands("pack_weight", right, right.new_empty(0, dtype=dtype))


def _allocate(right: Tensor, dtype: torch.dtype) -> Tensor:
    return right.new_empty((count(right.shape[1]), right.shape[0], WIDTH), dtype=dtype)


def _run(device: str, right: Tensor, dtype: torch.dtype) -> Tensor:
    result = _allocate(right, dtype)
    dispatch.run("panels", "pack", device, dtype, right, result)
    return result


_pack = library.primitive(
    "pack_weight(Tensor right, ScalarType dtype) -> Tensor", _run, _allocate, _check
)


def pack(matrix: Tensor, dtype: torch.dtype, side: int) -> Tensor:
    """`matrix` in `dtype`, detached, with its dimension `side` cut into panels."""
    if side == 0:
        return _pack(matrix.detach().t(), dtype).transpose(1, 2).unsqueeze(2)
    return _pack(matrix.detach(), dtype).transpose(0, 1).unsqueeze(0)
