"""The routes through torch's own recurrent functions, which take a whole stack in one dtype."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Gradients, Layer, Needs
from fxcast.ops.routes import Route, Tape
from fxcast.ops.routes.recording import Recording
from fxcast.torch_internals import aten

Visible = Callable[[Layer, Any], Tensors]
"""Of a stack and its output, the tensors that the recording may save but must not keep."""


def call(
    stack: Layer, bidirectional: bool, dropout: float, train: bool, batch_first: bool = False
) -> Tensors:
    """`torch.lstm` or one of its kin."""
    cells = stack.layers * (1 + bidirectional)
    count, parameters = len(stack.weights) // cells, []
    for cell in range(cells):
        weight_ih, weight_hh, *projection = stack.weights[cell * count : (cell + 1) * count]
        parameters += [weight_ih, weight_hh, *stack.biases[2 * cell : 2 * cell + 2], *projection]
    state = stack.cell.as_state(stack.state)
    shared = state, parameters, bool(stack.biases), stack.layers, dropout, train
    function = getattr(torch, stack.kind)
    if stack.batch_sizes is None:
        return function(stack.input, *shared, bidirectional, batch_first)
    return function(stack.input, stack.batch_sizes, *shared, bidirectional)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous in `dtype`, with one copy at most."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def forward(
    stack: Layer, weights: Tensors, biases: Tensors, train: bool, visible: Visible
) -> tuple[list[Tensor], Tape | None]:
    """Run `stack` on these copies of its parameters, in their dtype."""
    activations = [_as(x, weights[0].dtype) for x in (stack.input, *stack.state)]
    operands, dtype = [*activations, *weights, *biases], stack.state[0].dtype

    def run(tensors: Tensors) -> Tensors:
        return call(stack.with_tensors(tensors), stack.directions == 2, 0.0, train)

    if not train:
        return [_as(result, dtype) for result in run(operands)], None
    recording = Recording(run, operands)
    results = [_as(result, dtype) for result in recording.results]
    recording.give_back(visible(stack, results[0]))
    results = [result.clone() if recording.reads(result) else result for result in results]
    return results, functools.partial(_backward, recording, visible)


def _backward(
    recording: Recording,
    visible: Visible,
    stack: Layer,
    output: Tensor | None,
    grads: Tensors,
    needs: Needs,
    retain: bool,
) -> Gradients:
    operands, first_weight = stack.tensors(), 1 + len(stack.state)
    wanted = range(0 if needs.input else 1, len(operands) if needs.parameters else first_weight)
    grads = [_as(grad, recording.results[0].dtype) for grad in grads]
    found = iter(recording.gradients(visible(stack, output), grads, wanted, retain))
    input = _as(next(found), stack.input.dtype) if needs.input else None
    state = [_as(next(found), part.dtype) for part in stack.state]
    if not needs.parameters:
        return Gradients(input, state, [], [])
    weights, biases = stack.new_parameter_gradients()
    aten.copy_all([*weights, *biases], list(found))
    return Gradients(input, state, weights, biases)


def _forward_as_traced(stack: Layer, train: bool) -> tuple[list[Tensor], Tape | None]:
    dtype = stack.state[0].dtype
    weights, biases = ([_as(x, dtype) for x in part] for part in (stack.weights, stack.biases))
    return forward(stack, weights, biases, train, lambda stack, output: stack.tensors())


TORCH = Route("torch", _forward_as_traced)
"""For a device that fxcast has no kernel for. Nothing is rounded but the weights."""
