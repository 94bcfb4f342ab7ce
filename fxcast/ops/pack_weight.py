"""`fxcast::pack_weight`: round a weight, and lay it out as the CPU kernels read it."""

import torch
from torch import Tensor

from fxcast.formats.panels import new_panels
from fxcast.ops import dispatch, library
from fxcast.ops.checks import check_operands


def _check(right: Tensor, dtype: torch.dtype, gates: int) -> None:
    if right.dim() != 2 or gates < 1 or right.shape[1] % gates:
        raise RuntimeError(f"pack_weight: {list(right.shape)} is not a matrix of {gates} gates")
    check_operands("pack_weight", right, right.new_empty(0, dtype=dtype))


def _run(device: str, right: Tensor, dtype: torch.dtype, gates: int) -> Tensor:
    result = new_panels(right, dtype, gates)
    dispatch.run("pack_weight", "pack", device, dtype, right, gates, result)
    return result


pack_weight = library.primitive(
    "pack_weight(Tensor right, ScalarType dtype, int gates) -> Tensor", _run, new_panels, _check
)
