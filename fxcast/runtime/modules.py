"""What torch.nn's modules do around their op, for graphs that do not say what they are passed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxcast.cells import CELLS
from fxcast.cells.call import Call
from fxcast.cells.layer import Layer
from fxcast.errors import warn
from fxcast.ops import sru_scan
from fxcast.ops.portable import layers, sru
from fxcast.ops.routes import stock
from fxcast.runtime.casts import traceable
from fxcast.torch_internals import dispatcher


@traceable
def is_training(input: object, module: torch.nn.Module) -> bool:
    """`module.training` at the time that `input` is computed, not when the graph was made."""
    return module.training


@traceable
def state_list(state: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    return [] if state is None else [state] if isinstance(state, Tensor) else list(state)


@traceable
def layer_state(state: Sequence[Tensor]) -> list[Tensor]:
    """A cell's state as that of a sequence with one layer."""
    return [part.unsqueeze(0) for part in state]


def _reorder(state: Sequence[Tensor], order: Tensor | None) -> list[Tensor]:
    return [part if order is None else part.index_select(1, order) for part in state]


@traceable
def sequence_operands(input: Tensor | PackedSequence, state: Any) -> tuple[Any, ...]:
    """The input, batch sizes and state that a sequence op takes."""
    if isinstance(input, PackedSequence):
        return input.data, input.batch_sizes, _reorder(state_list(state), input.sorted_indices)
    return input, None, state_list(state)


@traceable
def sequence_results(results: Sequence[Tensor], input: Tensor | PackedSequence) -> tuple[Any, Any]:
    """A sequence op's results as its module returns them."""
    output: Tensor | PackedSequence = results[0]
    state = results[1:]
    if isinstance(input, PackedSequence):
        output, state = input._replace(data=results[0]), _reorder(state, input.unsorted_indices)
    return output, state[0] if len(state) == 1 else tuple(state)


@traceable
def state_or_zeros(
    input: Tensor, state: list[Tensor], weight_hh: Tensor, kind: str
) -> list[Tensor]:
    return state or CELLS[kind].zero_state(weight_hh, *input.shape[:-1])


def _has_free_length(input: Tensor, dimension: int = 0) -> bool:
    """In an export, where a Python loop or torch's own op would fix it."""
    return dispatcher.is_exporting() and isinstance(input.shape[dimension], torch.SymInt)


@traceable
def stock_sru(*args: Any) -> tuple[Tensor, Tensor]:
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        warn(
            "With dynamo=False, torch.onnx.export fixes the length of an SRU, whatever "
            "dynamic_axes says. Give it fxcast.export(model, args, dynamic_shapes=...)."
        )
    return (sru.run if _has_free_length(args[1]) else sru_scan.plain_recurrence)(*args)


@traceable
def stock_sequence(*args: Any) -> Any:
    """A sequence op's arguments, and then its name, given to `torch.lstm` or its kin."""
    call = Call.of(args[-1], args[:-1])
    input, state, sizes = call.input, call.state, call.batch_sizes
    if _has_free_length(input, int(call.batch_first and input.dim() == 3)):
        return layers.run(layers.by_scan, call.op, *call.args)
    if sizes is None and input.dim() == 2:
        state = [part.unsqueeze(1) for part in state]
        batched = call._replace(input=input.unsqueeze(1), state=state, batch_first=False)
        return tuple(x.squeeze(1) for x in stock_sequence(*batched.args, call.op))
    if not state:
        batch = input.shape[not call.batch_first] if sizes is None else int(sizes[0])
        state = call.cell.zero_state(call.weights[1], call.layers * call.directions, batch)
    stack = Layer(call.op, input, sizes, state, call.weights, call.biases, call.layers)
    return stock.call(stack, call.bidirectional, call.dropout, call.train, call.batch_first)


@traceable
def call_with(
    input: Tensor, module: torch.nn.Module, names: list[str], parameters: list[Tensor]
) -> Any:
    """`module(input)`, with `parameters` standing in for its own."""
    if all(isinstance(parameter, torch.nn.Parameter) for parameter in parameters):
        return module(input)
    return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), input)
