"""Layers of an LSTM, a GRU or a plain RNN, in one or both directions."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.formats.panels import unpack
from fxcast.kernels.reference import fill_gradients, wide_dtype, widen

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def gates_by_weight(kind: str, projects: bool = False) -> list[int]:
    """How many gates each of one direction's weights has."""
    return [GATES[kind], GATES[kind], *[1] * projects]


class Layer(NamedTuple):
    """A layer's operands, with any strides. A single cell is a layer of one step.

    In a stack, each layer's state, weights and biases follow those of the layer below.
    """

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
    layers: int = 1

    @property
    def steps(self) -> int:
        return (self.input if self.batch_sizes is None else self.batch_sizes).shape[0]

    @property
    def directions(self) -> int:
        return self.state[0].shape[0] // self.layers

    @property
    def hidden_size(self) -> int:
        return self.state[-1].shape[2]

    @property
    def output_size(self) -> int:
        return self.state[0].shape[2]

    @property
    def projects(self) -> bool:
        return bool(len(self.weights) == 3 * self.state[0].shape[0])

    def weight_shapes(self) -> list[tuple[int, int]]:
        gates, directions, size = (
            GATES[self.kind] * self.hidden_size,
            self.directions,
            self.output_size,
        )
        others = [(gates, size), *[(size, self.hidden_size)] * self.projects]
        first, later = (
            [(gates, self.input.shape[-1]), *others],
            [(gates, directions * size), *others],
        )
        return first * directions + later * (directions * (self.layers - 1))

    def weight_gates(self) -> list[int]:
        return gates_by_weight(self.kind, self.projects) * self.state[0].shape[0]

    def result_shapes(self) -> list[Sequence[int]]:
        output = (*self.input.shape[:-1], self.directions * self.output_size)
        return [output, *(part.shape for part in self.state)]

    def new_results(self) -> list[Tensor]:
        return [self.state[0].new_empty(shape) for shape in self.result_shapes()]

    def new_parameter_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        dtype = wide_dtype(self.input)
        return (
            [self.input.new_empty(shape, dtype=dtype) for shape in self.weight_shapes()],
            [self.input.new_empty(bias.shape, dtype=dtype) for bias in self.biases],
        )

    def new_gradients(self, needs: "Needs") -> "Gradients":
        return Gradients(
            self.input.new_empty(self.input.shape) if needs.input else None,
            [part.new_empty(part.shape) for part in self.state],
            *(self.new_parameter_gradients() if needs.parameters else ([], [])),
        )

    def share(self, items: Any, index: int) -> Any:
        """One layer's part of a list or a tensor that covers the whole stack."""
        if self.layers == 1:
            return items
        count = (items.shape[0] if isinstance(items, Tensor) else len(items)) // self.layers
        return items[index * count : (index + 1) * count]

    def at(self, index: int, input: Tensor) -> "Layer":
        """One layer of the stack, with its own input."""
        state = [self.share(part, index) for part in self.state]
        weights, biases = self.share(self.weights, index), self.share(self.biases, index)
        return Layer(self.kind, input, self.batch_sizes, state, weights, biases)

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


class Needs(NamedTuple):
    """Which gradients are wanted, beside those of the state."""

    input: bool
    parameters: bool


class Gradients(NamedTuple):
    """Contiguous tensors for a backward to fill. Those that are not wanted are left out."""

    input: Tensor | None
    state: Sequence[Tensor]
    weights: Sequence[Tensor]
    """Float32, like `biases`, whatever the dtype of the layer's weights."""
    biases: Sequence[Tensor]

    def tensors(self) -> list[Tensor]:
        input = [] if self.input is None else [self.input]
        return [*input, *self.state, *self.weights, *self.biases]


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


def layer_by_layer(
    stack: Layer, run: Callable[[Layer, int], Sequence[Tensor]], dropout: float = 0.0
) -> list[Tensor]:
    """A stack's results, from those that `run` gives for each layer and its index."""
    input, last = stack.input, []
    for index in range(stack.layers):
        if index and dropout:
            input = F.dropout(input, dropout)
        input, *state = run(stack.at(index, input), index)
        last.append(state)
    return [input, *(last[0] if len(last) == 1 else map(torch.cat, zip(*last, strict=True)))]


def _both_directions(layer: Layer, index: int) -> list[Tensor]:
    outputs, *state = zip(*(_one_direction(layer, d) for d in range(layer.directions)), strict=True)
    return [torch.cat(outputs, -1), *(torch.stack(part) for part in state)]


def run_layer(layer: Layer) -> list[Tensor]:
    """Every step's hidden state, with directions side by side, then the last state."""
    wide = layer.with_tensors([widen(tensor) for tensor in layer.tensors()])
    return [result.to(layer.state[0].dtype) for result in layer_by_layer(wide, _both_directions)]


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
