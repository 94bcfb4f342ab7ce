"""The calls that take a number which follows from the step's."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables

from fxcast.capture.loops import dynamo, indexing, numbers
from fxcast.capture.loops.calls.call import Call, Handler, dim_of
from fxcast.capture.loops.dynamo import Variable, emit, symbolic
from fxcast.capture.loops.numbers import Number

_MATH = ("cos", "exp", "log", "sin", "sqrt", "tanh")
_BINARY_OPS = ("add", "sub", "mul", "div", "lt", "le", "eq", "ne", "gt", "ge")


def _int(call: Call, number: Variable) -> Any:
    return number if symbolic(number, Number) and number.kind is int else None


def _float(call: Call, number: Variable) -> Any:
    return numbers.combine(operator.mul, number, 1.0) if symbolic(number, Number) else None


def _of_math(function: Callable[..., Any], call: Call, number: Variable) -> Any:
    return numbers.apply(function, number) if symbolic(number, Number) else None


def _bound(clamp: Callable[..., Any], call: Call, left: Variable, right: Variable) -> Any:
    if not (symbolic(left, Number) or symbolic(right, Number)):
        return None
    return numbers.bound(clamp, numbers.operand_in(left), numbers.operand_in(right))


def _select(call: Call, input: Variable, dim: Variable, index: Variable) -> Any:
    if not symbolic(index, Number) or (position := dim_of(input, dim)) is None:
        return None
    return indexing.row_of(input, position, index)


def _narrow(call: Call, input: Variable, dim: Variable, start: Variable, length: Variable) -> Any:
    if not symbolic(start, numbers.Affine) or (position := dim_of(input, dim)) is None:
        return None
    width = dynamo.int_in(length)
    return indexing.row_of(input, position, start, width) if width and width > 0 else None


def _binary(name: str) -> Handler:
    def apply(call: Call, input: Variable, other: Variable) -> Any:
        if not symbolic(other, Number) or not dynamo.is_plain_tensor(input):
            return None
        return emit(name, input, other.beside(input))

    return apply


def _where(call: Call, condition: Variable, input: Variable, other: Variable) -> Any:
    if symbolic(input, Number) and dynamo.is_plain_tensor(other):
        return emit(torch.where, condition, input.beside(other), other)
    if symbolic(other, Number) and dynamo.is_plain_tensor(input):
        return emit(torch.where, condition, input, other.beside(input))
    return None


def _as_element_of(tensor: Variable, number: Number) -> Variable:
    return number.as_tensor(dynamo.fake(tensor).dtype, dynamo.fake(tensor).device)


def _setting(name: str) -> Handler:
    """For a method whose last argument is a number or a tensor of no dimensions."""

    def apply(call: Call, input: Variable, *args: Variable) -> Any:
        if not args or not symbolic(args[-1], Number) or not dynamo.is_plain_tensor(input):
            return None
        return emit(name, input, *args[:-1], _as_element_of(input, args[-1]))

    return apply


def _filling(position: int) -> Handler:
    """For a function whose argument at `position` is the value of every element."""

    def fill(call: Call, *args: Variable, **kwargs: Variable) -> Any:
        place: Any = position if len(args) > position else "fill_value"
        given: Any = call.args if len(args) > position else call.kwargs
        if len(args) <= position and place not in kwargs:
            return None
        is_list = type(given[place]) is variables.ListVariable and given[place].items
        number, *others = given[place].items if is_list else [given[place]]
        if not symbolic(number, Number) or any(other is not number for other in others):
            return None
        zero = dynamo.constant(number.kind(0))
        given[place] = variables.ListVariable([zero] * (1 + len(others))) if is_list else zero
        blank = call.stock()
        return emit("copy_", blank, _as_element_of(blank, number))

    return fill


_METHODS_AND_FUNCTIONS: dict[str, Handler] = {
    "select": _select,
    "masked_fill": _setting("masked_fill"),
    "narrow": _narrow,
    **{name: _binary(name) for name in _BINARY_OPS},
}
METHODS: dict[str, Handler] = {
    **_METHODS_AND_FUNCTIONS,
    "fill_": _setting("fill_"),
    "masked_fill_": _setting("masked_fill_"),
    "new_full": _filling(2),
    "new_tensor": _filling(1),
}
FUNCTIONS: dict[Any, Handler] = {
    int: _int,
    float: _float,
    min: functools.partial(_bound, torch.clamp_max),
    max: functools.partial(_bound, torch.clamp_min),
    **{getattr(math, x): functools.partial(_of_math, getattr(torch, x)) for x in _MATH},
    torch.where: _where,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.scalar_tensor), _filling(0)),
    torch.full: _filling(1),
    torch.full_like: _filling(1),
    **{getattr(torch, name): handler for name, handler in _METHODS_AND_FUNCTIONS.items()},
}
