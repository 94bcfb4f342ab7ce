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


def _product(layer: Layer) -> Callable[..., None]:
    return library().matmul_in_pairs if is_paired(layer.weights[1]) else matmul


def _padded_alike(layer: Layer, grads: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both operands with padding after each gate, or both without, whichever is quicker."""
    gates, (rows, depth), columns = layer.cell.gates, grads.shape, layer.input.shape[-1]
    if formats.is_plain(weight) or gates == 1 or layer.hidden_size % WIDTH == 0:
        return grads, weight
    if rows < _UNPACKING_COST * columns:
        return padded(grads, gates), weight
    return grads, formats.unpack(weight, (depth, columns), gates)


def _input_gradient(layer: Layer, from_input: Tensor, result: Tensor) -> None:
    """Each direction's gradients times its `weight_ih`, summed before they are rounded."""
    directions = layer.directions
    products = [result] if directions == 1 else from_input.new_empty(2, *result.shape).unbind()
    for direction, weight in enumerate(layer.weights[:: 2 + layer.projects]):
        left, right = _padded_alike(layer, from_input[:, direction], weight)
        _product(layer)(left, right, None, products[direction])
    if directions == 2:
        torch.add(products[0], products[1], out=result)


def backward(layer: Layer, saved: Tensor, grads: Sequence[Tensor], into: Gradients) -> None:
    directions, rows, _ = shape = _saved_shape(layer)
    if saved.shape != shape or saved.dtype != torch.float32 or not saved.is_contiguous():
        # This library's forward did not make it, so it cannot be read.
        saved = new_saved(layer)
        forward(layer, [saved.new_empty(grad.shape) for grad in grads], saved)

    # The gradients of the results of each weight's products.
    from_input = saved.new_empty(rows, directions, layer.cell.gates * layer.hidden_size)
    from_hidden = torch.empty_like(from_input) if layer.cell.keeps_apart else from_input
    projected = saved.new_empty(rows, directions, layer.output_size) if layer.projects else None
    library().rnn_backward(
        layer.kind,
        saved,
        grads[0],
        into.state,
        from_input,
        from_hidden,
        projected,
        layer.batch_sizes,
        grads[1:],
        layer.weights,
    )

    if into.input is not None:
        _input_gradient(layer, from_input, into.input.flatten(0, -2))
    if not into.weights:
        return
    input, multiply = layer.input.flatten(0, -2), _product(layer)
    for direction, kept in enumerate(saved):
        weights = into.weights[(2 + layer.projects) * direction :]
        multiply(from_input[:, direction].t(), input, None, weights[0])
        multiply(from_hidden[:, direction].t(), kept[:, : layer.output_size], None, weights[1])
        if projected is not None:
            unprojected = kept[:, kept.shape[1] - layer.hidden_size :]
            multiply(projected[:, direction].t(), unprojected, None, weights[2])
        if into.biases:
            bias_ih, bias_hh = into.biases[2 * direction : 2 * direction + 2]
            torch.sum(from_input[:, direction], 0, out=bias_ih)
            if from_hidden is from_input:
                bias_hh.copy_(bias_ih)
            else:
                torch.sum(from_hidden[:, direction], 0, out=bias_hh)
