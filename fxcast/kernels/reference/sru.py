"""The elementwise recurrence of the Simple Recurrent Unit (Lei et al., 2018)."""

from collections.abc import Hashable, Sequence
from typing import Final, NamedTuple

import torch
from torch import Tensor

from fxcast.kernels.reference import fill_gradients, widen


class Scan(NamedTuple):
    """The recurrence's operands, with any strides. A second direction runs from the last step."""

    gates: Tensor
    """`[steps, batch, directions, hidden_size, 3 or 4]`: candidate, forget, reset and skip."""
    skip: Tensor | None
    """`[steps, batch, directions, hidden_size]`, only beside three gates. With neither it is 0."""
    weight_c: Tensor
    """`[2, directions, hidden_size]`, or `[steps, batch, directions, hidden_size, 2]`."""
    bias: Tensor
    """`[2, directions, hidden_size]`."""
    cell: Tensor
    """`[batch, directions, hidden_size]`."""
    scale: Tensor | None
    """One element, which multiplies `skip`."""
    dropout_mask: Tensor | None
    """`[batch, directions, hidden_size]`."""
    pad_mask: Tensor | None
    """`[steps, batch]`, bool. Where it is set, the cell is carried over and hidden is 0."""
    tanh: bool


DIFFERENTIABLE: Final = 5
"""The first fields of a `Scan` have gradients; the rest are constants."""


def _one_direction(scan: Scan, direction: int) -> tuple[Tensor, Tensor]:
    def steps_of(tensor: Tensor) -> Sequence[Tensor]:
        return widen(tensor[:, :, direction]).unbind()

    gates = steps_of(scan.gates)
    if scan.weight_c.dim() == 3:
        weights = [widen(scan.weight_c[:, direction]).t()] * len(gates)
    else:
        weights = list(steps_of(scan.weight_c))
    skips = None if scan.skip is None else steps_of(scan.skip)
    scale = 1.0 if scan.scale is None else widen(scan.scale).reshape(())
    kept = 1.0 if scan.dropout_mask is None else widen(scan.dropout_mask[:, direction])
    forget_bias, reset_bias = widen(scan.bias[:, direction])
    cell = widen(scan.cell[:, direction])
    outputs = {}
    for step in reversed(range(len(gates))) if direction else range(len(gates)):
        candidate, forget, reset, *fourth = gates[step].unbind(-1)
        forget = (forget + weights[step][..., 0] * cell + forget_bias).sigmoid()
        reset = (reset + weights[step][..., 1] * cell + reset_bias).sigmoid()
        new_cell = candidate + (cell - candidate) * forget
        skip = fourth[0] if fourth else 0.0 if skips is None else skips[step] * scale
        hidden = skip + ((new_cell.tanh() if scan.tanh else new_cell) - skip) * kept * reset
        if scan.pad_mask is not None:
            padded = scan.pad_mask[step, :, None]
            new_cell, hidden = torch.where(padded, cell, new_cell), hidden.masked_fill(padded, 0)
        cell, outputs[step] = new_cell, hidden
    if not outputs:
        return widen(scan.gates[:, :, direction, :, 0]), cell
    return torch.stack([outputs[step] for step in sorted(outputs)]), cell


def run_scan(scan: Scan) -> tuple[Tensor, Tensor]:
    """`hidden[steps, batch, directions, hidden_size]` and the last cell, not yet rounded."""
    directions = range(scan.gates.shape[2])
    hidden, cell = zip(*(_one_direction(scan, d) for d in directions), strict=True)
    return torch.stack(hidden, 2), torch.stack(cell, 1)


def describe() -> str:
    return "reference"


def label(hidden_size: int) -> str:
    return f"sru with {hidden_size} units"


def classify(scan: Scan, *_: object) -> tuple[str, Hashable]:
    steps, batch, directions, hidden_size, gates = scan.gates.shape
    forms = tuple((x.dtype, x.dim()) if isinstance(x, Tensor) else x for x in scan)
    return label(hidden_size), (forms, directions, gates, steps.bit_length(), batch.bit_length())


def forward(scan: Scan, hidden: Tensor, last_cell: Tensor, saved: Tensor | None) -> None:
    """Fill the contiguous results. `saved` is float32, shaped as `hidden`; None in inference."""
    for result, value in zip((hidden, last_cell), run_scan(scan), strict=True):
        result.copy_(value)


def backward(
    scan: Scan, saved: Tensor, grads: Sequence[Tensor], into: Sequence[Tensor | None]
) -> None:
    """Fill `into`: for each differentiable operand, a contiguous tensor like it, or None as it."""
    fill_gradients(
        lambda *tensors: run_scan(Scan._make((*tensors, *scan[DIFFERENTIABLE:]))),
        scan[:DIFFERENTIABLE],
        grads,
        into,
    )
