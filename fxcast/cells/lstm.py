"""Long short-term memory."""

from torch import Tensor

from fxcast.cells.cell import Cell, Tensors, split_gates


def step(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> list[Tensor]:
    admit, forget, candidate, emit = split_gates(from_input + from_hidden, 4)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


LSTM = Cell("lstm", step, gates=4, saves=5, has_cell_state=True)
