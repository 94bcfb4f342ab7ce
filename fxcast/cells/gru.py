"""The gated recurrent unit."""

from torch import Tensor

from fxcast.cells.cell import Cell, Tensors, split_gates


def step(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> list[Tensor]:
    input_reset, input_keep, input_candidate = split_gates(from_input, 3)
    hidden_reset, hidden_keep, hidden_candidate = split_gates(from_hidden, 3)
    reset = (input_reset + hidden_reset).sigmoid()
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    return [candidate + (input_keep + hidden_keep).sigmoid() * (state[0] - candidate)]


GRU = Cell("gru", step, gates=3, saves=5, keeps_apart=True)
