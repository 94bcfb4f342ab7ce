"""What the two Triton routes share: buffers, and the products that lie outside the loop.

Buffers are contiguous. Those with an entry for each step are `[rows, directions, size]`, where a
row is one step of one sequence, so padded and packed inputs look alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxcast.cells.layer import Gradients, Layer
from fxcast.kernels.cuda import hardware
from fxcast.torch_internals import dispatcher


class Saved(NamedTuple):
    """What backward needs of each step. Operands of products are in the dtype of the weights."""

    gates: Tensor
    cell: Tensor
    """In float32, like `gates`: the cell that the step started from, or else the hidden state."""
    hidden: Tensor
    """The one that the step started from."""
    unprojected: Tensor
    """The step's hidden state before the projection, if there is one."""


class ProductGradients(NamedTuple):
    """Those of each step's products, in the dtype of the weights. A backward loop fills them."""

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
    # Inductor may write such a product as a sum itself, and then forgets `out_dtype`.
    if out is None and dispatcher.is_recording_ops() and _multiplies_in_half(left):
        if any(guard_or_false(size == 1) for size in (*left.shape, right.shape[1])):
            return (left.float().unsqueeze(2) * right.float()).sum(1)
    return bind_product(left, right, out)()


def weights_of(layer: Layer, index: int) -> Sequence[Tensor]:
    """Each direction's `weight_ih` (0), `weight_hh` (1) or `weight_hr` (2)."""
    return layer.weights[index :: len(layer.weights) // layer.directions]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).contiguous()


def _by_step(layer: Layer, size: int, dtype: torch.dtype | None = None) -> Tensor:
    rows = layer.input.shape[0] * (layer.input.shape[1] if layer.batch_sizes is None else 1)
    return layer.weights[0].new_empty((rows, layer.directions, size), dtype=dtype)


def new_saved(layer: Layer) -> Saved:
    size, hidden = layer.hidden_size, _by_step(layer, layer.output_size)
    return Saved(
        _by_step(layer, layer.cell.sums * size, torch.float32),
        _by_step(layer, size, torch.float32),
        hidden,
        _by_step(layer, size) if layer.projects else hidden,
    )


def new_product_gradients(layer: Layer) -> ProductGradients:
    from_input = _by_step(layer, layer.cell.gates * layer.hidden_size)
    return ProductGradients(
        from_input,
        torch.empty_like(from_input) if layer.cell.keeps_apart else from_input,
        _by_step(layer, layer.output_size) if layer.projects else from_input,
    )


def gates_from_input(layer: Layer) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The input's product for all steps, and the two biases, which the loop adds."""
    from_input = product(_rounded_rows(layer), joined(weights_of(layer, 0)).t())
    if not layer.biases:
        return from_input, None, None
    return from_input, joined(layer.biases[::2]), joined(layer.biases[1::2])


def _rounded_rows(layer: Layer) -> Tensor:
    return layer.input.to(layer.weights[0].dtype).flatten(0, -2)


def fill_gradients(layer: Layer, grad: ProductGradients, saved: Saved, into: Gradients) -> None:
    """All but the state's, each with one product over all steps."""
    if into.input is not None:
        operands = grad.from_input.flatten(1), joined(weights_of(layer, 0))
        rows = into.input.flatten(0, -2)
        if rows.dtype == torch.float32:
            product(*operands, rows)
        else:
            rows.copy_(product(*operands))
    if not into.weights:
        return
    input, weights, biases = _rounded_rows(layer), iter(into.weights), iter(into.biases)
    for direction in range(layer.directions):
        from_input, from_hidden = grad.from_input[:, direction], grad.from_hidden[:, direction]
        product(from_input.t(), input, next(weights))
        product(from_hidden.t(), saved.hidden[:, direction], next(weights))
        if layer.projects:
            product(
                grad.projected[:, direction].t(), saved.unprojected[:, direction], next(weights)
            )
        if into.biases:
            grad_bias_ih = torch.sum(from_input, 0, dtype=torch.float32, out=next(biases))
            if layer.cell.keeps_apart:
                torch.sum(from_hidden, 0, dtype=torch.float32, out=next(biases))
            else:
                next(biases).copy_(grad_bias_ih)
