"""The operands of recurrent layers, as every kernel takes them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.cells import CELLS
from fxcast.cells.cell import Cell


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
    Any of them may be in another `WeightFormat`."""
    biases: Sequence[Tensor]
    """For each direction `bias_ih` and `bias_hh`; or none."""
    layers: int = 1

    @property
    def cell(self) -> Cell:
        return CELLS[self.kind]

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
        rows, size = self.cell.gates * self.hidden_size, self.output_size
        directions, others = (
            self.directions,
            [(rows, size), *[(size, self.hidden_size)] * self.projects],
        )
        first, later = [(rows, self.input.shape[-1]), *others], [(rows, directions * size), *others]
        return first * directions + later * (directions * (self.layers - 1))

    def weight_gates(self) -> list[int]:
        return self.cell.weight_gates(self.projects) * self.state[0].shape[0]

    def result_shapes(self) -> list[Sequence[int]]:
        output = (*self.input.shape[:-1], self.directions * self.output_size)
        return [output, *(part.shape for part in self.state)]

    def new_results(self) -> list[Tensor]:
        return [self.state[0].new_empty(shape) for shape in self.result_shapes()]

    def new_parameter_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        dtype = torch.float64 if self.input.dtype == torch.float64 else torch.float32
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

    @classmethod
    def of(cls, layer: Layer, tensors: Sequence[Tensor], needs: Needs) -> "Gradients":
        """The reverse of `tensors`."""
        first_weight = needs.input + len(layer.state)
        first_bias = first_weight + len(layer.weights)
        return cls(
            tensors[0] if needs.input else None,
            tensors[needs.input : first_weight],
            tensors[first_weight:first_bias],
            tensors[first_bias:],
        )

    def tensors(self) -> list[Tensor]:
        input = [] if self.input is None else [self.input]
        return [*input, *self.state, *self.weights, *self.biases]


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
