"""The equations of each cell in Triton, for both the per-step and the on-chip kernels.

`gates` is a tuple of float32 tiles before their activations. Without a cell state of its own,
`cell` is the hidden state again, so that one signature serves every kind. A step gives the next
hidden state and cell. Its backward gives the gradients of `gates` and `cell`.
"""

import triton
import triton.language as tl

from fxcast.cells.cell import Cell


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the sigmoid form cancels, and three terms of the series are exact in float32.
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 0.01, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def load_gates(first: tl.tensor, size: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`COUNT` tiles that lie `size` elements apart."""
    gates = (tl.load(first, mask, 0.0).to(tl.float32),)
    for gate in tl.static_range(1, COUNT):
        gates += (tl.load(first + gate * size, mask, 0.0).to(tl.float32),)  # type: ignore[assignment]
    return gates


@triton.jit
def store_gates(first: tl.tensor, gates: tl.tuple, size: tl.tensor, mask: tl.tensor) -> None:
    for gate in tl.static_range(len(gates)):
        tl.store(first + gate * size, gates[gate], mask)


@triton.jit
def add_gates(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    total: tl.tuple = (left[0] + right[0],)
    for gate in tl.static_range(1, len(left)):
        total += (left[gate] + right[gate],)
    return total


@triton.jit
def join_gates(from_input: tl.tuple, from_hidden: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    """Add the two products. With one more sum than gates, those of the last gate stay apart."""
    gates = add_gates(from_input, from_hidden)
    if len(gates) == SUMS:
        return gates
    else:
        return gates[: SUMS - 2] + (from_input[SUMS - 2], from_hidden[SUMS - 2])  # noqa: RUF005


@triton.jit
def split_gradients(grad_gates: tl.tuple, GATES: tl.constexpr) -> tl.tuple:
    """The gradients of the two operands of `join_gates`."""
    if len(grad_gates) == GATES:
        return grad_gates, grad_gates
    else:
        return grad_gates[:GATES], grad_gates[: GATES - 1] + grad_gates[GATES:]


@triton.jit
def _lstm_gates(gates: tl.tuple, cell: tl.tensor) -> tl.tuple:
    admit, forget, emit = tl.sigmoid(gates[0]), tl.sigmoid(gates[1]), tl.sigmoid(gates[3])
    candidate = tanh(gates[2])
    return admit, forget, candidate, emit, forget * cell + admit * candidate


@triton.jit
def lstm(gates: tl.tuple, cell: tl.tensor) -> tl.tuple:
    _, _, _, emit, next_cell = _lstm_gates(gates, cell)
    return emit * tanh(next_cell), next_cell


@triton.jit
def lstm_backward(
    gates: tl.tuple, cell: tl.tensor, grad_hidden: tl.tensor, grad_cell: tl.tensor
) -> tl.tuple:
    admit, forget, candidate, emit, next_cell = _lstm_gates(gates, cell)
    squashed = tanh(next_cell)
    grad = grad_cell + grad_hidden * emit * (1 - squashed * squashed)
    return (
        grad * candidate * admit * (1 - admit),
        grad * cell * forget * (1 - forget),
        grad * admit * (1 - candidate * candidate),
        grad_hidden * squashed * emit * (1 - emit),
    ), grad * forget


@triton.jit
def _gru_gates(gates: tl.tuple) -> tl.tuple:
    reset = tl.sigmoid(gates[0])
    return reset, tl.sigmoid(gates[1]), tanh(gates[2] + reset * gates[3])


@triton.jit
def gru(gates: tl.tuple, cell: tl.tensor) -> tl.tuple:
    _, keep, candidate = _gru_gates(gates)
    hidden = candidate + keep * (cell - candidate)
    return hidden, hidden


@triton.jit
def gru_backward(
    gates: tl.tuple, cell: tl.tensor, grad_hidden: tl.tensor, grad_cell: tl.tensor
) -> tl.tuple:
    reset, keep, candidate = _gru_gates(gates)
    grad = grad_hidden + grad_cell
    grad_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    return (
        grad_candidate * gates[3] * reset * (1 - reset),
        grad * (cell - candidate) * keep * (1 - keep),
        grad_candidate,
        grad_candidate * reset,
    ), grad * keep


@triton.jit
def rnn_tanh(gates: tl.tuple, cell: tl.tensor) -> tl.tuple:
    hidden = tanh(gates[0])
    return hidden, hidden


@triton.jit
def rnn_tanh_backward(
    gates: tl.tuple, cell: tl.tensor, grad_hidden: tl.tensor, grad_cell: tl.tensor
) -> tl.tuple:
    hidden = tanh(gates[0])
    return ((grad_hidden + grad_cell) * (1 - hidden * hidden),), tl.zeros_like(grad_cell)


@triton.jit
def rnn_relu(gates: tl.tuple, cell: tl.tensor) -> tl.tuple:
    hidden = tl.where(gates[0] < 0, 0.0, gates[0])  # Unlike `maximum`, this keeps NaN.
    return hidden, hidden


@triton.jit
def rnn_relu_backward(
    gates: tl.tuple, cell: tl.tensor, grad_hidden: tl.tensor, grad_cell: tl.tensor
) -> tl.tuple:
    return (tl.where(gates[0] <= 0, 0.0, grad_hidden + grad_cell),), tl.zeros_like(grad_cell)


def constants(cell: Cell, is_backward: bool = False) -> dict[str, object]:
    """What a kernel is specialized on for a kind of cell. Its equations bear the cell's name."""
    shared = {"GATES": cell.gates, "SUMS": cell.sums}
    if is_backward:
        return shared | {"STEP": globals()[f"{cell.name}_backward"]}
    return shared | {"STEP": globals()[cell.name], "HAS_CELL": cell.has_cell_state}
