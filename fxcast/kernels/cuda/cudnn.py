"""The cuDNN route, through torch's public RNN functions, which also run on the CPU.

Everything is rounded to the dtype of the weights, because cuDNN takes only one.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxcast import compat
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


@functools.cache
def _flat_layout(
    kind: str, dtype: torch.dtype, device: torch.device, **options: int
) -> tuple[int, list[int]]:
    """The length of cuDNN's buffer, and each parameter's offset in it.

    The layout is cuDNN's to choose, so it is read off a module that torch has flattened. torch
    does not flatten bfloat16, which lies as float16 does.
    """
    dtype = torch.float32 if dtype == torch.float32 else torch.float16
    module = nn.RNNBase(kind.upper(), **options, device="meta", dtype=dtype)  # type: ignore[arg-type]
    parameters = list(module.to_empty(device=device).parameters())
    storages = {parameter.untyped_storage() for parameter in parameters}
    if len(storages) == 1:
        length = storages.pop().nbytes() // dtype.itemsize
        return length, [int(parameter.storage_offset()) for parameter in parameters]
    *offsets, length = itertools.accumulate((x.numel() for x in parameters), initial=0)
    return length, offsets


def _operands(layer: Layer) -> list[Tensor]:
    """The input, the state, and the parameters as views of one buffer, with no history."""
    dtype = layer.weights[0].dtype
    length, offsets = _flat_layout(
        layer.kind,
        dtype,
        layer.input.device,
        input_size=layer.input.shape[-1],
        hidden_size=layer.hidden_size,
        bias=bool(layer.biases),
        bidirectional=layer.directions == 2,
        proj_size=layer.output_size if layer.projects else 0,
    )
    # cuDNN reads biases from the buffer even if the layer has none.
    flat = (
        layer.weights[0].new_empty(length) if layer.biases else layer.weights[0].new_zeros(length)
    )
    parameters = _in_torch_order(layer.directions, layer.weights, layer.biases)
    views = [
        flat[offset : offset + parameter.numel()].view_as(parameter).copy_(parameter.detach())
        for parameter, offset in zip(parameters, offsets, strict=True)
    ]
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
