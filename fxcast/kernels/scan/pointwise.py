"""The ops on single values, each in torch, C++ and Triton.

One that has the name of an ATen op stands for it, so a new op is one line here. Its derivative is
torch's own, and needs no line.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Op(NamedTuple):
    torch: Callable[..., Tensor]
    cpp: str
    """Over the `Vector`s of `csrc/step.h`."""
    triton: str
    is_truth: bool = False


def _libm(name: str, arity: int = 1) -> Op:
    """An op that the C library runs lane by lane."""
    operands = ", ".join(f"{{{i}}}" for i in range(arity))
    function = getattr(torch, name)
    return Op(function, f"each_lane({name}f, {operands})", f"libdevice.{name}({operands})")


def _truth(function: Callable[..., Tensor], condition: str) -> Op:
    return Op(function, f"truth({condition})", f"({condition}).to(tl.float32)", True)


def _rounding(dtype: torch.dtype, cpp: str) -> Op:
    triton = f"{{0}}.to({str(dtype).replace('torch', 'tl')}).to(tl.float32)"
    return Op(functools.partial(Tensor.to, dtype=dtype), f"rounded<{cpp}>({{0}})", triton)


_NAN = "propagate_nan=tl.PropagateNan.ALL"

OPS = {
    "add": Op(torch.add, "{0} + {1}", "{0} + {1}"),
    "sub": Op(torch.sub, "{0} - {1}", "{0} - {1}"),
    "mul": Op(torch.mul, "times({0}, {1})", "{0} * {1}"),
    "div": Op(torch.div, "{0} / {1}", "tl.div_rn({0}, {1})"),
    "neg": Op(torch.neg, "-{0}", "{0} * -1.0"),
    "abs": Op(torch.abs, "abs({0})", "tl.abs({0})"),
    "maximum": Op(torch.maximum, "maximum({0}, {1})", f"tl.maximum({{0}}, {{1}}, {_NAN})"),
    "minimum": Op(torch.minimum, "minimum({0}, {1})", f"tl.minimum({{0}}, {{1}}, {_NAN})"),
    "reciprocal": Op(torch.reciprocal, "1.f / {0}", "tl.div_rn(1.0, {0})"),
    "sqrt": Op(torch.sqrt, "sqrt({0})", "tl.sqrt_rn({0})"),
    "rsqrt": Op(torch.rsqrt, "1.f / sqrt({0})", "libdevice.rsqrt({0})"),
    "exp": Op(torch.exp, "exp({0})", "libdevice.exp({0})"),
    "expm1": Op(torch.expm1, "expm1({0})", "libdevice.expm1({0})"),
    "log": Op(torch.log, "log({0})", "libdevice.log({0})"),
    "log1p": Op(torch.log1p, "log1p({0})", "libdevice.log1p({0})"),
    "erf": Op(torch.erf, "erf({0})", "libdevice.erf({0})"),
    "tanh": Op(torch.tanh, "tanh({0})", "libdevice.tanh({0})"),
    "sigmoid": Op(torch.sigmoid, "sigmoid({0})", "tl.sigmoid({0})"),
    "relu": Op(torch.relu, "relu({0})", "tl.where({0} < 0, 0.0, {0})"),
    "round": Op(torch.round, "each_lane(nearbyintf, {0})", "libdevice.nearbyint({0})"),
    **{name: _libm(name, 2) for name in ("atan2", "copysign", "fmod", "hypot", "pow")},
    **{name: _libm(name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: _libm(name) for name in ("ceil", "cos", "cosh", "erfc", "exp2")},
    **{name: _libm(name) for name in ("floor", "log10", "log2", "sin", "sinh", "tan", "trunc")},
    "eq": _truth(torch.eq, "{0} == {1}"),
    "ne": _truth(torch.ne, "{0} != {1}"),
    "lt": _truth(torch.lt, "{0} < {1}"),
    "le": _truth(torch.le, "{0} <= {1}"),
    "gt": _truth(torch.gt, "{0} > {1}"),
    "ge": _truth(torch.ge, "{0} >= {1}"),
    "isnan": _truth(torch.isnan, "{0} != {0}"),
    "logical_not": _truth(torch.logical_not, "{0} == 0"),
    "logical_and": _truth(torch.logical_and, "({0} != 0) & ({1} != 0)"),
    "logical_or": _truth(torch.logical_or, "({0} != 0) | ({1} != 0)"),
    "logical_xor": _truth(torch.logical_xor, "({0} != 0) ^ ({1} != 0)"),
    "where": Op(
        lambda condition, yes, no: torch.where(condition != 0, yes, no),
        "select({0} != 0, {1}, {2})",
        "tl.where({0} != 0, {1}, {2})",
    ),
    "frexp_exponent": Op(
        lambda x: torch.frexp(x).exponent,
        "each_lane(exponent_of, {0})",
        "tl.where(({0} != 0) & (tl.abs({0}) < float('inf')), libdevice.ilogb({0}) + 1.0, 0.0)",
    ),
    "to_float16": _rounding(torch.float16, "Float16"),
    "to_bfloat16": _rounding(torch.bfloat16, "BFloat16"),
}


class Reduction(NamedTuple):
    torch: Callable[..., Tensor]
    combine: str
    """A key of `OPS`."""
    identity: float


REDUCTIONS = {
    "sum": Reduction(torch.sum, "add", 0.0),
    "amax": Reduction(torch.amax, "maximum", -math.inf),
    "amin": Reduction(torch.amin, "minimum", math.inf),
}
