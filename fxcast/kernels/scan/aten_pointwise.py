"""The rules of the ops that work value by value."""

import functools
from typing import Any

import torch

from fxcast.kernels.scan import pointwise, values
from fxcast.kernels.scan.aten_ops import RULES, Call, rule
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.values import Value, Varying, apply


def _pointwise(op: str, call: Call, *operands: Any, **options: Any) -> Value:
    if any(option is not None for option in options.values()):
        raise Unsupported(f"with {', '.join(options)}")
    return call.apply(op, *operands)


def _promoted(call: Call, x: Any, y: Any) -> list[Value]:
    """Torch rounds both to their common dtype first, which an op that jumps makes plain to see."""
    dtype = torch.result_type(_stand_in(x), _stand_in(y))
    is_half = dtype in (torch.float16, torch.bfloat16)
    return [values.rounded(z, dtype) if is_half else z for z in map(call.inputs.scalar, (x, y))]


def _in_common_dtype(op: str, call: Call, x: Any, y: Any) -> Value:
    return apply(op, *_promoted(call, x, y))


def _stand_in(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Value) else x


RULES.update({name: functools.partial(_pointwise, name) for name in pointwise.OPS})
for _op in ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "fmod"):
    RULES[_op] = functools.partial(_in_common_dtype, _op)


def sum_of_two(op: str, call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    is_plain = alpha == 1 and not isinstance(alpha, Varying)
    return call.apply(op, x, y if is_plain else call.apply("mul", y, alpha))


def _logical(op: str, call: Call, *operands: Any) -> Value:
    if call.result.dtype != torch.bool:
        raise Unsupported("on integers")
    return call.apply(op, *operands)


RULES.update({op: functools.partial(sum_of_two, op) for op in ("add", "sub")})
for _op in ("and", "or", "xor", "not"):
    RULES[f"bitwise_{_op}"] = functools.partial(_logical, f"logical_{_op}")


@rule("neg")
def _negative(call: Call, x: Value) -> Value:
    """An integer has no negative zero."""
    return apply("neg", x) if x.dtype.is_floating_point else apply("sub", 0, x)


def _rest_of_division(call: Call, x: Value, y: Value) -> tuple[Value, Value]:
    """With whether its sign is other than the divisor's."""
    rest = apply("fmod", x, y)
    return rest, apply("lt", apply("mul", rest, _sign(call, y)), 0.0)


@rule("remainder")
def _remainder(call: Call, dividend: Any, divisor: Any) -> Value:
    if not call.result.dtype.is_floating_point:
        raise Unsupported("on integers")
    x, y = _promoted(call, dividend, divisor)
    rest, has_other_sign = _rest_of_division(call, x, y)
    return apply("where", has_other_sign, apply("add", rest, y), rest)


@rule("floor_divide")
def _floor_divide(call: Call, dividend: Any, divisor: Any) -> Value:
    """As torch does it: the floor of the rounded quotient may be one too large."""
    if call.result.dtype != torch.float32:
        raise Unsupported("that rounds down, in another dtype than float32")
    x, y = _promoted(call, dividend, divisor)
    rest, has_other_sign = _rest_of_division(call, x, y)
    whole = apply("sub", apply("div", apply("sub", x, rest), y), has_other_sign)
    floor, quotient = apply("floor", whole), apply("div", x, y)
    nearest = apply("add", floor, apply("gt", apply("sub", whole, floor), 0.5))
    return apply("where", apply("eq", y, 0.0), quotient, apply("copysign", nearest, quotient))


@rule("div")
def _divide(call: Call, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(call, x, y)
    if rounding_mode and call.result.dtype != torch.float32:
        raise Unsupported("that truncates, in another dtype than float32")
    quotient = call.apply("div", x, y)
    return apply("trunc", quotient) if rounding_mode else quotient


def _ignoring_nan(op: str, call: Call, x: Value, y: Value) -> Value:
    other = apply("where", apply("isnan", y), x, apply(op, x, y))
    return apply("where", apply("isnan", x), y, other)


RULES["fmax"] = functools.partial(_ignoring_nan, "maximum")
RULES["fmin"] = functools.partial(_ignoring_nan, "minimum")


@rule("pow")
def _power(call: Call, x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) or exponent not in (-2, -1, -0.5, 0.5, 1, 2, 3):
        return call.apply("pow", x, exponent)
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    product = functools.reduce(functools.partial(apply, "mul"), [x] * int(abs(exponent)))
    return product if exponent > 0 else apply("reciprocal", product)


@rule("clamp")
def _clamp(call: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else call.apply("maximum", x, min)
    return x if max is None else call.apply("minimum", x, max)


@rule("threshold_backward")
def _threshold_backward(call: Call, grad: Value, x: Value, threshold: Any) -> Value:
    """Torch's decomposition would round the threshold, which that of forward does not."""
    return call.apply("where", call.apply("le", x, threshold), 0, grad)


@rule("sign")
def _sign(call: Call, x: Value) -> Value:
    return apply("sub", apply("gt", x, 0.0), apply("lt", x, 0.0))


@rule("frexp")
def _frexp(call: Call, x: Value) -> list[Value]:
    exponent = apply("frexp_exponent", x)
    mantissa = x
    for part in ("floor", "ceil"):  # The whole power could overflow.
        mantissa = apply("mul", mantissa, apply("exp2", apply(part, apply("mul", exponent, -0.5))))
    return [mantissa, values.retyped(exponent, torch.int32)]
