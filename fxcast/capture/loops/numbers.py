"""The step's number, and the Python numbers that are computed from it."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from fxcast.capture.loops import attempts, dynamo, free_floats, signs, worth
from fxcast.capture.loops.attempts import Misfit, Remedy
from fxcast.capture.loops.body import Body
from fxcast.capture.loops.dynamo import Size, Symbolic, Variable, emit, symbolic
from fxcast.capture.loops.signs import Sign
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
_ACCUMULATIONS = {operator.add: "cumsum", operator.sub: "cumsum", operator.mul: "cumprod"}
_FOUR_OPERATIONS = (*_ACCUMULATIONS, operator.truediv)
_LARGEST_EXPONENT = 8
_EXACT_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Number(Symbolic):
    """A bool, an int or a float that is another at each step."""

    def __init__(self, body: Body, kind: type) -> None:
        super().__init__()
        self.body, self.kind = body, kind

    def values(self, device: torch.device) -> Variable:
        """Add its value at every step to the graph, as precisely as Python holds it."""
        raise NotImplementedError

    def ends(self) -> tuple[Any, ...]:
        """Its first and its last value, if it is known to stay between them."""
        return ()

    def sign(self) -> Sign:
        return signs.between(*ends) if (ends := self.ends()) else Sign.MAYBE_NEGATIVE

    def misfit(self) -> Misfit:
        if self.body not in attempts.current().bodies:
            return self.body.misfit(Reason.NUMBER)
        return self.body.misfit(Reason.BRANCH if self.kind is bool else Reason.NUMBER)

    def _check_fit(self, *integers: Any) -> None:
        """A tensor's would wrap around."""
        if not all(dynamo.is_below(_magnitude(x), 2**63) for x in integers):
            raise Misfit(self.body.site, Reason.NUMBER, detail="it may not fit in 64 bits")

    def as_tensor(self, dtype: torch.dtype, device: torch.device) -> Variable:
        if self.body not in attempts.current().bodies:
            raise self.misfit()
        self.body.reads_numbers = True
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

    def __init__(self, body: Body, first: Size, slope: Size) -> None:
        super().__init__(body, int)
        self.first, self.slope = dynamo.simplified(first), dynamo.simplified(slope)

    @property
    def last(self) -> Size:
        return dynamo.simplified(self.first + self.slope * (self.body.length - 1))  # type: ignore[operator]

    def ends(self) -> tuple[Any, ...]:
        return self.first, self.last

    def values(self, device: torch.device) -> Variable:
        self._check_fit(self)
        values = emit(torch.arange, self.body.length, device=device)
        if not dynamo.are_equal([self.slope], [1]):
            values = emit(operator.mul, values, self.slope)
        is_zero = dynamo.is_static(self.first) and self.first == 0
        return values if is_zero else emit(operator.add, values, self.first)


def _whole_quotient(dividend: Any, divisor: Any) -> Variable:
    """Inductor floors the rounded quotient, so its `0.5 // 0.1` is 5 where Python's is 4."""
    multiple = emit(operator.sub, dividend, emit(operator.mod, dividend, divisor))
    return emit("round", emit(operator.truediv, multiple, divisor))


class _Computed(Number):
    def __init__(self, body: Body, kind: type, function: Operator, *operands: Any) -> None:
        super().__init__(body, kind)
        self.function, self.operands = function, operands

    def values(self, device: torch.device) -> Variable:
        has_floats = float in (self.kind, *map(_kind_of, self.operands))
        dtype = torch.float64 if has_floats else torch.int64
        if not has_floats:
            self._check_fit(self, *self.operands)
        operands = [
            emit("to", x.values(device), dtype) if symbolic(x) else x for x in self.operands
        ]
        if self._is_root():  # A compiler may round Python's zero to just below it.
            operands[0] = emit("clamp_min", operands[0], 0)
        if self.function is operator.truediv and not symbolic(self.operands[0]):
            # torch would multiply a number by the reciprocal, which leaves `49 / 49` below 1.
            operands[0] = emit(torch.full, (), operands[0], dtype=dtype, device=device)
        if has_floats and self.function is operator.floordiv:
            return _whole_quotient(*operands)
        return emit(self.function, *operands)

    def _is_root(self) -> bool:
        is_power = self.function is operator.pow and _kind_of(self.operands[1]) is float
        return symbolic(self.operands[0]) and (is_power or self.function is torch.sqrt)

    def ends(self) -> tuple[Any, ...]:
        if sum(map(symbolic, self.operands)) > 1:
            return ()
        is_power = self.function is operator.pow and _is_never_negative(self.operands[0])
        is_monotone = is_power or self.function in _FOUR_OPERATIONS
        return tuple(map(self.function, *map(_ends_of, self.operands))) if is_monotone else ()

    def sign(self) -> Sign:
        if self.function is operator.pow and not symbolic(self.operands[0]):
            return Sign.NOT_NEGATIVE  # `0.5**t` comes down to zero.
        sign = signs.of_result(self.function, map(_sign_of, self.operands))
        return super().sign() if sign is Sign.MAYBE_NEGATIVE else sign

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


class Running(Number):
    """A float to which each step adds a constant, or which it multiplies by one."""

    def __init__(self, body: Body, first: float) -> None:
        super().__init__(body, float)
        self._first = first

    def misfit(self) -> Misfit:
        """It may be a constant from the second step on."""
        return self.body.misfit(Reason.SIDE_EFFECT, Remedy.FIRST_APART)

    def advance_to(self, after: Variable) -> None:
        if not symbolic(after, _Computed) or after.function not in _ACCUMULATIONS:
            raise self.misfit()
        left, right = after.operands
        is_swapped = right is self and after.function is not operator.sub
        own, other = (right, left) if is_swapped else (left, right)
        if own is not self or symbolic(other):
            raise self.misfit()
        self._function, self._change = after.function, other

    def values(self, device: torch.device) -> Variable:
        # Only the CPU accumulates in Python's order, and so with its rounding.
        is_later = emit(operator.gt, emit(torch.arange, self.body.length, device="cpu"), 0)
        first, change = (
            emit(torch.full, (), x, dtype=torch.float64, device="cpu")
            for x in (self._first, self._change)
        )
        change = emit("neg", change) if self._function is operator.sub else change
        changes = emit(torch.where, is_later, change, first)
        return emit("to", emit(_ACCUMULATIONS[self._function], changes, 0), device)


def from_the_left(function: Operator, number: Variable, tensor: Variable) -> Variable:
    """For a tensor that stands for a number. As a left factor it would be rounded to half."""
    if dynamo.fake(tensor).dtype in (torch.float16, torch.bfloat16):
        if function is operator.truediv:
            function, tensor = operator.mul, emit("reciprocal", tensor)  # As eager code has it.
        if function is operator.mul:
            return dynamo.call(function, tensor, number)
    return dynamo.call(function, number, tensor)


def is_float(variable: Variable) -> bool:
    if dynamo.symbolic_float_in(variable) is not None:
        return True
    return (number := operand_in(variable)) is not None and _kind_of(number) is float


def _kind_of(number: Any) -> type:
    if symbolic(number):
        return number.kind
    return int if _is_affine(number) else bool if type(number) is bool else float


def _is_affine(number: Any) -> bool:
    return symbolic(number, Affine) or type(number) in (int, torch.SymInt)


def operand_in(variable: Variable) -> Any:
    """A `Number`, or a number that is the same at each step, or None."""
    return variable if symbolic(variable, Number) else dynamo.number_in(variable)


def operands_of(function: Operator, left: Variable, right: Variable) -> list[Any] | None:
    """One is a `Number`. A float that follows from sizes may stay a variable."""
    body = (left if symbolic(left, Number) else right).body

    def operand(x: Variable) -> Any:
        stays = function in _FOUR_OPERATIONS and free_floats.is_one(x)
        hoisted = free_floats.before(body, x) if stays else None
        return operand_in(x) if hoisted is None else hoisted

    operands = [operand(left), operand(right)]
    return operands if all(x is not None for x in operands) else None


def as_variable(number: Any) -> Variable:
    return number if symbolic(number) else dynamo.of_size(dynamo.simplified(number))


def _affine(body: Body, first: Size, slope: Size) -> Any:
    return Affine(body, first, slope) if slope != 0 else dynamo.simplified(first)


def _magnitude(integer: Any) -> Size:
    """A bound on its absolute value at every step."""
    if not symbolic(integer):
        return abs(integer)
    if symbolic(integer, Affine):
        return abs(integer.first) + abs(integer.slope) * integer.body.length
    if integer.kind is bool:
        return 1
    left, right = map(_magnitude, integer.operands)
    if integer.function in (operator.add, operator.sub):
        return left + right
    if integer.function in (operator.mul, operator.pow):
        return integer.function(left, right)
    return right if integer.function is operator.mod else torch.sym_max(left, right)


def _ends_of(number: Any) -> tuple[Any, ...]:
    return number.ends() if symbolic(number) else (getattr(number, "sym_num", number),) * 2


def _sign_of(number: Any) -> Sign:
    return number.sign() if symbolic(number) else signs.between(*_ends_of(number))


def _is_never_negative(number: Any) -> bool:
    return _sign_of(number) >= Sign.NOT_NEGATIVE


def _is_never_zero(number: Any) -> bool:
    return number.sign() is Sign.POSITIVE if symbolic(number) else bool(_ends_of(number)[0] != 0)


def combine(function: Operator, left: Any, right: Any) -> Any:
    """What an operator gives, for operands as `operand_in` gives them."""
    if not (varying := [x for x in (left, right) if symbolic(x)]):
        return dynamo.simplified(function(left, right))
    body, *inner = sorted({x.body for x in varying}, key=lambda body: body.depth)
    if inner:  # One of the two loops has to be unrolled, and a few substeps lose little by that.
        is_short = inner[0] in attempts.current().bodies and worth.is_short(inner[0].length)
        raise inner[0].misfit(None) if is_short else body.misfit(Reason.NUMBER)
    if _is_affine(left) and _is_affine(right):
        firsts = [x.first if symbolic(x) else x for x in (left, right)]
        slopes = [x.slope if symbolic(x) else 0 for x in (left, right)]
        if function in (operator.add, operator.sub):
            return _affine(body, function(*firsts), function(*slopes))
        if function is operator.mul and len(varying) == 1:
            factor = dynamo.fixed_unless_of_sizes(right if symbolic(left) else left, body.length)
            return _affine(body, varying[0].first * factor, varying[0].slope * factor)
    # Where Python would raise, or reach for a complex or a huge number, a tensor would not.
    if (function is operator.pow and not _is_safe_power(left, right)) or (
        function in _DIVISIONS and not _is_never_zero(right)
    ):
        raise body.misfit(Reason.NUMBER)
    kind = type(function(_kind_of(left)(1), _kind_of(right)(1)))
    return _Computed(body, kind, function, left, right)


def _is_safe_power(base: Any, exponent: Any) -> bool:
    if type(base) is float:
        return 0 < base <= 1 and _is_never_negative(exponent)
    if type(exponent) not in (int, float) or abs(exponent) > _LARGEST_EXPONENT:
        return False
    if type(exponent) is int and exponent >= 0:
        return base.kind is not bool
    is_float = float in (base.kind, type(exponent))
    return is_float and base.sign() >= (Sign.POSITIVE if exponent < 0 else Sign.NOT_NEGATIVE)


def apply(function: Callable[..., torch.Tensor], number: Number) -> Number | None:
    """One of `math`'s functions, given as torch's. None where Python might refuse the number."""
    is_refused = (function is torch.sqrt and not _is_never_negative(number)) or (
        function is torch.log and number.sign() is not Sign.POSITIVE
    )
    return None if is_refused else _Computed(number.body, float, function, number)


def bound(clamp: Callable[..., torch.Tensor], left: Any, right: Any) -> Number | None:
    """Python's `min` or `max`, whose result has one type only if its operands have."""
    number, other = (left, right) if symbolic(left) else (right, left)
    if not symbolic(number) or other is None or _kind_of(other) is not number.kind:
        return None
    if number.kind is bool or (symbolic(other) and other.body is not number.body):
        return None
    return _Computed(number.body, number.kind, clamp, number, other)


def linear(start: Any, stride: int, index: Any) -> Any:
    """`start + stride * index`."""
    return combine(operator.add, start, combine(operator.mul, index, stride))
