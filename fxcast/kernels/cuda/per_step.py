"""The route that takes any layer: for each step, a cuBLAS product and then one cell kernel."""

import itertools
from collections.abc import Sequence

import torch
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
from fxcast.kernels.cuda.layer import (
    Saved,
    fill_gradients,
    gates_from_input,
    new_product_gradients,
    product,
    weights_of,
)
from fxcast.torch_internals import aten

# One element for each thread of four warps: a step is small, so spread it as widely as possible.
_BLOCK = 128
_VARYING = ("first_row", "rows", "directions", "direction")


@triton.jit
def _locate(
    first_row: tl.tensor,
    rows: tl.tensor,
    directions: tl.tensor,
    direction: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Each lane's sequence, hidden unit, place in `[rows, directions]`, and whether it has one."""
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sequence = lane // size
    return sequence, lane % size, (first_row + sequence) * directions + direction, sequence < rows


@triton.jit(do_not_specialize=_VARYING)
def cell_forward(
    from_input_ptr: tl.tensor,
    from_hidden_ptr: tl.tensor,
    bias_ih_ptr: tl.tensor,
    bias_hh_ptr: tl.tensor,
    last_hidden_ptr: tl.tensor,
    last_cell_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    cell_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    output_ptr: tl.tensor,
    saved_ptrs: tl.tuple,
    first_row: tl.tensor,
    rows: tl.tensor,
    directions: tl.tensor,
    direction: tl.tensor,
    size: tl.tensor,
    STEP: tl.constexpr,
    GATES: tl.constexpr,
    SUMS: tl.constexpr,
    HAS_CELL: tl.constexpr,
    PROJECTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, unit, place, mask = _locate(first_row, rows, directions, direction, size, BLOCK)
    in_state, in_steps = sequence * size + unit, place * size + unit
    from_input = load_gates(from_input_ptr + place * GATES * size + unit, size, mask, GATES)
    from_hidden = load_gates(from_hidden_ptr + sequence * GATES * size + unit, size, mask, GATES)
    if bias_ih_ptr is not None:
        in_bias = direction * GATES * size + unit
        from_input = add_gates(from_input, load_gates(bias_ih_ptr + in_bias, size, mask, GATES))
        from_hidden = add_gates(from_hidden, load_gates(bias_hh_ptr + in_bias, size, mask, GATES))
    cell = tl.load(last_cell_ptr + in_state, mask, 0.0).to(tl.float32)
    gates = join_gates(from_input, from_hidden, SUMS)
    if saved_ptrs is not None:
        gates_ptr, saved_cell_ptr, saved_hidden_ptr, _ = saved_ptrs
        if not PROJECTS:
            hidden = cell
            if HAS_CELL:
                hidden = tl.load(last_hidden_ptr + in_state, mask, 0.0).to(tl.float32)
            tl.store(saved_hidden_ptr + in_steps, hidden, mask)
        tl.store(saved_cell_ptr + in_steps, cell, mask)
        store_gates(gates_ptr + place * len(gates) * size + unit, gates, size, mask)
    hidden, cell = STEP(gates, cell)
    tl.store(cell_ptr + in_state, cell, mask)
    tl.store(rounded_ptr + in_state, hidden, mask)
    if not PROJECTS:
        tl.store(output_ptr + in_steps, hidden, mask)
        if HAS_CELL:
            tl.store(hidden_ptr + in_state, hidden, mask)


@triton.jit(do_not_specialize=_VARYING)
def cell_backward(
    gates_ptr: tl.tensor,
    cell_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_hidden_ptr: tl.tensor,
    grad_cell_ptr: tl.tensor,
    grad_from_input_ptr: tl.tensor,
    grad_from_hidden_ptr: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    directions: tl.tensor,
    direction: tl.tensor,
    size: tl.tensor,
    STEP: tl.constexpr,
    GATES: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, unit, place, mask = _locate(first_row, rows, directions, direction, size, BLOCK)
    in_state, in_steps = sequence * size + unit, place * size + unit
    gates = load_gates(gates_ptr + place * SUMS * size + unit, size, mask, SUMS)
    cell = tl.load(cell_ptr + in_steps, mask, 0.0)
    grad_cell = tl.load(grad_cell_ptr + in_state, mask, 0.0)
    grad_hidden = tl.load(grad_hidden_ptr + in_state, mask, 0.0)
    if grad_output_ptr is not None:
        grad_hidden += tl.load(grad_output_ptr + in_steps, mask, 0.0).to(tl.float32)
    grad_gates, grad_cell = STEP(gates, cell, grad_hidden, grad_cell)
    tl.store(grad_cell_ptr + in_state, grad_cell, mask)
    grad_from_input, grad_from_hidden = split_gradients(grad_gates, GATES)
    in_gates = place * len(grad_from_input) * size + unit
    store_gates(grad_from_input_ptr + in_gates, grad_from_input, size, mask)
    if SUMS > GATES:
        store_gates(grad_from_hidden_ptr + in_gates, grad_from_hidden, size, mask)


def _steps(layer: Layer, reverse: bool) -> list[tuple[int, int]]:
    """Each step's first row and number of rows."""
    if layer.batch_sizes is None:
        counts = [layer.input.shape[1]] * layer.input.shape[0]
    else:
        counts = layer.batch_sizes.tolist()
    steps = list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
    return steps[::-1] if reverse else steps


def _wide(results: Sequence[Tensor]) -> list[Tensor]:
    """Float32 room to work in, which is `results` where those are float32 themselves."""
    return [
        x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in results
    ]


def _copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    pairs = [pair for pair in zip(destinations, sources, strict=True) if pair[0] is not pair[1]]
    aten.copy_all([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def forward(layer: Layer, results: Sequence[Tensor], saved: Saved | None) -> None:
    (output, *last_state), new = results, layer.weights[0].new_empty
    input = layer.input if layer.input.dtype == layer.weights[0].dtype else new(layer.input.shape)
    rounded_state, state = new(layer.state[0].shape), _wide(last_state)
    _copy([input, rounded_state], [layer.input, layer.state[0]])
    from_input, *biases = gates_from_input(layer._replace(input=input))
    if layer.batch_sizes is None:
        first = [part.contiguous() for part in layer.state]
    else:  # A sequence may sit out any step, even the first.
        _copy(first := state, layer.state)
    output = output.view(-1, layer.directions, layer.output_size)
    size, of_cell = layer.hidden_size, constants(layer.cell)
    for direction, weight_hh in enumerate(weights_of(layer, 1)):
        hidden, cell = state[0][direction], state[-1][direction]
        last = first[0][direction], first[-1][direction]
        rounded = rounded_state[direction]
        unprojected = torch.empty_like(cell, dtype=rounded.dtype) if layer.projects else rounded
        for first_row, rows in _steps(layer, reverse=direction == 1):
            cell_forward[(triton.cdiv(rows * size, _BLOCK),)](
                from_input,
                product(rounded[:rows], weight_hh.t()),
                *biases,
                *last,
                hidden,
                cell,
                unprojected,
                output,
                saved and tuple(saved),
                *(first_row, rows, layer.directions, direction, size),
                **of_cell,
                PROJECTS=layer.projects,
                BLOCK=_BLOCK,
                enable_fp_fusion=True,
            )
            if layer.projects:
                place = slice(first_row, first_row + rows), direction
                if saved:
                    saved.hidden[place] = last[0][:rows]
                    saved.unprojected[place] = unprojected[:rows]
                product(unprojected[:rows], weights_of(layer, 2)[direction].t(), hidden[:rows])
                rounded[:rows] = output[place] = hidden[:rows]
            last = hidden, cell
    _copy(last_state, state)


def backward(layer: Layer, saved: Saved, grads: Sequence[Tensor], into: Gradients) -> None:
    _copy(grad_state := _wide(into.state), grads[1:])
    grad_cells = grad_state[1] if layer.cell.has_cell_state else torch.zeros_like(grad_state[0])
    grad_output = grads[0].contiguous().view(-1, layer.directions, layer.output_size)
    grad = new_product_gradients(layer)
    size, of_cell = layer.hidden_size, constants(layer.cell, is_backward=True)
    for direction, weight_hh in enumerate(weights_of(layer, 1)):
        grad_hidden, grad_cell = grad_state[0][direction], grad_cells[direction]
        grad_unprojected = torch.empty_like(grad_cell) if layer.projects else grad_hidden
        for first_row, rows in _steps(layer, reverse=direction == 0):
            place = slice(first_row, first_row + rows), direction
            if layer.projects:
                grad.projected[place] = grad_hidden[:rows] + grad_output[place]
                weight_hr = weights_of(layer, 2)[direction]
                product(grad.projected[place], weight_hr, grad_unprojected[:rows])
            cell_backward[(triton.cdiv(rows * size, _BLOCK),)](
                saved.gates,
                saved.cell,
                None if layer.projects else grad_output,
                grad_unprojected,
                grad_cell,
                grad.from_input,
                grad.from_hidden,
                *(first_row, rows, layer.directions, direction, size),
                **of_cell,
                BLOCK=_BLOCK,
                enable_fp_fusion=True,
            )
            product(grad.from_hidden[place], weight_hh, grad_hidden[:rows])
    if not layer.cell.has_cell_state:
        grad_state[0] += grad_cells
    _copy(into.state, grad_state)
    fill_gradients(layer, grad, saved, into)
