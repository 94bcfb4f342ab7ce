"""The SRU's recurrence. Only its cell waits for the step before, so only that is in the scan."""

import functools
from typing import Any

import torch
from torch import Tensor

from fxcast.kernels.reference import widen
from fxcast.kernels.reference.sru import Scan
from fxcast.ops import sru_scan
from fxcast.torch_internals import exporting


def _step(
    is_masked: bool, cell: Tensor, candidate: Tensor, forget: Tensor, *rest: Tensor
) -> list[Tensor]:
    new = candidate + (cell - candidate) * (forget + rest[-1] * cell).sigmoid()
    new = torch.where(rest[0], cell, new) if is_masked else new
    return [new, cell, new]


def _one_direction(scan: Scan, direction: int) -> tuple[Tensor, Tensor]:
    def in_order(steps: Tensor) -> Tensor:
        return steps.flip(0) if direction else steps

    candidate, forget, reset, *fourth = widen(scan.gates[:, :, direction]).unbind(-1)
    forget_bias, reset_bias = widen(scan.bias[:, direction]).unbind()
    masks = [] if scan.pad_mask is None else [scan.pad_mask[:, :, None]]
    rows, constants = [candidate, forget + forget_bias, *masks], []
    if scan.weight_c.dim() == 3:
        forget_weight, reset_weight = widen(scan.weight_c[:, direction]).unbind()
        constants.append(forget_weight)
    else:
        forget_weight, reset_weight = widen(scan.weight_c[:, :, direction]).unbind(-1)
        rows.append(forget_weight)
    step, first = functools.partial(_step, bool(masks)), widen(scan.cell[:, direction])
    last, before, after = exporting.scan(step, [first], list(map(in_order, rows)), constants)

    reset = (reset + reset_weight * in_order(before) + reset_bias).sigmoid()
    if scan.dropout_mask is not None:
        reset = reset * widen(scan.dropout_mask[:, direction])
    skip: Any = fourth[0] if fourth else 0.0
    if scan.skip is not None:
        skip = widen(scan.skip[:, :, direction])
        skip = skip if scan.scale is None else skip * widen(scan.scale)
    hidden = skip + (in_order(after.tanh() if scan.tanh else after) - skip) * reset
    return hidden.masked_fill(masks[0], 0) if masks else hidden, last


def _scan(*args: Any) -> tuple[Tensor, Tensor, None]:
    *operands, half_output, _ = args
    scan = Scan(*operands)
    directions = range(scan.gates.shape[2])
    hidden, cell = zip(*(_one_direction(scan, d) for d in directions), strict=True)
    dtype = scan.gates.dtype if half_output else scan.cell.dtype
    return torch.stack(hidden, 2).to(dtype), torch.stack(cell, 1).to(scan.cell.dtype), None


def run(*args: Any) -> tuple[Tensor, Tensor]:
    return sru_scan.recurrence(*args, scan=_scan)  # type: ignore[misc]
