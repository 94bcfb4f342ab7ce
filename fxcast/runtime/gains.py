"""How much an op's backward can enlarge a gradient, from the operands that forward was given.

No step is ever skipped, so an overflow would cost a run, where a scale that is a few bits too small
costs next to nothing. So these are bounds wherever a bound is tight enough: they assume that
every term of a sum has the same sign.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.ops import rnn_stack
from fxcast.runtime import scales
from fxcast.runtime.casts import traceable

MILD = 2.0**7
"""Of activations, dropout and sums of a few terms."""
STRONG = 2.0**12
"""Of batch norm, which divides by a deviation, and of what a recurrence adds up over its steps."""

_RECURRENCE_GROWTH = 8

Gain = Callable[..., Tensor | float | None]
"""Takes an op's result and its operands. Stored modules call these by position."""


def _gain(candidates: Callable[..., Sequence[Tensor]], may_be_wide: bool = False) -> Gain:
    """The largest of an op's gains, one for each of its sums. None if nothing is to be scaled.

    Unless its result `may_be_wide`, float32 shows that `half_or_source` sent it round its region.
    """

    @functools.wraps(candidates)
    def largest(result: Any, *operands: Any) -> Tensor | None:
        scaled = filter(scales.is_scaled, _tensors(result))
        if not (recorded := [x for x in scaled if may_be_wide or x.dtype == torch.float16]):
            return None
        found = candidates(recorded[0], *operands)
        return torch.stack(list(found)).nan_to_num(STRONG).amax().clamp(min=MILD) if found else None

    return traceable(largest)


_gain_in_any_dtype = functools.partial(_gain, may_be_wide=True)


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, tuple | list):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested] if isinstance(nested, Tensor) and nested.is_floating_point() else []


def _scalar(number: float, like: Tensor) -> Tensor:
    return torch.full((), number, dtype=torch.float32, device=like.device)


def _size(tensor: Tensor) -> Tensor:
    return _scalar(tensor.numel(), tensor)


def _peak(tensor: Tensor) -> Tensor:
    """A mask's infinities stand for no gain."""
    return scales.peak(tensor.detach()).nan_to_num(1.0, torch.finfo(torch.float16).max)


def _largest_sum(tensor: Tensor, channels: int) -> Tensor:
    """Of the magnitudes in one channel."""
    rest = [dim for dim in range(tensor.dim()) if dim != channels % tensor.dim()]
    return scales.peak(tensor.detach().abs().sum(rest, dtype=torch.float32))


def _broadcasts(result: Tensor, operands: Any) -> list[Tensor]:
    ratios = (_size(result) / _size(x) for x in _tensors(operands) if x.requires_grad)
    return [_scalar(1, result), *ratios]


@_gain_in_any_dtype
def broadcast(result: Tensor, operands: Any) -> list[Tensor]:
    return _broadcasts(result, operands)


@_gain
def contraction(
    result: Tensor, factors: Any, addends: Any, alpha: float = 1, beta: float = 1
) -> list[Tensor]:
    """With `[m, k] @ [k, n]`, each gradient of the first adds `n = sqrt(kn * mn / mk)` terms."""
    gains = [abs(beta) * gain for gain in _broadcasts(result, addends)]
    factors = _tensors(factors)
    for index, factor in enumerate(factors):
        if factor.requires_grad:
            others = [x for position, x in enumerate(factors) if position != index]
            gain = abs(alpha) * (_size(result) / _size(factor)).sqrt()
            for other in others:
                gain = gain * _size(other).sqrt() * _peak(other)
            gains.append(gain)
    return gains


@_gain
def convolution(result: Tensor, input: Tensor, weight: Tensor, bias: Any) -> list[Tensor]:
    gains = _broadcasts(result, bias)
    if input.requires_grad:
        gains.append(scales.peak(weight.detach().abs().sum(dtype=torch.float32)))
    if weight.requires_grad:
        gains.append(_largest_sum(input, channels=1 - weight.dim()))
    return gains


@_gain
def attention(
    result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any = None
) -> list[Tensor]:
    """A bound for values and mask. For queries and keys, attention is taken to be even."""
    queries_a_key = _size(result) / _size(value)
    through_scores = _peak(value) * torch.maximum(_peak(query), _peak(key))
    through_scores = through_scores * _scalar(query.shape[-1], result).sqrt()
    gains = [queries_a_key * value.shape[-2], queries_a_key.clamp(min=1) * through_scores]
    if isinstance(mask, Tensor) and mask.requires_grad:
        gains.append(_size(result) * key.shape[-2] / _size(mask) * _peak(value))
    return gains


@_gain_in_any_dtype
def recurrence(result: Tensor, input: Tensor, is_sequence: bool) -> list[Tensor]:
    """cuDNN adds up a parameter's gradient in half. The CPU's kernels round no gradient."""
    if not rnn_stack.is_on_cuda(input):
        return []
    gains = [_scalar(STRONG, result)]
    if is_sequence:
        rows = _scalar(math.prod(result.shape[:-1]), result)
        sums = (rows, _largest_sum(input, -1), _largest_sum(result, -1))
        gains += [_RECURRENCE_GROWTH * total for total in sums]
    return gains


@traceable
def sru(result: Any, cell: Tensor) -> float | None:
    """With a half cell, the program itself is in half, and the result must stay so."""
    return STRONG if cell.dtype == torch.float32 else None


@_gain
def unknown(result: Tensor, operands: Any) -> list[Tensor]:
    """For an op that the user has put in half: its values are taken to bound its derivatives."""
    peaks = torch.stack([_peak(x) for x in (result, *_tensors(operands))]).amax().clamp(min=1)
    return [_scalar(STRONG, result), *(peaks * terms for terms in _broadcasts(result, operands))]
