"""What the two Triton routes share: buffers, and the products that lie outside the loop.

Buffers are contiguous. Those with an entry for each step are `[rows, directions, size]`, where a
row is one step of one sequence, so padded and packed inputs look alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcast.cells.layer import Gradients, Layer
from fxcast.kernels.cuda import hardware
from fxcast.torch_internals import aten


class Saved(NamedTuple):
    """Each step's gates, and the state that it started from, in float32."""

    gates: Tensor
    hidden: Tensor
    cell: Tensor
    unprojected: Tensor
    """The step's hidden state before the projection, if there is one."""


class Forward(NamedTuple):
    """A forward loop reads the first five, updates the float32 state, and fills `output`."""

    from_input: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    first_hidden: Tensor
    first_cell: Tensor
    """With `first_hidden`, the state before any step. With packed input it is the state itself."""
    hidden: Tensor
    cell: Tensor
    output: Tensor
    rounded: Tensor
    """`first_hidden` in the dtype of the weights, for the loop to overwrite."""


class Backward(NamedTuple):
    """Gradients. A backward loop reads `output`, updates the float32 state, and fills the rest."""

    output: Tensor
    hidden: Tensor
    cell: Tensor
    from_input: Tensor
    from_hidden: Tensor
    """The same tensor as `from_input`, unless the cell keeps a gate's products apart."""
    projected: Tensor


def _multiplies_in_half(left: Tensor) -> bool:
    is_half = left.dtype != torch.float32 and hardware.has_dtype(left)
    # torch refuses a float32 result while its flag for float16 sums is set.
    return left.is_cuda and is_half and not torch.backends.cuda.matmul.allow_fp16_accumulation


def bind_product(left: Tensor, right: Tensor, out: Tensor | None) -> Callable[[], Tensor]:
    """`product`, to be called again whenever `left` has new values."""
    if left.dtype == right.dtype and _multiplies_in_half(left):
        return lambda: torch.mm(left, right, out_dtype=torch.float32, out=out)
    wide = right.float()
    return lambda: torch.mm(left.float(), wide, out=out)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """A matrix product that is summed and returned in float32."""
    return bind_product(left, right, out)()


def weights_of(layer: Layer, index: int) -> Sequence[Tensor]:
    """Each direction's `weight_ih` (0), `weight_hh` (1) or `weight_hr` (2)."""
    return layer.weights[index :: len(layer.weights) // layer.directions]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).contiguous()


def _saved_sizes(layer: Layer) -> list[int]:
    return [
        layer.cell.sums * layer.hidden_size,
        layer.output_size,
        layer.hidden_size if layer.cell.has_cell_state else 0,
        layer.hidden_size if layer.projects else 0,
    ]


def _rows(layer: Layer) -> int:
    return layer.input.shape[0] * (layer.input.shape[1] if layer.batch_sizes is None else 1)


def new_saved(layer: Layer) -> Tensor:
    size = _rows(layer) * layer.directions * sum(_saved_sizes(layer))
    return layer.input.new_empty(size, dtype=torch.float32)


def _view_saved(layer: Layer, saved: Tensor) -> Saved:
    rows, directions, sizes = _rows(layer), layer.directions, _saved_sizes(layer)
    parts = saved.split([rows * directions * size for size in sizes])
    gates, hidden, cell, unprojected = (
        part.view(rows, directions, size) for part, size in zip(parts, sizes, strict=True)
    )
    return Saved(gates, hidden, cell if layer.cell.has_cell_state else hidden, unprojected)


def _wide(results: Sequence[Tensor]) -> list[Tensor]:
    """Float32 room to work in, which is `results` where those are float32 themselves."""
    return [
        x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in results
    ]


def _copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    pairs = [pair for pair in zip(destinations, sources, strict=True) if pair[0] is not pair[1]]
    aten.copy_all([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def forward(
    loop: Callable[[Layer, Forward, Saved | None], None],
    layer: Layer,
    results: Sequence[Tensor],
    saved: Tensor | None,
) -> None:
    (output, *last), new = results, layer.weights[0].new_empty
    input = layer.input if layer.input.dtype == layer.weights[0].dtype else new(layer.input.shape)
    rounded, state = new(layer.state[0].shape), _wide(last)
    _copy([input, rounded], [layer.input, layer.state[0]])
    from_input = product(input.flatten(0, -2), joined(weights_of(layer, 0)).t())
    bias_ih, bias_hh = (joined(layer.biases[i::2]) if layer.biases else None for i in (0, 1))
    if layer.batch_sizes is None:
        first = [part.contiguous() for part in layer.state]
    else:
        _copy(first := state, layer.state)
    output = output.view(-1, layer.directions, layer.output_size)
    states = first[0], first[-1], state[0], state[-1]
    buffers = Forward(from_input, bias_ih, bias_hh, *states, output, rounded)
    loop(layer, buffers, None if saved is None else _view_saved(layer, saved))
    _copy(last, state)


def backward(
    loop: Callable[[Layer, Backward, Saved], None],
    layer: Layer,
    saved: Tensor,
    grads: Sequence[Tensor],
    into: Gradients,
) -> None:
    def new_rounded(size: int) -> Tensor:
        return layer.weights[0].new_empty(_rows(layer), layer.directions, size)

    _copy(state := _wide(into.state), grads[1:])
    from_input = new_rounded(layer.cell.gates * layer.hidden_size)
    buffers = Backward(
        grads[0].contiguous().view(-1, layer.directions, layer.output_size),
        state[0],
        state[1] if layer.cell.has_cell_state else torch.zeros_like(state[0]),
        from_input,
        torch.empty_like(from_input) if layer.cell.keeps_apart else from_input,
        new_rounded(layer.output_size if layer.projects else 0),
    )
    steps = _view_saved(layer, saved)
    loop(layer, buffers, steps)
    if not layer.cell.has_cell_state:
        state[0] += buffers.cell
    _copy(into.state, state)
    if into.input is not None:
        found = product(from_input.flatten(1), joined(weights_of(layer, 0)))
        into.input.copy_(found.view_as(into.input))
    if into.weights:
        _fill_parameter_gradients(layer, buffers, steps, into)


def _fill_parameter_gradients(layer: Layer, grad: Backward, saved: Saved, into: Gradients) -> None:
    """One product for each weight, over all steps."""
    input = layer.input.to(layer.weights[0].dtype).flatten(0, -2)
    weights, biases = iter(into.weights), iter(into.biases)
    for direction in range(layer.directions):
        from_input, from_hidden = grad.from_input[:, direction], grad.from_hidden[:, direction]
        product(from_input.t(), input, next(weights))
        product(from_hidden.t(), saved.hidden[:, direction].to(input.dtype), next(weights))
        if layer.projects:
            unprojected = saved.unprojected[:, direction].to(input.dtype)
            product(grad.projected[:, direction].t(), unprojected, next(weights))
        for gates in (from_input, from_hidden) if into.biases else ():
            torch.sum(gates, 0, dtype=torch.float32, out=next(biases))
