"""The routes that run a stack one layer at a time, on a kernel that fills tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Gradients, Layer, Needs, layer_by_layer
from fxcast.kernels.reference import rnn as reference
from fxcast.ops.routes import Route, Tape


class Kernel(NamedTuple):
    """The functions of `reference.rnn` that have these names. Only they read what is saved."""

    new_saved: Callable[[Layer], Any]
    forward: Callable[[Layer, Tensors, Any], None]
    backward: Callable[[Layer, Any, Tensors, Gradients], None]


def _forward(kernel: Kernel, stack: Layer, train: bool) -> tuple[list[Tensor], Tape | None]:
    inner_inputs: list[Tensor] = []
    saved: list[Any] = []

    def run(layer: Layer, index: int) -> list[Tensor]:
        if train:
            inner_inputs.extend([layer.input] * (index > 0))
            saved.append(kernel.new_saved(layer))
        results = layer.new_results()
        kernel.forward(layer, results, saved[-1] if train else None)
        return results

    results = layer_by_layer(stack, run)
    return results, functools.partial(_backward, kernel, inner_inputs, saved) if train else None


def _backward(
    kernel: Kernel,
    inner_inputs: Tensors,
    saved: Sequence[Any],
    stack: Layer,
    output: Tensor | None,
    grads: Tensors,
    needs: Needs,
    retain: bool,
) -> Gradients:
    into, (grad_output, *grad_state) = stack.new_gradients(needs), grads
    for index, input in reversed(list(enumerate([stack.input, *inner_inputs]))):
        grad_input = torch.empty_like(input) if index else into.input
        own = Gradients(
            grad_input,
            [stack.share(part, index) for part in into.state],
            stack.share(into.weights, index),
            stack.share(into.biases, index),
        )
        own_grads = [grad_output, *(stack.share(part, index) for part in grad_state)]
        kernel.backward(stack.at(index, input), saved[index], own_grads, own)
        if grad_input is not None:
            grad_output = grad_input
    return into


def route(name: str, kernel: Kernel) -> Route:
    return Route(name, functools.partial(_forward, kernel))


REFERENCE = route("reference", Kernel(reference.new_saved, reference.forward, reference.backward))
