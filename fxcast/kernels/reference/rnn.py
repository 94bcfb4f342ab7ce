"""Layers of an LSTM, a GRU or a plain RNN, in one or both directions."""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast import formats
from fxcast.cells.layer import Gradients, Layer, layer_by_layer
from fxcast.kernels.reference import fill_gradients, widen

Store = Callable[[Tensor], Tensor]
"""What becomes of a value that a kernel keeps in memory between two of its steps."""


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _one_direction(layer: Layer, direction: int, store: Store, store_state: Store) -> list[Tensor]:
    count = len(layer.weights) // layer.directions
    weight_ih, weight_hh, *projection = layer.weights[direction * count : (direction + 1) * count]
    bias_ih, bias_hh = layer.biases[2 * direction : 2 * direction + 2] or (None, None)
    projected = store(F.linear(store(layer.input), weight_ih, bias_ih))
    packed = layer.batch_sizes is not None
    sizes = [] if layer.batch_sizes is None else layer.batch_sizes.tolist()
    steps = projected.split(sizes) if packed else projected.unbind()
    state = [store_state(part[direction]) for part in layer.state]
    outputs = []
    for from_input in reversed(steps) if direction else steps:
        rows = from_input.shape[0]
        active = [part[:rows] for part in state]
        from_hidden = store(F.linear(store(active[0]), weight_hh, bias_hh))
        active = list(map(store_state, layer.cell.step(from_input, from_hidden, active)))
        if projection:
            active[0] = store_state(F.linear(active[0], *projection))
        outputs.append(active[0])
        state = [torch.cat([new, old[rows:]]) for new, old in zip(active, state, strict=True)]
    if direction:
        outputs.reverse()
    return [torch.cat(outputs) if packed else torch.stack(outputs), *state]


def both_directions(
    layer: Layer, store: Store = _as_it_is, store_state: Store = _as_it_is
) -> list[Tensor]:
    runs = (_one_direction(layer, d, store, store_state) for d in range(layer.directions))
    outputs, *state = zip(*runs, strict=True)
    return [torch.cat(outputs, -1), *(torch.stack(part) for part in state)]


def run_layer(layer: Layer) -> list[Tensor]:
    """Every step's hidden state, with directions side by side, then the last state."""
    wide = layer.with_tensors([widen(tensor) for tensor in layer.tensors()])
    results = layer_by_layer(wide, lambda one, _: both_directions(one))
    return [result.to(layer.state[0].dtype) for result in results]


def describe() -> str:
    return "reference"


def label(kind: str, hidden_size: int) -> str:
    return f"{kind} with {hidden_size} units"


def classify(layer: Layer, *_: object) -> tuple[str, Hashable]:
    dtypes = layer.input.dtype, layer.state[0].dtype, layer.weights[0].dtype
    sizes = layer.input.shape[-1], layer.output_size, layer.directions, layer.layers
    options = bool(layer.biases), layer.batch_sizes is None
    lengths = layer.steps.bit_length(), layer.state[0].shape[1].bit_length()
    return label(layer.kind, layer.hidden_size), (dtypes, sizes, options, lengths)


def new_saved(layer: Layer) -> Tensor:
    """Room for what `forward` leaves to `backward`. It must work on fake tensors."""
    return layer.input.new_empty(0)


def forward(layer: Layer, results: Sequence[Tensor], saved: Tensor | None) -> None:
    """Fill the contiguous `results` as `run_layer` does. `saved` is None in inference."""
    for result, value in zip(results, run_layer(formats.unpacked(layer)), strict=True):
        result.copy_(value)


def backward(layer: Layer, saved: Tensor, grads: Sequence[Tensor], into: Gradients) -> None:
    """Fill `into` from the gradients of the results, leaving `saved` as it is."""
    layer, results = formats.unpacked(layer), [into.input, *into.state, *into.weights, *into.biases]
    fill_gradients(
        lambda *tensors: run_layer(layer.with_tensors(tensors)),
        layer.tensors(),
        grads,
        results + [None] * (len(layer.tensors()) - len(results)),
    )
