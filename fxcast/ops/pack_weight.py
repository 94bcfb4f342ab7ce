"""`fxcast::pack_weight` and `pack_pairs`: round a weight, and lay it out for the CPU kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxcast.formats.pairs import new_pairs
from fxcast.formats.panels import new_panels
from fxcast.ops import dispatch, library
from fxcast.ops.checks import check_operands


def _check(right: Tensor, dtype: torch.dtype, gates: int) -> None:
    if right.dim() != 2 or gates < 1 or right.shape[1] % gates:
        raise RuntimeError(f"pack_weight: {list(right.shape)} is not a matrix of {gates} gates")
    check_operands("pack_weight", right, right.new_empty(0, dtype=dtype))


def _check_pairs(right: Tensor, dtype: torch.dtype, gates: int) -> None:
    _check(right, dtype, gates)
    if dtype != torch.bfloat16:
        raise RuntimeError(f"pack_pairs: only bfloat16 comes in pairs, got {dtype}")


def _define(name: str, allocate: Callable[..., Tensor], check: library.Op) -> library.Op:
    def run(device: str, right: Tensor, dtype: torch.dtype, gates: int) -> Tensor:
        result = allocate(right, dtype, gates)
        dispatch.run("pack_weight", "pack", device, dtype, right, gates, result)
        return result

    schema = f"{name}(Tensor right, ScalarType dtype, int gates) -> Tensor"
    return library.primitive(schema, run, allocate, check)


pack_weight = _define("pack_weight", new_panels, _check)
pack_pairs = _define("pack_pairs", new_pairs, _check_pairs)
