"""The SRU recurrence in C++."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast.kernels.cpu.native import describe, library
from fxcast.kernels.reference.sru import Scan

__all__ = ["backward", "describe", "forward"]


def _is_per_step(scan: Scan) -> bool:
    return scan.weight_c.dim() > 3


def _operands(scan: Scan) -> tuple[object, ...]:
    """The fields of `Scan` in sru.h."""
    fixed, per_step = (None, scan.weight_c) if _is_per_step(scan) else (scan.weight_c, None)
    return (
        scan.gates,
        scan.skip,
        fixed,
        scan.bias,
        per_step,
        scan.cell,
        scan.dropout_mask,
        None if scan.skip is None else scan.scale,
        scan.pad_mask,
        scan.tanh,
    )


def forward(scan: Scan, hidden: Tensor, last_cell: Tensor, saved: Tensor | None) -> None:
    library().sru_forward(*_operands(scan), hidden, last_cell, saved)


def backward(
    scan: Scan, saved: Tensor, grads: Sequence[Tensor], into: Sequence[Tensor | None]
) -> None:
    gates, skip, weight_c, bias, cell = into
    assert weight_c is not None and bias is not None
    # Summing over the batch afterwards makes the result the same for any number of threads.
    by_row = scan.cell.new_empty((4, *scan.cell.shape), dtype=torch.float32)
    per_step = weight_c if _is_per_step(scan) else None
    library().sru_backward(*_operands(scan), saved, *grads, gates, skip, per_step, cell, by_row)
    totals = by_row.sum(1)
    if per_step is None:
        weight_c.copy_(totals[:2])
    bias.copy_(totals[2:])
