"""`fxcast::sru`: the SRU recurrence, with operands laid out as in the `sru` package."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.kernels.reference.sru import DIFFERENTIABLE, Scan, run_scan
from fxcast.ops import dispatch, library
from fxcast.ops.checks import check_operands, check_shape
from fxcast.torch_internals import dispatcher, regions

_SCAN = (
    "Tensor gates, Tensor? skip, Tensor weight_c, Tensor bias, Tensor cell, Tensor? scale, "
    "Tensor? dropout_mask, Tensor? pad_mask, bool tanh"
)
_FIELDS = len(Scan._fields)


def _check(scan: Scan) -> None:
    gates, skip, weight_c, bias, cell, scale, dropout_mask, pad_mask, _ = scan
    if gates.dim() != 5 or gates.shape[2] not in (1, 2) or gates.shape[4] not in (3, 4):
        raise RuntimeError(
            "sru: expected gates of shape [steps, batch, 1 or 2, hidden_size, 3 or 4], got "
            f"{list(gates.shape)}"
        )
    if skip is not None and gates.shape[4] == 4:
        raise RuntimeError("sru: the fourth gate is the skip term, so `skip` must be None")
    check_operands("sru", gates, skip, weight_c, bias, cell, scale, dropout_mask)
    shape = gates.shape[:4]
    check_shape("sru", "the skip term", skip, shape)
    check_shape("sru", "weight_c", weight_c, (*shape, 2) if weight_c.dim() > 3 else bias.shape)
    check_shape("sru", "bias", bias, (2, *shape[2:]))
    check_shape("sru", "c0", cell, shape[1:])
    check_shape("sru", "scale_x", scale, (1,))
    check_shape("sru", "the dropout mask", dropout_mask, shape[1:])
    check_shape("sru", "mask_pad", pad_mask, shape[:2])
    if pad_mask is not None and (pad_mask.dtype != torch.bool or pad_mask.device != gates.device):
        raise RuntimeError(
            f"sru: expected a bool mask_pad on the same device as the input ({gates.device}), "
            f"got {pad_mask.dtype} on {pad_mask.device}"
        )


def _hidden_dtype(scan: Scan, half_output: bool) -> torch.dtype:
    return scan.gates.dtype if half_output else scan.cell.dtype


def _allocate(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    scan, (half_output, train) = Scan(*args[:_FIELDS]), args[_FIELDS:]
    shape = scan.gates.shape[:4]
    return (
        scan.cell.new_empty(shape, dtype=_hidden_dtype(scan, half_output)),
        scan.cell.new_empty(scan.cell.shape),
        scan.cell.new_empty(shape if train else 0, dtype=torch.float32),
    )


def _forward(device: str, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    scan, train = Scan(*args[:_FIELDS]), args[-1]
    hidden, cell, saved = _allocate(*args)
    dtype = scan.gates.dtype
    dispatch.run("sru", "forward", device, dtype, scan, hidden, cell, saved if train else None)
    return hidden, cell, saved


sru_scan = library.primitive(
    f"sru_scan({_SCAN}, bool half_output, bool train) -> (Tensor, Tensor, Tensor)",
    _forward,
    _allocate,
    lambda *args: _check(Scan(*args[:_FIELDS])),
)


def _check_backward(*args: Any) -> None:
    scan, (saved, grad_hidden, grad_cell) = Scan(*args[:_FIELDS]), args[_FIELDS:]
    _check(scan)
    check_operands("sru", scan.gates, grad_hidden, grad_cell)
    check_shape("sru", "the saved cells", saved, scan.gates.shape[:4])
    check_shape("sru", "the gradient of hidden", grad_hidden, saved.shape)
    check_shape("sru", "the gradient of the last cell", grad_cell, scan.cell.shape)


def _allocate_gradients(*args: Any) -> list[Tensor | None]:
    return [None if x is None else x.new_empty(x.shape) for x in args[:DIFFERENTIABLE]]


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _backward(device: str, *args: Any) -> list[Tensor]:
    scan, (saved, *grads) = Scan(*args[:_FIELDS]), library.resolved(args[_FIELDS:])
    gradients = _allocate_gradients(*args)
    dispatch.run("sru", "backward", device, scan.gates.dtype, scan, saved, grads, gradients)
    return _present(gradients)


sru_scan_backward = library.primitive(
    f"sru_scan_backward({_SCAN}, Tensor saved, Tensor grad_hidden, Tensor grad_cell) -> Tensor[]",
    _backward,
    lambda *args: _present(_allocate_gradients(*args)),
    _check_backward,
)


def _reference(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    scan, half_output = Scan(*args[:_FIELDS]), args[_FIELDS]
    _check(scan)
    hidden, cell = run_scan(scan)
    return hidden.to(_hidden_dtype(scan, half_output)), cell.to(scan.cell.dtype), cell.new_empty(0)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.tanh, half_output = args
        if any(ctx.needs_input_grad[DIFFERENTIABLE:]):
            raise RuntimeError("sru: the scale and the masks have no gradient; detach them")
        with dispatcher.below_autograd():
            hidden, cell, saved = sru_scan(*tensors, ctx.tanh, half_output, True)
        ctx.save_for_backward(*tensors, saved)
        return hidden, cell

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, saved = ctx.saved_tensors
        operands, constants = tensors[:DIFFERENTIABLE], (*tensors[DIFFERENTIABLE:], ctx.tanh)
        if library.needs_reference(grads):
            found = library.differentiable_gradients(
                lambda *operands: run_scan(Scan._make((*operands, *constants))), operands, grads
            )
        else:
            present = iter(sru_scan_backward(*operands, *constants, saved, *grads))
            found = [None if operand is None else next(present) for operand in operands]
        return *found, *[None] * (len(constants) + 1)


library.differentiate(
    sru_scan, lambda *args: (*_Scan.apply(*args[:-1]), args[0].new_empty(0)), _reference
)


def recurrence(
    gates: Tensor,
    input: Tensor,
    weight_c: Tensor,
    bias: Tensor,
    cell: Tensor,
    scale: Tensor | None,
    dropout_mask: Tensor | None,
    pad_mask: Tensor | None,
    hidden_size: int,
    bidirectional: bool,
    has_skip_term: bool,
    tanh: bool,
    half_output: bool,
    scan: library.Op = sru_scan,
) -> tuple[Tensor, Tensor]:
    """Every step's hidden state, `[steps, batch, directions * hidden_size]`, and the last cell.

    A 2-D `input` is one step. Hidden has the dtype of `gates` if `half_output` is set; otherwise,
    like the last cell, it has the dtype of `cell`.
    """
    if input.dim() not in (2, 3):
        raise ValueError(f"sru: expected a 2-D or 3-D input, got shape {list(input.shape)}")
    steps, batch = input.shape[:2] if input.dim() == 3 else (1, input.shape[0])
    units = (1 + bidirectional, hidden_size)
    width, shape = units[0] * hidden_size, (steps, batch, *units)
    count = gates.shape[-1] // width
    if gates.numel() != steps * batch * width * count or count not in (3, 4):
        raise RuntimeError(
            f"sru: expected {3 * width} or {4 * width} gates for each of {steps} x {batch} "
            f"inputs, got shape {list(gates.shape)}"
        )
    check_shape("sru", "c0", cell, (batch, width))
    gates, skip = gates.reshape(*shape, count), None
    if not has_skip_term:
        gates = gates[..., :3]
    elif count == 3:
        check_shape("sru", "an input", input, (*input.shape[:-1], width))
        skip = input.reshape(shape)
        if scale is not None and scale.requires_grad:
            skip, scale = skip * scale, None
    if pad_mask is not None:
        if input.dim() == 3:
            flat = pad_mask.flatten(1) if pad_mask.dim() > 2 else pad_mask
            check_shape("sru", "mask_pad", flat, (steps, batch))
        pad_mask = pad_mask.reshape(steps, batch) != 0
    hidden, cell, _ = scan(
        gates,
        skip,
        weight_c.reshape((2, *units) if weight_c.dim() == 1 else (*shape, 2)),
        bias.reshape(2, *units),
        cell.reshape(shape[1:]),
        None if scale is None or skip is None else scale.reshape(1),
        None if dropout_mask is None else dropout_mask.reshape(shape[1:]),
        pad_mask,
        tanh,
        half_output,
        False,
    )
    return hidden.flatten(2), cell.flatten(1)


def plain_recurrence(*args: Any) -> tuple[Tensor, Tensor]:
    """`recurrence` with no fxcast op in it."""
    return recurrence(*args, scan=_reference)  # type: ignore[misc]


sru = library.composite(
    "sru(Tensor gates, Tensor input, Tensor weight_c, Tensor bias, Tensor cell, Tensor? scale, "
    "Tensor? dropout_mask, Tensor? pad_mask, int hidden_size, bool bidirectional, "
    "bool has_skip_term, bool tanh, bool half_output) -> (Tensor, Tensor)",
    recurrence,
)
