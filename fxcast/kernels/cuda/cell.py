"""The equations of the four cells in Triton, for both the per-step and the on-chip kernels.

`gates` is a tuple of float32 tiles before their activations. Only an LSTM has a cell of its own;
for the other kinds `cell` is the hidden state again, so that one signature serves all four.
"""

import triton
import triton.language as tl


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
def join_gates(from_input: tl.tuple, from_hidden: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """Add the two products. A GRU keeps those of its candidate apart, as a fourth gate."""
    gates = add_gates(from_input, from_hidden)
    if KIND == "gru":
        return gates[0], gates[1], from_input[2], from_hidden[2]
    else:
        return gates


@triton.jit
def split_gradients(grad_gates: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """The gradients of the two operands of `join_gates`."""
    if KIND == "gru":
        reset, keep, input_candidate, hidden_candidate = grad_gates
        return (reset, keep, input_candidate), (reset, keep, hidden_candidate)
    else:
        return grad_gates, grad_gates


@triton.jit
def _lstm(gates: tl.tuple, cell: tl.tensor) -> tl.tuple:
    admit, forget, emit = tl.sigmoid(gates[0]), tl.sigmoid(gates[1]), tl.sigmoid(gates[3])
    candidate = tanh(gates[2])
    return admit, forget, candidate, emit, forget * cell + admit * candidate


@triton.jit
def _gru(gates: tl.tuple) -> tl.tuple:
    reset = tl.sigmoid(gates[0])
    return reset, tl.sigmoid(gates[1]), tanh(gates[2] + reset * gates[3])


@triton.jit
def step(gates: tl.tuple, cell: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The next hidden state and cell."""
    if KIND == "lstm":
        _, _, _, emit, next_cell = _lstm(gates, cell)
        hidden = emit * tanh(next_cell)
    else:
        if KIND == "gru":
            _, keep, candidate = _gru(gates)
            hidden = candidate + keep * (cell - candidate)
        elif KIND == "rnn_tanh":
            hidden = tanh(gates[0])
        else:
            hidden = tl.where(gates[0] < 0, 0.0, gates[0])  # Unlike `maximum`, this keeps NaN.
        next_cell = hidden
    return hidden, next_cell


@triton.jit
def step_backward(
    gates: tl.tuple,
    cell: tl.tensor,
    grad_hidden: tl.tensor,
    grad_cell: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """The gradients of `gates` and `cell`, from those of the results of `step`."""
    if KIND == "lstm":
        admit, forget, candidate, emit, next_cell = _lstm(gates, cell)
        squashed = tanh(next_cell)
        grad = grad_cell + grad_hidden * emit * (1 - squashed * squashed)
        return (
            grad * candidate * admit * (1 - admit),
            grad * cell * forget * (1 - forget),
            grad * admit * (1 - candidate * candidate),
            grad_hidden * squashed * emit * (1 - emit),
        ), grad * forget
    elif KIND == "gru":
        reset, keep, candidate = _gru(gates)
        grad = grad_hidden + grad_cell
        grad_candidate = grad * (1 - keep) * (1 - candidate * candidate)
        return (
            grad_candidate * gates[3] * reset * (1 - reset),
            grad * (cell - candidate) * keep * (1 - keep),
            grad_candidate,
            grad_candidate * reset,
        ), grad * keep
    else:
        hidden, _ = step(gates, cell, KIND)
        grad = grad_hidden + grad_cell
        if KIND == "rnn_tanh":
            grad *= 1 - hidden * hidden
        else:
            grad = tl.where(hidden <= 0, 0.0, grad)
        return (grad,), tl.zeros_like(grad)
