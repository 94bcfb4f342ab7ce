"""What `torch.utils.flop_counter.FlopCounterMode` counts for the ops: their matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

Shape = Sequence[int]


def _products(input: Shape, weights: Sequence[Shape]) -> int:
    return 2 * math.prod(input[:-1]) * sum(map(math.prod, weights))


@register_flop_formula([torch.ops.fxcast.linear, torch.ops.fxcast.matmul])
def _linear(input: Shape, weight: Shape, *args: Any, **kwargs: Any) -> int:
    return _products(input, [weight])


@register_flop_formula(torch.ops.fxcast.rnn_layer)
def _layer(*args: Any, **kwargs: Any) -> int:
    return _products(args[1], args[4])


@register_flop_formula(torch.ops.fxcast.rnn_layer_backward)
def _layer_backward(*args: Any, **kwargs: Any) -> int:
    needs_parameters = args[-1]
    return _products(args[1], args[4]) * (1 + needs_parameters)
