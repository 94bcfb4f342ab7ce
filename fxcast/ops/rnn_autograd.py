"""The derivatives of the recurrent ops. Gradients go to `weights`, though `rounded` is read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast import formats
from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Layer, Needs
from fxcast.kernels.reference import rounded_value
from fxcast.kernels.reference.rnn import run_layer
from fxcast.ops import library
from fxcast.ops.rnn_checks import check_layer
from fxcast.torch_internals import dispatcher, regions

Forward = Callable[[Layer, Tensors], tuple[Tensors, Sequence[Tensor | None]]]
"""From a layer and its rounded weights to its results, and what else backward needs."""
Backward = Callable[[Layer, Sequence[Any], Tensors, Needs], list[Tensor]]
"""From a layer with rounded weights, what forward kept and the results' gradients."""


def _run_rounded(layer: Layer, rounded: Tensors) -> list[Tensor]:
    rounded = formats.unpacked(layer._replace(weights=rounded)).weights
    weights = [rounded_value(*pair) for pair in zip(layer.weights, rounded, strict=True)]
    return run_layer(layer._replace(weights=weights))


def reference(layer: Layer, rounded: Tensors) -> list[Tensor]:
    """What an op returns, in plain torch."""
    check_layer(layer._replace(weights=rounded), layer.weights)
    return [*_run_rounded(layer, rounded), layer.input.new_empty(0)]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Forward, Backward, Layer, Tensors], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        forward, ctx.run_backward, layer, rounded = call
        with dispatcher.below_autograd():
            results, kept = forward(layer, rounded)
        ctx.save_for_backward(layer.batch_sizes, *tensors, *rounded, *kept)
        ctx.kind, ctx.layers = layer.kind, layer.layers
        ctx.lengths = [len(x) for x in (layer.state, layer.weights, layer.biases, rounded, kept)]
        return tuple(results)

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        batch_sizes, input, *rest = ctx.saved_tensors
        tensors = iter(rest)
        state, weights, biases, rounded, kept = (
            [next(tensors) for _ in range(length)] for length in ctx.lengths
        )
        layer = Layer(ctx.kind, input, batch_sizes, state, weights, biases, ctx.layers)
        if library.needs_reference(grads):
            found = library.differentiable_gradients(
                lambda *tensors: _run_rounded(layer.with_tensors(tensors), rounded),
                layer.tensors(),
                grads,
            )
            return None, *found
        wanted = ctx.needs_input_grad[1:]
        needs = Needs(wanted[0], any(wanted[1 + len(state) :]))
        found = ctx.run_backward(layer._replace(weights=rounded), kept, grads, needs)
        found = found if needs.input else [None, *found]
        return None, *found, *[None] * (len(wanted) - len(found))


def record(forward: Forward, backward: Backward, layer: Layer, rounded: Tensors) -> list[Tensor]:
    """What an op returns, under autograd."""
    results = _Layer.apply((forward, backward, layer, rounded), *layer.tensors())
    # Autograd keeps what backward needs, so callers get an empty tensor in its place.
    return [*results, layer.input.new_empty(0)]
