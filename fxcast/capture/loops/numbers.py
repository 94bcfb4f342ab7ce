"""The step's number, and the Python numbers that are computed from it."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from fxcast.capture.loops import attempts, dynamo
from fxcast.capture.loops.attempts import Misfit, Remedy
from fxcast.capture.loops.body import Body
from fxcast.capture.loops.dynamo import Size, Symbolic, Variable, emit, symbolic
from fxcast.reporting.unrolled import Reason

Operator = Callable[[Any, Any], Any]
COMPARISONS: dict[str, Operator] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC: dict[str, Operator] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_EXACT_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Number(Symbolic):
    """A bool, an int or a float that is another at each step."""

    def __init__(self, body: Body, kind: type) -> None:
        super().__init__()
        self.body, self.kind = body, kind

    def values(self, device: torch.device) -> Variable:
        """Add its value at every step to the graph, as precisely as Python holds it."""
        raise NotImplementedError

    def misfit(self) -> Misfit:
        if self.body not in attempts.current().bodies:
            return self.body.misfit(Reason.NUMBER)
        return self.body.misfit(Reason.BRANCH if self.kind is bool else Reason.NUMBER)

    def as_tensor(self, dtype: torch.dtype, device: torch.device) -> Variable:
        if self.body not in attempts.current().bodies:
            raise self.misfit()
        with dynamo.faking():
            example = torch.empty((), dtype=dtype, device=device)
        return self.body.row(
            (self, dtype, device), example, lambda: emit("to", self.values(device), dtype)
        )

    def beside(self, tensor: Variable) -> Variable:
        """A tensor that an op on it and `tensor` treats as it would the Python number."""
        other = dynamo.fake(tensor)
        result = torch.result_type(other, self.kind(1))
        dtype = _EXACT_DTYPES[self.kind]
        if result.is_floating_point and self.kind is not bool:
            dtype = torch.promote_types(result, torch.float32)
        variable = self.as_tensor(dtype, other.device)
        if result.is_complex or torch.result_type(other, dynamo.fake(variable)) != result:
            raise self.misfit()
        return variable


class Affine(Number):
    """`first + slope * i` at the step `i`. The slope is never zero."""

    def __init__(self, body: Body, first: Size, slope: int) -> None:
        super().__init__(body, int)
        self.first, self.slope = dynamo.simplified(first), slope

    @property
    def last(self) -> Size:
        return dynamo.simplified(self.first + self.slope * (self.body.length - 1))  # type: ignore[operator]

    def values(self, device: torch.device) -> Variable:
        values = emit(torch.arange, self.body.length, device=device)
        if self.slope != 1:
            values = emit(operator.mul, values, self.slope)
        is_zero = dynamo.is_static(self.first) and self.first == 0
        return values if is_zero else emit(operator.add, values, self.first)


class _Computed(Number):
    def __init__(self, body: Body, kind: type, function: Operator, *operands: Any) -> None:
        super().__init__(body, kind)
        self.function, self.operands = function, operands

    def values(self, device: torch.device) -> Variable:
        has_floats = float in (self.kind, *map(_kind_of, self.operands))
        dtype = torch.float64 if has_floats else torch.int64
        operands = (
            emit("to", x.values(device), dtype) if symbolic(x) else x for x in self.operands
        )
        return emit(self.function, *operands)

    def settle(self) -> Variable:
        """A branch needs it, so it has to be the same at every step."""
        if self.kind is not bool or not all(map(_is_affine, self.operands)):
            raise self.misfit()
        gap = combine(operator.sub, *self.operands)
        if not symbolic(gap):
            return dynamo.constant(bool(self.function(gap, 0)))
        if self._agree(gap.first, gap.last):
            return dynamo.constant(bool(self.function(gap.first, 0)))
        # In a short loop either end may do. Only the one that is known holds for all lengths.
        is_near_start = dynamo.is_static(gap.first) or not dynamo.is_static(gap.last)
        if is_near_start and self._agree(gap.first + gap.slope, gap.last):
            raise self.body.misfit(Reason.BRANCH, Remedy.FIRST_APART)
        if self._agree(gap.first, gap.last - gap.slope):
            raise self.body.misfit(Reason.BRANCH, Remedy.LAST_APART)
        raise self.misfit()

    def _agree(self, start: Size, end: Size) -> bool:
        if self.function in (operator.eq, operator.ne):
            return bool(start > 0 and end > 0) or bool(start < 0 and end < 0)
        return bool(self.function(start, 0)) == bool(self.function(end, 0))


def _kind_of(number: Any) -> type:
    return number.kind if symbolic(number) else int if _is_affine(number) else type(number)


def _is_affine(number: Any) -> bool:
    return symbolic(number, Affine) or type(number) in (int, torch.SymInt)


def operand_in(variable: Variable) -> Any:
    """A `Number`, or a number that is the same at each step, or None."""
    return variable if symbolic(variable, Number) else dynamo.number_in(variable)


def as_variable(number: Any) -> Variable:
    return number if symbolic(number) else dynamo.of_size(dynamo.simplified(number))


def _affine(body: Body, first: Size, slope: int) -> Any:
    return Affine(body, first, slope) if slope else dynamo.simplified(first)


def _is_never_zero(number: Any) -> bool:
    if symbolic(number, Affine):
        return bool(number.first > 0 and number.last > 0)
    return not symbolic(number) and bool(number != 0)


def combine(function: Operator, left: Any, right: Any) -> Any:
    """What an operator gives, for operands as `operand_in` gives them."""
    if not (varying := [x for x in (left, right) if symbolic(x)]):
        return dynamo.simplified(function(left, right))
    body = min((x.body for x in varying), key=lambda body: body.depth)
    if any(x.body is not body for x in varying):
        raise body.misfit(Reason.NUMBER)
    if _is_affine(left) and _is_affine(right):
        firsts = [x.first if symbolic(x) else x for x in (left, right)]
        slopes = [x.slope if symbolic(x) else 0 for x in (left, right)]
        if function in (operator.add, operator.sub):
            return _affine(body, function(*firsts), function(*slopes))
        if function is operator.mul and len(varying) == 1:
            factor = int(right if symbolic(left) else left)
            return _affine(body, varying[0].first * factor, varying[0].slope * factor)
    # Where Python would raise, or reach for a complex or a huge number, a tensor would not.
    is_safe_power = type(left) is float and 0 < left <= 1 and _is_natural(right)
    if (function is operator.pow and not is_safe_power) or (
        function in _DIVISIONS and not _is_never_zero(right)
    ):
        raise body.misfit(Reason.NUMBER)
    kind = type(function(_kind_of(left)(1), _kind_of(right)(1)))
    return _Computed(body, kind, function, left, right)


def _is_natural(number: Any) -> bool:
    return symbolic(number, Affine) and bool(number.first >= 0 and number.last >= 0)


def linear(start: Any, stride: int, index: Any) -> Any:
    """`start + stride * index`."""
    return combine(operator.add, start, combine(operator.mul, index, stride))
