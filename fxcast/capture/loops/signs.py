"""A number's sign at every step, which tells whether Python will divide by it or take its root."""

import enum
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch


class Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def between(*ends: Any) -> Sign:
    """It guards on those that are symbolic."""
    if all(end > 0 for end in ends):
        return Sign.POSITIVE
    return Sign.NOT_NEGATIVE if all(end >= 0 for end in ends) else Sign.ANY


def of_result(function: Callable[..., Any], signs: Iterator[Sign]) -> Sign:
    """What follows from those of the operands. Each may cost a guard, so few are read."""
    if function is operator.add:
        lesser, greater = sorted(signs)
        return lesser and greater
    if function in (operator.mul, operator.truediv, torch.clamp_max):
        return min(signs)
    if function is torch.clamp_min:
        return max(signs)
    if function in (operator.pow, torch.sqrt, torch.tanh):
        return next(signs)
    return Sign.NOT_NEGATIVE if function is torch.exp else Sign.ANY
