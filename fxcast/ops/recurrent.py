"""Cells and whole sequences, named as torch names them and built on `rnn_layer` and `rnn_stack`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxcast.cells.call import CELL_OF, Call, schema
from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Layer, layer_by_layer
from fxcast.ops import dispatch, library, rnn_layer, rnn_stack
from fxcast.ops.rnn_step import rnn_step
from fxcast.ops.routes import stock
from fxcast.torch_internals import aten, dispatcher, fakes, subclasses

Run = Callable[[Layer, Tensors, float], list[Tensor]]
"""From a stack, its rounded weights and the dropout between its layers, to its results."""


_zeros = library.primitive(
    "zeros(Tensor like, SymInt[] shape) -> Tensor",
    lambda device, like, shape: like.new_zeros(shape),
    lambda like, shape: like.new_zeros(shape),
)


def _is_compiled_for_cpu(tensors: Tensors) -> bool:
    return (
        fakes.fake_mode_is_active()
        and not dispatcher.in_function_transform()
        and all(x.is_cpu and not subclasses.overrides_dispatch(x) for x in tensors)
    )


def _is_compiled_for_inference(tensors: Tensors) -> bool:
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return _is_compiled_for_cpu(tensors) and not is_recorded and not torch.compiler.is_exporting()


def _zero_state(call: Call, *leading: int) -> list[Tensor]:
    """For plain zeros Inductor would start a C++ compiler, which can take ten seconds."""
    like = call.weights[1]
    if not _is_compiled_for_cpu([like]):
        return call.cell.zero_state(like, *leading)
    hidden, *cell = call.cell.state_shapes(like, *leading)
    first = _zeros(like.detach(), hidden)
    return [first, *(first if x == hidden else _zeros(like.detach(), x) for x in cell)]


def _follow_autocast(rounded: Tensors) -> Tensors:
    device = rounded[0].device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        return [x.detach().to(dtype) if x.dtype == torch.float32 else x for x in rounded]
    return rounded


def _run_ops(layers: Layer, rounded: Tensors, dropout: float) -> list[Tensor]:
    if any(map(subclasses.overrides_dispatch, layers.tensors())):
        wide = layers._replace(input=layers.input.to(layers.state[0].dtype))
        is_training = bool(dropout) or torch.is_grad_enabled()
        return list(stock.call(wide, layers.directions == 2, dropout, is_training))
    is_on_cpu = dispatch.package("rnn", layers.input.device.type) == "cpu"
    # cuDNN cannot draw a dropout mask twice, as it must when backward runs forward again.
    if not is_on_cpu and not dropout:
        return rnn_stack.run(layers, rounded)
    run = rnn_layer.run if is_on_cpu else rnn_stack.run
    return layer_by_layer(layers, lambda x, index: run(x, layers.share(rounded, index)), dropout)


def _run_step(call: Call, run: Run) -> Any:
    input, state = call.input, call.state
    if input.dim() not in (1, 2) or any(part.dim() != input.dim() for part in state):
        raise ValueError(
            f"{call.op}: expected input and state to be all 1-D or all 2-D, got "
            f"{[x.dim() for x in (input, *state)]} dimensions"
        )
    leading, cell = (None,) * (3 - input.dim()), call.cell
    state, rounded = state or _zero_state(call, *input.shape[:-1]), _follow_autocast(call.rounded)
    operands = [input, *state, *call.weights, *call.biases]
    if run is _run_ops and input.dim() == 2 and _is_compiled_for_inference(operands):
        return cell.as_state(rnn_step(cell.name, input, state, call.weights, call.biases, rounded))
    state = [part[leading] for part in state]
    layer = Layer(cell.name, input[leading], None, state, call.weights, call.biases)
    _, *state = run(layer, rounded, 0.0)
    return cell.as_state([aten.reshape_temporary(x, x.shape[len(leading) :]) for x in state])


def _check_state(state: Tensors, expected: list[tuple[int, ...]]) -> None:
    for index, (given, wanted) in enumerate(zip(state, expected, strict=False)):
        if given.shape != wanted:
            name = f"hidden[{index}]" if len(expected) > 1 else "hidden"
            raise RuntimeError(f"Expected {name} size {wanted}, got {list(given.shape)}")


def _run_sequence(call: Call, run: Run) -> tuple[Tensor, ...]:
    rank, state, batch_sizes = call.input.dim(), call.state, call.batch_sizes
    if rank not in (2, 3):
        raise ValueError(f"{call.op}: Expected input to be 2D or 3D, got {rank}D instead")
    input, is_unbatched = call.steps_first(), batch_sizes is None and rank == 2
    if input.is_cpu and torch.is_grad_enabled() and call.weights[0].requires_grad:
        # Backward needs this copy anyway. Inductor would save a view, blind to later writes.
        input = input.contiguous() if call.batch_first else input
    if is_unbatched:
        state = [part.unsqueeze(1) for part in state]
    if batch_sizes is None:
        batch = input.shape[1]
    else:
        batch = state[0].shape[1] if state else int(batch_sizes[0])
    leading = call.layers * call.directions, batch
    _check_state(state, call.cell.state_shapes(call.weights[1], *leading))
    state = state or _zero_state(call, *leading)
    stack = Layer(call.op, input, batch_sizes, state, call.weights, call.biases, call.layers)
    output, *state = run(stack, _follow_autocast(call.rounded), call.dropout if call.train else 0.0)
    if is_unbatched:
        return tuple(result.squeeze(1) for result in (output, *state))
    return (output.transpose(0, 1) if call.batch_first and rank == 3 else output, *state)


def run_call(op: str, *args: Any, run: Run = _run_ops) -> Any:
    call = Call.of(op, args)
    return _run_step(call, run) if call.is_step else _run_sequence(call, run)


OPS = {op: library.composite(schema(op), functools.partial(run_call, op)) for op in CELL_OF}
