"""One layer of an LSTM, a GRU or a plain RNN, in one or both directions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.kernels.reference import fill_gradients, widen
from fxcast.kernels.reference.panels import unpack

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def gates_by_weight(kind: str, projects: bool = False) -> list[int]:
    """How many gates each of one direction's weights has."""
    return [GATES[kind], GATES[kind], *[1] * projects]


class Layer(NamedTuple):
    """A layer's operands, with any strides. A single cell is a layer of one step."""

    kind: str
    input: Tensor
    """`[steps, batch, input_size]`, or `[rows, input_size]` when packed."""
    batch_sizes: Tensor | None
    """The rows in each step of a packed input: int64, on the CPU, never increasing."""
    state: Sequence[Tensor]
    """`hidden[directions, batch, output_size]`, and an LSTM's `cell[..., hidden_size]`."""
    weights: Sequence[Tensor]
    """For each direction `weight_ih`, `weight_hh` and, with a projection, `weight_hr`.
    Any of them may be packed in panels."""
    biases: Sequence[Tensor]
    """For each direction `bias_ih` and `bias_hh`; or none."""

    @property
    def directions(self) -> int:
        return self.state[0].shape[0]

    @property
    def hidden_size(self) -> int:
        return self.state[-1].shape[2]

    @property
    def output_size(self) -> int:
        return self.state[0].shape[2]

    @property
    def projects(self) -> bool:
        return len(self.weights) == 3 * self.directions

    def weight_shapes(self) -> list[tuple[int, int]]:
        gates = GATES[self.kind] * self.hidden_size
        shapes = [(gates, self.input.shape[-1]), (gates, self.output_size)]
        return [*shapes, *[(self.output_size, self.hidden_size)] * self.projects] * self.directions

    def weight_gates(self) -> list[int]:
        return gates_by_weight(self.kind, self.projects) * self.directions

    def without_panels(self) -> "Layer":
        if all(weight.dim() == 2 for weight in self.weights):
            return self
        weights = map(unpack, self.weights, self.weight_shapes(), self.weight_gates())
        return self._replace(weights=list(weights))

    def tensors(self) -> list[Tensor]:
        return [self.input, *self.state, *self.weights, *self.biases]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Layer":
        first_weight = 1 + len(self.state)
        first_bias = first_weight + len(self.weights)
        return self._replace(
            input=tensors[0],
            state=tensors[1:first_weight],
            weights=tensors[first_weight:first_bias],
            biases=tensors[first_bias:],
        )


class Gradients(NamedTuple):
    """Contiguous tensors for a backward to fill. Those that are not wanted are left out."""

    input: Tensor | None
    state: Sequence[Tensor]
    weights: Sequence[Tensor]
    """Float32, like `biases`, whatever the dtype of the layer's weights."""
    biases: Sequence[Tensor]


def _parts(gates: Tensor, count: int) -> list[Tensor]:
    # By index, because FX traces `step` too and cannot iterate over a proxy.
    parts = gates.chunk(count, -1)
    return [parts[index] for index in range(count)]


def step(
    kind: str, from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]
) -> list[Tensor]:
    """The next state, given the two products that feed the gates."""
    if kind == "lstm":
        admit, forget, candidate, emit = _parts(from_input + from_hidden, 4)
        cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * cell.tanh(), cell]
    if kind == "gru":
        input_reset, input_keep, input_candidate = _parts(from_input, 3)
        hidden_reset, hidden_keep, hidden_candidate = _parts(from_hidden, 3)
        reset = (input_reset + hidden_reset).sigmoid()
        candidate = (input_candidate + reset * hidden_candidate).tanh()
        return [candidate + (input_keep + hidden_keep).sigmoid() * (state[0] - candidate)]
    gates = from_input + from_hidden
    return [gates.tanh() if kind == "rnn_tanh" else gates.relu()]


def _one_direction(layer: Layer, direction: int) -> list[Tensor]:
    count = len(layer.weights) // layer.directions
    weight_ih, weight_hh, *projection = layer.weights[direction * count : (direction + 1) * count]
    bias_ih, bias_hh = layer.biases[2 * direction : 2 * direction + 2] or (None, None)
    projected = F.linear(layer.input, weight_ih, bias_ih)
    packed = layer.batch_sizes is not None
    sizes = [] if layer.batch_sizes is None else layer.batch_sizes.tolist()
    steps = projected.split(sizes) if packed else projected.unbind()
    state = [part[direction] for part in layer.state]
    outputs = []
    for from_input in reversed(steps) if direction else steps:
        rows = from_input.shape[0]
        active = [part[:rows] for part in state]
        active = step(layer.kind, from_input, F.linear(active[0], weight_hh, bias_hh), active)
        if projection:
            active[0] = F.linear(active[0], *projection)
        outputs.append(active[0])
        state = [torch.cat([new, old[rows:]]) for new, old in zip(active, state, strict=True)]
    if direction:
        outputs.reverse()
    return [torch.cat(outputs) if packed else torch.stack(outputs), *state]


def run_layer(layer: Layer) -> list[Tensor]:
    """Every step's hidden state, with directions side by side, then the last state."""
    wide = layer.with_tensors([widen(tensor) for tensor in layer.tensors()])
    outputs, *state = zip(*(_one_direction(wide, d) for d in range(layer.directions)), strict=True)
    results = [torch.cat(outputs, -1), *(torch.stack(part) for part in state)]
    return [result.to(layer.state[0].dtype) for result in results]


def new_saved(layer: Layer) -> Tensor:
    """Room for what `forward` leaves to `backward`. It must work on fake tensors."""
    return layer.input.new_empty(0)


def forward(layer: Layer, results: Sequence[Tensor], saved: Tensor | None) -> None:
    """Fill the contiguous `results` as `run_layer` does. `saved` is None in inference."""
    for result, value in zip(results, run_layer(layer.without_panels()), strict=True):
        result.copy_(value)


def backward(layer: Layer, saved: Tensor, grads: Sequence[Tensor], into: Gradients) -> None:
    """Fill `into` from the gradients of the results, leaving `saved` as it is."""
    layer, results = layer.without_panels(), [into.input, *into.state, *into.weights, *into.biases]
    fill_gradients(
        lambda *tensors: run_layer(layer.with_tensors(tensors)),
        layer.tensors(),
        grads,
        results + [None] * (len(layer.tensors()) - len(results)),
    )
