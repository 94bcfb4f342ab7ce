"""A step for one set of sizes, in the few kinds of operation that all of ATen's come down to."""

import ctypes
import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fxcast.kernels.scan import pointwise
from fxcast.kernels.scan.program import Unsupported

Shape = tuple[int, ...]
_INTEGERS = (torch.int32, torch.int64)
_ROUNDINGS = {torch.float16: "to_float16", torch.bfloat16: "to_bfloat16"}
_SMALL = 1 << 16
_INTEGRAL = ("abs", "add", "maximum", "minimum", "neg", "relu", "sub", "where")
"""These keep small integers small."""


class Kind(enum.Enum):
    """With what `Value.detail` is for it."""

    INPUT = enum.auto()
    NUMBER = enum.auto()
    """The number, which fills the shape."""
    MAP = enum.auto()
    """A key of `pointwise.OPS`, or None for the operand itself. The operands broadcast."""
    REDUCE = enum.auto()
    """A key of `pointwise.REDUCTIONS`. The reduced dimensions stay, with size 1."""
    PEAK = enum.auto()
    """As a REDUCE by `amax`, but each row may take its own."""
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    """The order."""
    SLICE = enum.auto()
    """A `Window`."""
    ASSEMBLE = enum.auto()
    """For each operand, the `Window` that it is written to. A later one covers an earlier one."""
    PRODUCT = enum.auto()
    """The weight's place."""


class Varying:
    """Marks a number that follows from the sizes, and so may be another in the next call."""

    follows_length = False

    @staticmethod
    def like(number: float) -> Any:
        return _VaryingInt(number) if isinstance(number, int) else _VaryingFloat(number)


class _VaryingInt(Varying, int): ...


class _VaryingFloat(Varying, float): ...


@dataclasses.dataclass(frozen=True)
class Window:
    dim: int
    start: int = 0
    step: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    kind: Kind
    shape: Shape
    dtype: torch.dtype
    operands: tuple["Value", ...] = ()
    detail: Any = None
    is_exact: bool = True
    """False for an integer that may be too large for float32."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def derive(self, kind: Kind, shape: Sequence[int], detail: Any = None) -> "Value":
        return Value(kind, tuple(shape), self.dtype, (self,), detail, self.is_exact)


def in_order(results: Sequence[Value]) -> list[Value]:
    """The results and all that they are computed from, each after its operands."""
    found, waiting = dict[Value, None](), list(reversed(results))
    while waiting:
        if missing := [x for x in waiting[-1].operands if x not in found]:
            waiting += reversed(missing)
        else:
            found[waiting.pop()] = None
    return list(found)


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def is_zero(value: Value) -> bool:
    while value.kind is Kind.MAP and value.detail in (None, *_ROUNDINGS.values()):
        value = value.operands[0]
    return value.kind is Kind.NUMBER and value.detail == 0


def number(value: float, shape: Shape = ()) -> Value:
    dtype = torch.int64 if isinstance(value, int) else torch.float32
    is_exact = dtype.is_floating_point or abs(value) <= _SMALL
    return Value(Kind.NUMBER, shape, dtype, detail=ctypes.c_float(value).value, is_exact=is_exact)


def apply(op: str, *operands: "Value | float") -> Value:
    """In float32. `convert` makes the result what torch would have stored."""
    given = tuple(x if isinstance(x, Value) else number(x) for x in operands)
    sizes = itertools.zip_longest(*(reversed(x.shape) for x in given), fillvalue=1)
    shape = tuple(map(max, sizes))[::-1]
    is_real = any(x.dtype.is_floating_point for x in given)
    inexact = 0 if is_real else sum(not x.is_exact for x in given)
    if inexact > (op in (*_INTEGRAL, "mul", "div") or pointwise.OPS[op].is_truth):
        raise Unsupported("on integers that float32 may not hold")
    if pointwise.OPS[op].is_truth:
        return Value(Kind.MAP, shape, torch.bool, given, op)
    if is_real or op not in _INTEGRAL:
        return Value(Kind.MAP, shape, torch.float32, given, op)
    return Value(Kind.MAP, shape, torch.int64, given, op, not inexact)


def retyped(value: Value, dtype: torch.dtype, is_exact: bool = True) -> Value:
    """For values that `dtype` holds as they are."""
    return Value(Kind.MAP, value.shape, dtype, (value,), None, is_exact)


def convert(value: Value, dtype: torch.dtype) -> Value:
    if dtype == value.dtype:
        return value
    if dtype == torch.float32 or (value.dtype == torch.bool and dtype in _INTEGERS):
        return retyped(value, dtype)
    if dtype == torch.bool:
        return retyped(apply("ne", value, 0.0), dtype)
    if dtype in _ROUNDINGS:
        return retyped(apply(_ROUNDINGS[dtype], value), dtype)
    if dtype not in _INTEGERS:
        raise Unsupported(f"in {str(dtype).removeprefix('torch.')}")
    if value.dtype.is_floating_point:
        without_negative_zero = apply("add", apply("trunc", value), 0.0)
        return retyped(without_negative_zero, dtype, is_exact=False)
    return retyped(value, dtype, value.is_exact)


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """To half. An integer of any size may go by way of float32, as it does in torch."""
    return value if dtype == value.dtype else convert(convert(value, torch.float32), dtype)


def expand(value: Value, shape: Shape) -> Value:
    return value if shape == value.shape else value.derive(Kind.MAP, shape)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    return value if tuple(shape) == value.shape else value.derive(Kind.RESHAPE, shape)


def unsqueeze(value: Value, dim: int) -> Value:
    dim %= value.rank + 1
    return reshape(value, (*value.shape[:dim], 1, *value.shape[dim:]))


def permute(value: Value, order: Sequence[int]) -> Value:
    order = [dim % value.rank for dim in order]
    return value.derive(Kind.PERMUTE, [value.shape[dim] for dim in order], order)


def narrow(value: Value, dim: int, picked: range) -> Value:
    dim %= value.rank
    if picked == range(value.shape[dim]):
        return value
    shape = (*value.shape[:dim], len(picked), *value.shape[dim + 1 :])
    return value.derive(Kind.SLICE, shape, Window(dim, picked.start, picked.step))


def _assemble(shape: Sequence[int], parts: Sequence[Value], windows: Sequence[Window]) -> Value:
    is_exact = all(part.is_exact for part in parts)
    return Value(Kind.ASSEMBLE, tuple(shape), parts[0].dtype, (*parts,), windows, is_exact)


def concatenate(parts: Sequence[Value], dim: int) -> Value:
    first, dim = parts[0], dim % parts[0].rank
    *starts, size = itertools.accumulate((x.shape[dim] for x in parts), initial=0)
    shape = (*first.shape[:dim], size, *first.shape[dim + 1 :])
    windows = [Window(dim, start) for start in starts]
    return first if len(parts) == 1 else _assemble(shape, parts, windows)


def overwrite(base: Value, part: Value, dim: int, picked: range) -> Value:
    dim, part = dim % base.rank, convert(part, base.dtype)
    if picked == range(base.shape[dim]):
        return part
    windows = Window(dim), Window(dim, picked.start, picked.step)
    return _assemble(base.shape, (base, part), windows)


def reduce(op: str, value: Value, dims: Sequence[int]) -> Value:
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
    if op == "sum" and not value.is_exact:
        raise Unsupported("on integers that float32 may not hold")
    if op == "sum":
        value = retyped(value, torch.float32 if value.dtype.is_floating_point else torch.int64)
    return value if shape == value.shape else value.derive(Kind.REDUCE, shape, op)


def product(left: Value, weight: int, columns: int) -> Value:
    if not left.dtype.is_floating_point:
        raise Unsupported("on integers")
    return Value(Kind.PRODUCT, (*left.shape[:-1], columns), torch.float32, (left,), weight)


def _leading_sizes(shape: Shape) -> dict[int, int]:
    """Each dimension that has a size, under the number of elements outside it."""
    outside = itertools.accumulate(shape, operator.mul, initial=1)
    return {count: dim for dim, (count, size) in enumerate(zip(outside, shape)) if size > 1}  # noqa: B905


def links(value: Value, place: int) -> dict[int, int]:
    """For the dimensions of an operand, those of `value` that can be cut up together with them."""
    operand = value.operands[place]
    if value.kind is Kind.RESHAPE:
        before, after = _leading_sizes(operand.shape), _leading_sizes(value.shape)
        return {dim: after[count] for count, dim in before.items() if count in after}
    if value.kind is Kind.PERMUTE:
        pairs = {dim: own for own, dim in enumerate(value.detail)}
    else:
        pairs = {dim: dim + value.rank - operand.rank for dim in range(operand.rank)}
    if value.kind in (Kind.SLICE, Kind.ASSEMBLE, Kind.PRODUCT):
        window = value.detail[place] if value.kind is Kind.ASSEMBLE else value.detail
        del pairs[window.dim if isinstance(window, Window) else value.rank - 1]
    return {a: b for a, b in pairs.items() if operand.shape[a] > 1 and value.shape[b] > 1}


def volume(value: Value) -> int:
    return math.prod(value.shape)
