"""ATen's ops in terms of `Value`s. Any other op is first decomposed into these, by torch's rules.

Each function has its op's parameters, after a `Call`. It need not round or reshape its result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxcast.kernels.scan import pointwise, values
from fxcast.kernels.scan.inputs import Inputs
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.values import Kind, Value, Varying, apply


class Call(NamedTuple):
    op: Any
    result: Any
    """A `Traced`, or a list of them."""
    inputs: Inputs

    def apply(self, op: str, *operands: Any) -> Value:
        return apply(op, *map(self.inputs.scalar, operands))

    def full(self, number: Any) -> Value:
        return values.expand(self.inputs.scalar(number), self.result.shape)


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@rule("_to_copy _unsafe_view alias clone convert_element_type detach lift_fresh_copy view_of")
@rule("copy_strided reshape squeeze unsqueeze view")
def _same_values(call: Call, x: Value, *args: Any, **options: Any) -> Value:
    if call.op is torch.ops.aten.view.dtype:
        raise Unsupported("as another dtype")
    return x


@rule("copy")
def _copy(call: Call, like: Value, source: Value, non_blocking: bool = False) -> Value:
    return values.expand(source, like.shape)


@rule("expand")
def _expand(call: Call, x: Value, *args: Any, **options: Any) -> Value:
    return values.expand(x, call.result.shape)


@rule("broadcast_in_dim")
def _broadcast_in_dim(call: Call, x: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return _expand(call, values.reshape(x, [sizes.get(dim, 1) for dim in range(len(shape))]))


@rule("full full_like fill")
def _full(call: Call, like: Any, fill_value: Any, **options: Any) -> Value:
    return call.full(fill_value)


@rule("scalar_tensor")
def _scalar_tensor(call: Call, number: Any, **options: Any) -> Value:
    return call.full(number)


@rule("empty empty_like empty_permuted empty_strided new_empty new_zeros zeros zeros_like")
def _zeros(call: Call, *args: Any, **options: Any) -> Value:
    return call.full(0)


@rule("permute")
def _permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return values.permute(x, dims)


def _picked(x: Value, dim: int, start: int | None, end: int | None, step: int = 1) -> range:
    return range(x.shape[dim])[start:end:step]


@rule("slice")
def _slice(
    call: Call, x: Value, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> Value:
    return values.narrow(x, dim, _picked(x, dim, start, end, step))


@rule("select")
def _select(call: Call, x: Value, dim: int, index: int) -> Value:
    return _slice(call, x, dim, index, index + 1 or None)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    ends = itertools.accumulate((part.shape[dim] for part in call.result), initial=0)
    return [values.narrow(x, dim, range(*pair)) for pair in itertools.pairwise(ends)]


@rule("flip")
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = _slice(call, x, dim, None, None, -1)
    return x


@rule("cat")
def _cat(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return values.concatenate([values.convert(x, call.result.dtype) for x in parts], dim)


@rule("stack")
def _stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(call, [values.unsqueeze(x, dim) for x in parts], dim)


@rule("roll")
def _roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    x = x if dims else values.reshape(x, [values.volume(x)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if cut := -shift % x.shape[dim]:
            x = values.concatenate([_slice(call, x, dim, cut), _slice(call, x, dim, 0, cut)], dim)
    return x


@rule("slice_scatter")
def _slice_scatter(
    call: Call, x: Value, part: Value, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> Value:
    return values.overwrite(x, part, dim, _picked(x, dim, start, end, step))


@rule("select_scatter")
def _select_scatter(call: Call, x: Value, part: Value, dim: int, index: int) -> Value:
    return _slice_scatter(call, x, values.unsqueeze(part, dim), dim, index, index + 1 or None)


@rule("constant_pad_nd")
def _pad(call: Call, x: Value, pad: Sequence[int], value: float = 0) -> Value:
    for dim, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        x = _slice(call, x, dim, max(-before, 0), min(after, 0) or None)
        fill = values.convert(values.number(value), x.dtype)
        shapes = ((*x.shape[:dim], size, *x.shape[dim + 1 :]) for size in (before, after))
        first, last = (values.expand(fill, shape) for shape in shapes)
        x = values.concatenate([part for part in (first, x, last) if part.shape[dim] > 0], dim)
    return x


def _dims(x: Value, dims: Any) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in dims] if x.rank else []


def _reduce(
    op: str, call: Call, x: Value, dim: Any = None, keepdim: Any = False, **options: Any
) -> Value:
    terms = values.convert(x, options.get("dtype") or x.dtype)
    return values.reduce(op, terms, _dims(x, dim))


RULES.update({op: functools.partial(_reduce, op) for op in pointwise.REDUCTIONS})


@rule("any")
def _any(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    x = values.convert(x, torch.bool)
    return x if dim == [] else _reduce("amax", call, x, dim)


@rule("peak")
def _peak(call: Call, x: Value) -> Value:
    return apply("abs", x).derive(Kind.PEAK, (1,) * x.rank, "amax")


def _average(call: Call, x: Value, dim: Any, correction: float = 0) -> Value:
    sizes = [x.shape[d] for d in _dims(x, dim)]
    count = max(math.prod(sizes) - correction, 0)
    count = Varying.like(count) if any(isinstance(size, Varying) for size in sizes) else count
    return call.apply("div", _reduce("sum", call, x, dim), count)


@rule("mean")
def _mean(call: Call, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    """On a CPU torch rounds only the result to a `dtype`, unlike the terms of a sum."""
    return _average(call, x, dim)


@rule("var_mean")
def _var_mean(
    call: Call, x: Value, dim: Any = None, *, correction: Any = None, keepdim: Any = False
) -> list[Value]:
    mean = _average(call, x, dim)
    deviations = apply("sub", x, mean)
    squares = apply("mul", deviations, deviations)
    return [_average(call, squares, dim, 1 if correction is None else correction), mean]


@rule("var")
def _var(call: Call, *args: Any, **options: Any) -> Value:
    return _var_mean(call, *args, **options)[0]


@rule("native_group_norm")
def _group_norm(call: Call, x: Value, weight: Any, bias: Any, *options: Any) -> list[Value]:
    """On a CPU torch decomposes it with `as_strided`, and a `Value` has no strides."""
    batch, channels, points, groups, eps = options
    x = values.reshape(x, (batch, groups, channels // groups * points))
    variance, mean = _var_mean(call, x, [2], correction=0)
    scale = apply("rsqrt", call.apply("add", variance, eps))
    x = values.reshape(apply("mul", apply("sub", x, mean), scale), (batch, channels, points))
    for op, parameter in (("mul", weight), ("add", bias)):
        x = x if parameter is None else apply(op, x, values.reshape(parameter, (channels, 1)))
    return [x, mean, scale]


def _positions(call: Call, x: Value, dim: int) -> Value:
    positions = call.inputs.positions(x.shape[dim])
    return values.reshape(positions, (*positions.shape, *[1] * (x.rank - 1 - dim % x.rank)))


def _extreme(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """With the first place of each, if there is a `dim`."""
    if isinstance(dim, Value):
        return apply(pointwise.REDUCTIONS[op].combine, x, dim)
    extreme = _reduce(op, call, x, dim)
    if dim is None:
        return extreme
    is_there = apply("logical_or", apply("eq", x, extreme), apply("isnan", x))
    places = apply("where", is_there, _positions(call, x, dim), float(x.shape[dim]))
    return [extreme, values.retyped(_reduce("amin", call, places, dim), torch.int64)]


def _place_of_extreme(
    op: str, call: Call, x: Value, dim: Any = None, keepdim: Any = False
) -> Value:
    flat = values.reshape(x, [values.volume(x)])
    return (_extreme(op, call, flat, 0) if dim is None else _extreme(op, call, x, dim))[1]


for _op in ("max", "min"):
    RULES[_op] = functools.partial(_extreme, f"a{_op}")
    RULES[f"arg{_op}"] = functools.partial(_place_of_extreme, f"a{_op}")


def _one_a_line(x: Value, dim: int) -> values.Shape:
    return tuple(1 if d == dim % x.rank else size for d, size in enumerate(x.shape))


@rule("gather")
def _gather(call: Call, x: Value, dim: int, index: Value, **options: Any) -> Value:
    """As a loss picks its target. The caller checks that the index is in range."""
    if not x.rank or index.shape != _one_a_line(x, dim):
        raise Unsupported("from several places")
    picked = call.apply("where", apply("eq", _positions(call, x, dim), index), x, 0)
    return _reduce("sum", call, picked, dim)


@rule("scatter scatter_add")
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Any, **options: Any) -> Value:
    """As the derivatives of `max` and `gather` use it: to one place in each line of zeros."""
    line = _one_a_line(x, dim)
    if options or index.shape != line or getattr(source, "shape", line) != line:
        raise Unsupported("to several places")
    if not values.is_zero(x):
        raise Unsupported("into other values than zeros")
    return call.apply("where", apply("eq", _positions(call, x, dim), index), source, x)
