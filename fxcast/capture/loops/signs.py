"""A number's sign at every step, which tells whether Python will divide by it or take its root."""

import enum
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

# sympy rearranges a guard, so near zero it rounds differently from the code that it stands for.
_ROUNDING = 2.0**-40


class Sign(enum.IntEnum):
    MAYBE_NEGATIVE = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def between(first: Any, last: Any) -> Sign:
    """It guards on a symbolic end. A float that is zero but for rounding counts as zero."""
    slack = _ROUNDING * (first + last) if isinstance(last, (float, torch.SymFloat)) else 0
    if isinstance(first, torch.SymFloat):
        slack += _ROUNDING  # Both ends may be what is left of terms that cancel.
    if first > slack and last > slack:
        return Sign.POSITIVE
    return Sign.NOT_NEGATIVE if first >= -slack and last >= -slack else Sign.MAYBE_NEGATIVE


def of_result(function: Callable[..., Any], signs: Iterator[Sign]) -> Sign:
    """What follows from those of the operands. Each may cost a guard, so few are read."""
    if function is operator.add:
        lesser, greater = sorted(signs)
        return lesser if lesser is Sign.MAYBE_NEGATIVE else greater
    if function in (operator.mul, operator.truediv, torch.clamp_max):
        return min(signs)
    if function in (operator.floordiv, operator.mod):
        return min(*signs, Sign.NOT_NEGATIVE)
    if function is torch.clamp_min:
        return max(signs)
    if function in (operator.pow, torch.sqrt, torch.tanh):
        return next(signs)
    return Sign.NOT_NEGATIVE if function is torch.exp else Sign.MAYBE_NEGATIVE
