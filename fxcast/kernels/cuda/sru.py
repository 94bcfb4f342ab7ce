"""The SRU recurrence on CUDA: the launches of the kernels in `scan`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast.kernels.reference import sru as reference
from fxcast.kernels.reference.sru import Scan

# One lane for each thread, in small programs: lanes are all the parallelism that there is.
_WARPS = 2
_BLOCK = 32 * _WARPS
# Twice this many steps' operands are in registers at once.
_AHEAD = 4
# With no stated limit, NVIDIA's assembler spills a few registers to reach a round number.
_OPTIONS = {} if torch.version.hip else {"maxnreg": 168}

_AXES = "tbdhp"

# Triton 3.6 cannot take None inside a tuple.
Operand = tuple[Tensor, tuple[int, ...]] | tuple[()]


def describe() -> str:
    return "Triton"


def _operand(tensor: Tensor | None, axes: str) -> Operand:
    """`tensor` and its stride along each of `_AXES`, which is 0 where it has no such axis."""
    if tensor is None:
        return ()
    strides = dict(zip(axes, tensor.stride(), strict=False))
    return tensor, tuple(strides.get(axis, 0) for axis in _AXES)


def _by_step(scan: Scan) -> tuple[Operand, ...]:
    return (
        _operand(scan.gates, "tbdhp"),
        _operand(scan.weight_c if scan.weight_c.dim() == 5 else None, "tbdhp"),
        _operand(scan.gates[..., 3] if scan.gates.shape[4] == 4 else scan.skip, "tbdh"),
        _operand(None if scan.pad_mask is None else scan.pad_mask.view(torch.uint8), "tb"),
    )


def _once(scan: Scan, state: Tensor) -> tuple[Operand, ...]:
    return (
        _operand(scan.weight_c if scan.weight_c.dim() == 3 else None, "pdh"),
        _operand(scan.bias, "pdh"),
        _operand(None if scan.skip is None else scan.scale, ""),
        _operand(scan.dropout_mask, "bdh"),
        _operand(state, "bdh"),
    )


def _launch(name: str, scan: Scan, *args: object, **constants: int) -> None:
    from fxcast.kernels.cuda import sru_kernels as kernels

    steps, batch, directions, size, _ = scan.gates.shape
    with torch.cuda.device_of(scan.gates):
        getattr(kernels, name)[-(-batch * size // _BLOCK), directions](
            *args,
            *(steps, batch, size),
            **constants,
            TANH=scan.tanh,
            BLOCK=_BLOCK,
            AHEAD=_AHEAD,
            num_warps=_WARPS,
            enable_fp_fusion=True,
            **_OPTIONS,
        )


def forward(scan: Scan, hidden: Tensor, last_cell: Tensor, saved: Tensor | None) -> None:
    """`saved` gets the cell that each step started from."""
    if scan.gates.numel() == 0:
        return reference.forward(scan, hidden, last_cell, saved)
    _launch("scan_forward", scan, _by_step(scan), _once(scan, scan.cell), hidden, last_cell, saved)


def backward(
    scan: Scan, saved: Tensor, grads: Sequence[Tensor], into: Sequence[Tensor | None]
) -> None:
    if scan.gates.numel() == 0:
        return reference.backward(scan, saved, grads, into)
    grad_gates, grad_skip, grad_weight_c, grad_bias, grad_cell = into
    has_step_weights = scan.weight_c.dim() == 5
    sums = saved.new_empty(4, *scan.cell.shape)
    _launch(
        "scan_backward",
        scan,
        (*_by_step(scan), _operand(saved, "tbdh"), _operand(grads[0], "tbdh")),
        _once(scan, grads[1]),
        *(grad_gates, grad_skip, grad_weight_c if has_step_weights else None, grad_cell, sums),
        GATES=scan.gates.shape[4],
    )
    # Summing over the batch here, not with atomics, gives the same bits on every run.
    shared = grad_bias, None if has_step_weights else grad_weight_c
    for gradient, total in zip(shared, sums.sum(1).chunk(2), strict=True):
        if gradient is not None:
            gradient.copy_(total)
