"""The cuDNN route, through torch's public RNN functions, which also run on the CPU.

Everything is rounded to the dtype of the weights, because cuDNN takes only one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcast import compat
from fxcast.kernels.cuda import flat
from fxcast.kernels.reference.rnn import Gradients, Layer


class Graph(NamedTuple):
    """A recorded forward. It holds cuDNN's reserve space, whose size only cuDNN knows."""

    leaves: list[Tensor]
    results: Sequence[Tensor]


def _in_torch_order(
    directions: int, weights: Sequence[Tensor], biases: Sequence[Tensor]
) -> list[Tensor]:
    count, ordered = len(weights) // directions, []
    for direction in range(directions):
        weight_ih, weight_hh, *projection = weights[direction * count : (direction + 1) * count]
        ordered += [weight_ih, weight_hh, *biases[2 * direction : 2 * direction + 2], *projection]
    return ordered


def _operands(layer: Layer) -> list[Tensor]:
    """The input, the state, and the parameters as views of one buffer, with no history."""
    dtype = layer.weights[0].dtype
    views = _in_torch_order(layer.directions, *flat.parameters(layer))
    activations = [x.detach().to(dtype).contiguous() for x in (layer.input, *layer.state)]
    return [tensor.detach() for tensor in (*activations, *views)]


def _run(layer: Layer, operands: Sequence[Tensor], train: bool) -> Sequence[Tensor]:
    function, first_parameter = getattr(torch, layer.kind), 1 + len(layer.state)
    state = operands[1:first_parameter] if layer.kind == "lstm" else operands[1]
    shared = state, operands[first_parameter:], bool(layer.biases), 1, 0.0, train
    if layer.batch_sizes is None:
        return function(operands[0], *shared, layer.directions == 2, False)
    return function(operands[0], layer.batch_sizes, *shared, layer.directions == 2)


def record(layer: Layer) -> Graph:
    leaves = _operands(layer)
    # These hooks hide the graph from the caller's, with which checkpointing would discard it.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with compat.recording_gradients(), hooks:
        return Graph(leaves, _run(layer, [leaf.requires_grad_() for leaf in leaves], train=True))


def forward(layer: Layer, results: Sequence[Tensor], train: bool) -> Graph | None:
    graph = record(layer) if train else None
    values = graph.results if graph else _run(layer, _operands(layer), train=False)
    for result, value in zip(results, values, strict=True):
        result.copy_(value.detach())
    return graph


def backward(layer: Layer, graph: Graph, grads: Sequence[Tensor], into: Gradients) -> None:
    parameters = into.weights and _in_torch_order(layer.directions, into.weights, into.biases)
    pairs = zip(graph.leaves, [into.input, *into.state, *parameters], strict=False)
    wanted = {leaf: result for leaf, result in pairs if result is not None}
    rounded = [grad.to(layer.weights[0].dtype) for grad in grads]
    with compat.recording_gradients():
        found = torch.autograd.grad(graph.results, list(wanted), rounded, retain_graph=True)
    for result, gradient in zip(wanted.values(), found, strict=True):
        result.copy_(gradient)
