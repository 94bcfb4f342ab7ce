"""A recurrent layer in C++. Backward is one sweep over the steps, then one product a gradient."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxcast import formats
from fxcast.cells.layer import Gradients, Layer
from fxcast.formats.pairs import is_paired
from fxcast.formats.panels import WIDTH, padded
from fxcast.kernels.cpu.linear import matmul
from fxcast.kernels.cpu.native import describe, library

__all__ = ["backward", "describe", "forward", "new_saved"]

_UNPACKING_COST = 4
"""The time to unpack a weight's element over the time to pad a gradient's, on Zen 3."""


def _saved_shape(layer: Layer) -> tuple[int, int, int]:
    """Each row holds the previous hidden state, the cell's values, and a projection's input."""
    width = layer.output_size + (layer.cell.saves + layer.projects) * layer.hidden_size
    return layer.directions, math.prod(layer.input.shape[:-1]), width


def new_saved(layer: Layer) -> Tensor:
    return layer.input.new_empty(_saved_shape(layer), dtype=torch.float32)


def forward(layer: Layer, results: Sequence[Tensor], saved: Tensor | None) -> None:
    kind, input, batch_sizes, state, weights, biases, _ = layer
    output, *last = results
    library().rnn_forward(kind, input, biases, output, last, saved, batch_sizes, state, weights)


def _padded_alike(layer: Layer, grads: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both operands with padding after each gate, or both without, whichever is quicker."""
    if layer.hidden_size % WIDTH == 0 or formats.is_plain(weight) or layer.cell.gates == 1:
        return grads, weight
    gates, (rows, depth), columns = layer.cell.gates, grads.shape, layer.input.shape[-1]
    if rows < _UNPACKING_COST * columns:
        return padded(grads, gates), weight
    return grads, formats.unpack(weight, (depth, columns), gates)


def _input_gradient(
    layer: Layer, from_input: Sequence[Tensor], multiply: Callable[..., None], result: Tensor
) -> None:
    """Each direction's gradients times its `weight_ih`, summed before they are rounded."""
    is_sum = len(from_input) == 2
    products = (
        result.new_empty(2, *result.shape, dtype=torch.float32).unbind() if is_sum else [result]
    )
    weights = layer.weights[:: 2 + layer.projects]
    for grads, weight, product in zip(from_input, weights, products, strict=True):
        multiply(*_padded_alike(layer, grads, weight), None, product)
    if is_sum:
        torch.add(products[0], products[1], out=result)


def backward(layer: Layer, saved: Tensor, grads: Sequence[Tensor], into: Gradients) -> None:
    directions, rows, width = shape = _saved_shape(layer)
    if saved.shape != shape or saved.dtype != torch.float32 or not saved.is_contiguous():
        # This library's forward did not make it, so it cannot be read.
        saved = new_saved(layer)
        forward(layer, [saved.new_empty(grad.shape) for grad in grads], saved)

    # Products in pairs would round these gradients each time they read them.
    in_pairs = is_paired(layer.weights[1])
    dtype = torch.bfloat16 if in_pairs else torch.float32

    def for_each_direction(size: int) -> list[Tensor]:
        return [saved.new_empty(rows, size, dtype=dtype) for _ in range(directions)]

    # The gradients of the results of each weight's products.
    cell, hidden_size, output_size = layer.cell, layer.hidden_size, layer.output_size
    from_input = for_each_direction(cell.gates * hidden_size)
    from_hidden = for_each_direction(cell.gates * hidden_size) if cell.keeps_apart else from_input
    projected = for_each_direction(output_size) if layer.projects else []
    library().rnn_backward(
        layer.kind,
        saved,
        grads[0],
        into.state,
        from_input,
        from_hidden,
        projected,
        into.biases,
        layer.batch_sizes,
        grads[1:],
        layer.weights,
    )

    multiply = library().matmul_in_pairs if in_pairs else matmul
    if into.input is not None:
        _input_gradient(layer, from_input, multiply, into.input.flatten(0, -2))
    if not into.weights:
        return
    input, results = layer.input.flatten(0, -2), iter(into.weights)
    for direction in range(directions):
        multiply(from_input[direction].t(), input, None, next(results))
        multiply(from_hidden[direction].t(), saved[direction, :, :output_size], None, next(results))
        if projected:
            unprojected = saved[direction, :, width - hidden_size :]
            multiply(projected[direction].t(), unprojected, None, next(results))
