"""What `torch.utils.flop_counter.FlopCounterMode` counts for the ops: their matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from fxcast.cells import CELLS

Shape = Sequence[int]

_OPS = torch.ops.fxcast


def _products(input: Shape, weights: Sequence[Shape]) -> int:
    return 2 * math.prod(input[:-1]) * sum(map(math.prod, weights))


@register_flop_formula([_OPS.linear, _OPS.matmul])
def _linear(input: Shape, weight: Shape, *args: Any, **kwargs: Any) -> int:
    return _products(input, [weight])


@register_flop_formula([_OPS.rnn_layer, _OPS.rnn_stack, _OPS.packed_rnn_stack])
def _layer(*args: Any, **kwargs: Any) -> int:
    return _products(args[1], args[4])


@register_flop_formula(_OPS.rnn_step)
def _step(*args: Any, **kwargs: Any) -> int:
    return _products(args[1], args[3])


@register_flop_formula(_OPS.rnn_layer_backward)
def _layer_backward(*args: Any, **kwargs: Any) -> int:
    kind, input, _, state, rounded = args[:5]
    # Packed weights are padded, so the sizes come from the state.
    (directions, _, output_size), hidden_size = state[0], state[-1][2]
    weights = [(directions, CELLS[kind].gates * hidden_size, input[-1] + output_size)]
    if len(rounded) == 3 * directions:
        weights.append((directions, output_size, hidden_size))
    needs_parameters = args[-1]
    return _products(input, weights) * (1 + needs_parameters)


@register_flop_formula([_OPS.rnn_stack_backward, _OPS.packed_rnn_stack_backward])
def _stack_backward(*args: Any, **kwargs: Any) -> int:
    needs_parameters = args[-1]
    return _products(args[1], args[4]) * (1 + needs_parameters)
