"""The route for small layers: one launch runs every step, with `weight_hh` held on the chip.

A program owns some sequences of one direction, so programs never wait for each other. Tiles are
`[units, sequences]`, which makes the weight the large operand of Hopper's matrix instructions.
Each step's operands are loaded during the step before.
"""

from collections.abc import Sequence

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fxcast.cells.layer import Gradients, Layer
from fxcast.kernels.cuda.cell import (
    add_gates,
    constants,
    join_gates,
    load_gates,
    split_gradients,
    store_gates,
)
from fxcast.kernels.cuda.hardware import ON_CHIP_WARPS
from fxcast.kernels.cuda.layer import (
    Saved,
    fill_gradients,
    gates_from_input,
    joined,
    new_product_gradients,
    weights_of,
)

# The narrowest tensor-core tile. With 16, an LSTM of 127 units spills registers.
_SEQUENCES = 8
# With no stated limit, NVIDIA's assembler spills a few registers to reach a round number.
_OPTIONS = {"maxnreg": 255}


@triton.jit
def _locate(
    starts_ptr: tl.tensor,
    count: tl.tensor,
    reverse: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    SEQUENCES: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> tl.tuple:
    """The sequences' places in `[rows, directions]` after `count` steps, and which have one.

    A place is a 64-bit scalar plus a constant tile, which keeps addresses out of registers.
    """
    index = tl.where(reverse, steps - 1 - count, count).to(tl.int64)
    if starts_ptr is None:
        first_row = index * batch
        rows = tl.where(count < steps, batch, 0)
    else:
        first_row = tl.load(starts_ptr + index, count < steps, 0)
        rows = tl.load(starts_ptr + index + 1, count < steps, 0) - first_row
    first, lane = tl.program_id(0) * SEQUENCES, tl.arange(0, SEQUENCES)[None, :]
    place = (first_row + first) * DIRECTIONS + tl.program_id(1), lane * DIRECTIONS
    return place, lane < (rows - first).to(tl.int32)


@triton.jit
def _at(pointer: tl.tensor, place: tl.tuple, unit: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return pointer + place[0] * WIDTH + (place[1] * WIDTH + unit)


@triton.jit
def _load_weights(
    weight_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, size: tl.tensor, GATES: tl.constexpr
) -> tl.tuple:
    first = weight_ptr + (tl.program_id(1) * GATES * size + row) * size + column
    mask = (row < size) & (column < size)
    weights: tl.tuple = (tl.load(first, mask, 0.0),)
    for gate in tl.static_range(1, GATES):
        weights += (tl.load(first + gate * size * size, mask, 0.0),)
    return weights


@triton.jit(do_not_specialize=("steps", "batch"))
def sequence_forward(
    from_input_ptr: tl.tensor,
    bias_ih_ptr: tl.tensor,
    bias_hh_ptr: tl.tensor,
    first_hidden_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    cell_ptr: tl.tensor,
    output_ptr: tl.tensor,
    saved_ptrs: tl.tuple,
    weight_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
    GATES: tl.constexpr,
    SUMS: tl.constexpr,
    HAS_CELL: tl.constexpr,
    UNITS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    direction = tl.program_id(1).to(tl.int64)
    unit = tl.arange(0, UNITS)[:, None]
    sequence = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)[None, :]
    weights = _load_weights(weight_ptr, unit, tl.arange(0, UNITS)[None, :], SIZE, GATES)
    if bias_ih_ptr is not None:
        in_bias = direction * GATES * SIZE + unit
        bias_ih = load_gates(bias_ih_ptr + in_bias, SIZE, unit < SIZE, GATES)
        bias_hh = load_gates(bias_hh_ptr + in_bias, SIZE, unit < SIZE, GATES)
    in_state = (direction * batch + sequence) * SIZE + unit
    has_state = (unit < SIZE) & (sequence < batch)
    hidden = tl.load(first_hidden_ptr + in_state, has_state, 0.0).to(tl.float32)
    cell = tl.load(first_cell_ptr + in_state, has_state, 0.0).to(tl.float32)

    place, active = _locate(starts_ptr, 0, direction == 1, steps, batch, SEQUENCES, DIRECTIONS)
    ahead = load_gates(
        _at(from_input_ptr, place, unit, GATES * SIZE), SIZE, active & has_state, GATES
    )
    for count in range(steps):
        from_input = ahead
        place, active = _locate(
            starts_ptr, count + 1, direction == 1, steps, batch, SEQUENCES, DIRECTIONS
        )
        ahead = load_gates(
            _at(from_input_ptr, place, unit, GATES * SIZE), SIZE, active & has_state, GATES
        )
        rounded = hidden.to(weight_ptr.dtype.element_ty)
        from_hidden: tl.tuple = (tl.dot(weights[0], rounded),)
        for gate in tl.static_range(1, GATES):
            from_hidden += (tl.dot(weights[gate], rounded),)
        if bias_ih_ptr is not None:
            from_input, from_hidden = (
                add_gates(from_input, bias_ih),
                add_gates(from_hidden, bias_hh),
            )
        gates = join_gates(from_input, from_hidden, SUMS)
        next_hidden, next_cell = STEP(gates, cell)

        place, active = _locate(
            starts_ptr, count, direction == 1, steps, batch, SEQUENCES, DIRECTIONS
        )
        mask = active & has_state
        tl.store(_at(output_ptr, place, unit, SIZE), next_hidden, mask)
        if saved_ptrs is not None:
            store_gates(_at(saved_ptrs[0], place, unit, len(gates) * SIZE), gates, SIZE, mask)
            tl.store(_at(saved_ptrs[1], place, unit, SIZE), cell, mask)
            tl.store(_at(saved_ptrs[2], place, unit, SIZE), hidden, mask)
        hidden, cell = tl.where(mask, next_hidden, hidden), tl.where(mask, next_cell, cell)

    tl.store(hidden_ptr + in_state, hidden, has_state)
    if HAS_CELL:
        tl.store(cell_ptr + in_state, cell, has_state)


@triton.jit
def _load_step(
    pointers: tl.tuple,
    place: tl.tuple,
    unit: tl.tensor,
    mask: tl.tensor,
    SIZE: tl.constexpr,
    SUMS: tl.constexpr,
) -> tl.tuple:
    gates_ptr, cell_ptr, grad_output_ptr = pointers
    return (
        load_gates(_at(gates_ptr, place, unit, SUMS * SIZE), SIZE, mask, SUMS),
        tl.load(_at(cell_ptr, place, unit, SIZE), mask, 0.0),
        tl.load(_at(grad_output_ptr, place, unit, SIZE), mask, 0.0),
    )


@triton.jit(do_not_specialize=("steps", "batch"))
def sequence_backward(
    step_ptrs: tl.tuple,
    grad_last_hidden_ptr: tl.tensor,
    grad_last_cell_ptr: tl.tensor,
    grad_hidden_ptr: tl.tensor,
    grad_cell_ptr: tl.tensor,
    grad_from_input_ptr: tl.tensor,
    grad_from_hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
    GATES: tl.constexpr,
    SUMS: tl.constexpr,
    HAS_CELL: tl.constexpr,
    UNITS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    DIRECTIONS: tl.constexpr,
) -> None:
    direction = tl.program_id(1).to(tl.int64)
    unit = tl.arange(0, UNITS)[:, None]
    sequence = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)[None, :]
    transposed = _load_weights(weight_ptr, tl.arange(0, UNITS)[None, :], unit, SIZE, GATES)
    in_state = (direction * batch + sequence) * SIZE + unit
    has_state = (unit < SIZE) & (sequence < batch)
    grad_hidden = tl.load(grad_last_hidden_ptr + in_state, has_state, 0.0).to(tl.float32)
    grad_cell = tl.zeros_like(grad_hidden)
    if HAS_CELL:
        grad_cell = tl.load(grad_last_cell_ptr + in_state, has_state, 0.0).to(tl.float32)

    place, active = _locate(starts_ptr, 0, direction == 0, steps, batch, SEQUENCES, DIRECTIONS)
    gates, cell, grad_output = _load_step(step_ptrs, place, unit, active & has_state, SIZE, SUMS)
    for count in range(steps):
        grad_gates, next_grad_cell = STEP(
            gates, cell, grad_hidden + grad_output.to(tl.float32), grad_cell
        )
        place, active = _locate(
            starts_ptr, count + 1, direction == 0, steps, batch, SEQUENCES, DIRECTIONS
        )
        gates, cell, grad_output = _load_step(
            step_ptrs, place, unit, active & has_state, SIZE, SUMS
        )

        place, active = _locate(
            starts_ptr, count, direction == 0, steps, batch, SEQUENCES, DIRECTIONS
        )
        mask = active & has_state
        grad_from_input, grad_from_hidden = split_gradients(grad_gates, GATES)
        store_gates(
            _at(grad_from_input_ptr, place, unit, GATES * SIZE), grad_from_input, SIZE, mask
        )
        if SUMS > GATES:
            store_gates(
                _at(grad_from_hidden_ptr, place, unit, GATES * SIZE), grad_from_hidden, SIZE, mask
            )
        total = tl.zeros_like(grad_hidden)
        for gate in tl.static_range(GATES):
            rounded = grad_from_hidden[gate].to(weight_ptr.dtype.element_ty)
            total = tl.dot(transposed[gate], rounded, total)
        grad_hidden = tl.where(mask, total, grad_hidden)
        grad_cell = tl.where(mask, next_grad_cell, grad_cell)

    if HAS_CELL:
        tl.store(grad_cell_ptr + in_state, grad_cell, has_state)
    else:
        grad_hidden += grad_cell
    tl.store(grad_hidden_ptr + in_state, grad_hidden, has_state)


def _launch(kernel: triton.JITFunction, layer: Layer, *args: object, **of_cell: object) -> None:
    steps, batch = layer.input.shape[0], layer.state[0].shape[1]
    starts: Tensor | None = None
    if layer.batch_sizes is not None:
        steps = len(layer.batch_sizes)
        starts = F.pad(layer.batch_sizes.cumsum(0), (1, 0))
        starts = starts.to(layer.input.device, non_blocking=True)
    units = min(units for units in ON_CHIP_WARPS if units >= layer.hidden_size)
    kernel[triton.cdiv(batch, _SEQUENCES), layer.directions](
        *args,
        joined(weights_of(layer, 1)),
        starts,
        steps,
        batch,
        SIZE=layer.hidden_size,
        UNITS=units,
        SEQUENCES=_SEQUENCES,
        DIRECTIONS=layer.directions,
        **of_cell,
        **_OPTIONS,
        enable_fp_fusion=True,
        num_warps=ON_CHIP_WARPS[units],
        num_stages=1,  # Triton's own prefetching would need shared memory that the weights fill.
    )


def _hidden_and_cell(state: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return state[0].contiguous(), state[-1].contiguous()


def forward(layer: Layer, results: Sequence[Tensor], saved: Saved | None) -> None:
    _launch(
        sequence_forward,
        layer,
        *gates_from_input(layer),
        *_hidden_and_cell(layer.state),
        *(results[1], results[-1], results[0]),
        saved and saved[:3],
        **constants(layer.cell),
    )


def backward(layer: Layer, saved: Saved, grads: Sequence[Tensor], into: Gradients) -> None:
    grad = new_product_gradients(layer)
    _launch(
        sequence_backward,
        layer,
        (saved.gates, saved.cell, grads[0].contiguous()),
        *_hidden_and_cell(grads[1:]),
        *(into.state[0], into.state[-1], grad.from_input, grad.from_hidden),
        HAS_CELL=layer.cell.has_cell_state,
        **constants(layer.cell, is_backward=True),
    )
    fill_gradients(layer, grad, saved, into)
