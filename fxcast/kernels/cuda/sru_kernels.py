"""The SRU recurrence in Triton. A lane follows one hidden unit of one sequence through time.

The work is bound by memory, and a lane's steps are serial. So each turn of the loop issues the
loads of the next `AHEAD` steps, then computes the steps that the last turn loaded.

An operand is `()` or `(pointer, strides)`, with strides along steps, batch, directions, units and
parts. Buffers that fxcast allocates are contiguous, and arrive as plain pointers.
"""

import triton
import triton.language as tl

from fxcast.kernels.cuda.cell import add_gates, store_gates, tanh


@triton.jit
def _lanes(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Each lane's sequence, direction and unit, and its offset in `[batch, directions, size]`."""
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sequence, direction, unit = lane // size, tl.program_id(1).to(tl.int64), lane % size
    return (sequence, direction, unit), (sequence * tl.num_programs(1) + direction) * size + unit


@triton.jit
def _locate(count: tl.tensor, extent: tl.tuple, lanes: tl.tuple) -> tl.tuple:
    """The step that comes after `count` others, and the lanes that have it."""
    steps, batch, reverse = extent
    step = tl.where(reverse, steps - 1 - count, count).to(tl.int64)
    return step, lanes[0] < tl.where(count < steps, batch, 0)


@triton.jit
def _follow(operands: tl.tuple, lanes: tl.tuple) -> tl.tuple:
    """Turn each operand into its lanes' first addresses, and its strides along steps and parts."""
    followed: tl.tuple = ()
    for index in tl.static_range(len(operands)):
        if len(operands[index]) == 0:
            followed += ((),)
        else:
            pointer, strides = operands[index]
            first = pointer + lanes[0] * strides[1] + lanes[1] * strides[2] + lanes[2] * strides[3]
            followed += ((first, tl.cast(strides[0], tl.int64), tl.cast(strides[4], tl.int64)),)
    return followed


@triton.jit
def _load(
    operand: tl.tuple,
    step: tl.tensor,
    mask: tl.tensor,
    PARTS: tl.constexpr = 1,
    DEFAULT: tl.constexpr = 0.0,
) -> tl.tuple:
    """The parts are not widened yet, because that would wait for the load."""
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        if len(operand) == 0:
            parts += (tl.full(mask.shape, DEFAULT, tl.float32),)
        else:
            parts += (tl.load(operand[0] + step * operand[1] + part * operand[2], mask, 0),)
    return parts


@triton.jit
def _widen(values: tl.tuple) -> tl.tuple:
    wide: tl.tuple = ()
    for index in tl.static_range(len(values)):
        wide += (values[index].to(tl.float32),)
    return wide


@triton.jit
def _load_once(operands: tl.tuple, mask: tl.tensor) -> tl.tuple:
    weight_c, bias, scale, dropout_mask, state = operands
    factors = _load(scale, 0, mask, 1, 1.0) + _load(dropout_mask, 0, mask, 1, 1.0)
    rest = _widen(factors + _load(state, 0, mask))
    return (
        _widen(_load(weight_c, 0, mask, 2)),
        _widen(_load(bias, 0, mask, 2)),
        rest[0],
        rest[1],
        rest[2],
    )


@triton.jit
def _load_ahead(
    operands: tl.tuple, first: tl.tensor, extent: tl.tuple, lanes: tl.tuple, AHEAD: tl.constexpr
) -> tl.tuple:
    """For each step: three gates, two weights, and one value of each further operand."""
    loaded: tl.tuple = ()
    for ahead in tl.static_range(AHEAD):
        step, mask = _locate(first + ahead, extent, lanes)
        values = _load(operands[0], step, mask, 3) + _load(operands[1], step, mask, 2)
        for index in tl.static_range(2, len(operands)):
            values += _load(operands[index], step, mask)
        loaded += (values,)
    return loaded


@triton.jit
def _advance(
    gates: tl.tuple, weights: tl.tuple, biases: tl.tuple, cell: tl.tensor, TANH: tl.constexpr
) -> tl.tuple:
    forget = tl.sigmoid(gates[1] + weights[0] * cell + biases[0])
    reset = tl.sigmoid(gates[2] + weights[1] * cell + biases[1])
    next_cell = gates[0] + (cell - gates[0]) * forget
    return forget, reset, next_cell, tanh(next_cell) if TANH else next_cell


@triton.jit(do_not_specialize=("steps", "batch"))
def scan_forward(
    by_step: tl.tuple,
    once: tl.tuple,
    hidden_ptr: tl.tensor,
    last_cell_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    TANH: tl.constexpr,
    BLOCK: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`by_step`: gates, weight_c, skip, pad_mask. `once`: weight_c, bias, scale, dropout, cell."""
    lanes, in_state = _lanes(size, BLOCK)
    has_state, extent = lanes[0] < batch, (steps, batch, lanes[1] == 1)
    state_size = batch.to(tl.int64) * tl.num_programs(1) * size
    shared_weights, biases, scale, kept, cell = _load_once(_follow(once, lanes), has_state)
    streams = _follow(by_step, lanes)
    coming = _load_ahead(streams, 0, extent, lanes, AHEAD)
    for first in range(0, steps, AHEAD):
        loaded = coming
        coming = _load_ahead(streams, first + AHEAD, extent, lanes, AHEAD)
        for ahead in tl.static_range(AHEAD):
            values = _widen(loaded[ahead])
            gates, weights = values[:3], shared_weights if len(by_step[1]) == 0 else values[3:5]
            skip, padded = values[5:]
            step, mask = _locate(first + ahead, extent, lanes)
            in_steps, active = step * state_size + in_state, mask & (padded == 0)

            _, reset, next_cell, activated = _advance(gates, weights, biases, cell, TANH)
            hidden = skip * scale + (activated - skip * scale) * kept * reset
            tl.store(hidden_ptr + in_steps, tl.where(active, hidden, 0.0), mask)
            if saved_ptr is not None:
                tl.store(saved_ptr + in_steps, cell, mask)
            cell = tl.where(active, next_cell, cell)
    tl.store(last_cell_ptr + in_state, cell, has_state)


@triton.jit(do_not_specialize=("steps", "batch"))
def scan_backward(
    by_step: tl.tuple,
    once: tl.tuple,
    grad_gates_ptr: tl.tensor,
    grad_skip_ptr: tl.tensor,
    grad_step_weights_ptr: tl.tensor,
    grad_cell_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    GATES: tl.constexpr,
    TANH: tl.constexpr,
    BLOCK: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`by_step` adds the saved cells and hidden's gradient; `once` ends with the last cell's.

    `sums[4, batch, directions, size]` gets each lane's gradients of `bias` and `weight_c`.
    """
    lanes, in_state = _lanes(size, BLOCK)
    has_state, extent = lanes[0] < batch, (steps, batch, lanes[1] == 0)
    state_size = batch.to(tl.int64) * tl.num_programs(1) * size
    shared_weights, biases, scale, kept, grad_cell = _load_once(_follow(once, lanes), has_state)
    streams = _follow(by_step, lanes)
    zero = tl.zeros_like(grad_cell)
    sums = zero, zero, zero, zero
    coming = _load_ahead(streams, 0, extent, lanes, AHEAD)
    for first in range(0, steps, AHEAD):
        loaded = coming
        coming = _load_ahead(streams, first + AHEAD, extent, lanes, AHEAD)
        for ahead in tl.static_range(AHEAD):
            values = _widen(loaded[ahead])
            gates, weights = values[:3], shared_weights if len(by_step[1]) == 0 else values[3:5]
            skip, padded, cell, grad = values[5:]
            step, mask = _locate(first + ahead, extent, lanes)
            in_steps, active = step * state_size + in_state, mask & (padded == 0)

            forget, reset, _, activated = _advance(gates, weights, biases, cell, TANH)
            grad_activated = grad * kept * reset
            grad_next = grad_cell + grad_activated * (1 - activated * activated if TANH else 1.0)
            grad_candidate = tl.where(active, grad_next * (1 - forget), 0.0)
            grad_forget = tl.where(active, grad_candidate * (cell - gates[0]) * forget, 0.0)
            grad_reset = grad_activated * (activated - skip * scale) * (1 - reset)
            grad_reset = tl.where(active, grad_reset, 0.0)
            grad_skip = tl.where(active, (grad - grad_activated) * scale, 0.0)
            grad_weights = grad_forget * cell, grad_reset * cell

            grad_gates = grad_candidate, grad_forget, grad_reset
            store_gates(grad_gates_ptr + in_steps * GATES, grad_gates, 1, mask)
            if GATES == 4:
                tl.store(grad_gates_ptr + in_steps * GATES + 3, grad_skip, mask)
            elif grad_skip_ptr is not None:
                tl.store(grad_skip_ptr + in_steps, grad_skip, mask)
            if grad_step_weights_ptr is not None:
                store_gates(grad_step_weights_ptr + in_steps * 2, grad_weights, 1, mask)
            sums = add_gates(sums, (grad_forget, grad_reset, grad_weights[0], grad_weights[1]))
            grad_previous = grad_next * forget + grad_forget * weights[0] + grad_reset * weights[1]
            grad_cell = tl.where(active, grad_previous, grad_cell)
    tl.store(grad_cell_ptr + in_state, grad_cell, has_state)
    store_gates(sums_ptr + in_state, sums, state_size, has_state)
