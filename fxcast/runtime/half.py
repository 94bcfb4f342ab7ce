"""Half products on a CPU where torch's own are slower: 7-100x without half arithmetic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast import ops
from fxcast.formats import transposed, unpack
from fxcast.kernels.cpu import native
from fxcast.kernels.reference import rounded_value
from fxcast.runtime.casts import (
    HALF_DTYPES,
    in_autocast,
    is_understood,
    records_gradient,
    reuse,
    traceable,
)
from fxcast.torch_internals import regions
from fxcast.torch_internals.regions import at_trace_time
from fxcast.torch_internals.subclasses import is_distributed, overrides_ops


@at_trace_time
def _lacks_arithmetic(dtype: torch.dtype) -> bool:
    return not native.has_half_arithmetic(dtype)


def is_emulated(like: Tensor, dtype: torch.dtype) -> bool:
    return like.is_cpu and _lacks_arithmetic(dtype)


@at_trace_time
def _outruns_torch(dtype: torch.dtype) -> bool:
    return native.outruns_torch(dtype)


def prefers_kernel(like: Tensor) -> bool:
    """Whether fxcast's kernel multiplies this half tensor faster than torch's does."""
    return like.is_cpu and _outruns_torch(like.dtype)


def _is_ordinary_half(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in HALF_DTYPES
        and (is_distributed(value) or not overrides_ops(value))
        and not in_autocast(value)
    )


def _is_slow(value: Any) -> bool:
    return _is_ordinary_half(value) and is_emulated(value, value.dtype)


def _bias(rounded: Tensor | None, source: Tensor | None, outputs: int) -> Tensor | None:
    """The kernel adds up a bias's gradient in float32, and it should stay there."""
    if rounded is None:
        return None
    if source is not None and records_gradient(source):
        rounded = rounded_value(source, rounded)
    return rounded if rounded.shape[0] == outputs else rounded.expand(outputs)


def _fits_kernel(
    input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor, outputs: int
) -> bool:
    return (
        _is_ordinary_half(input)
        and rounded.dtype == input.dtype
        and is_understood(input)
        and prefers_kernel(input)
        and is_understood(rounded)
        and weight.dim() == 2
        and (bias is None or bias.shape == (weight.shape[outputs],) or bias.shape == (1,))
    )


def _operand(weight: Any, rounded: Any) -> Any:
    """A rounded weight as torch's own products take it."""
    return reuse(weight, unpack(rounded, weight.shape) if isinstance(rounded, Tensor) else rounded)


@traceable
def emulated(operand: Any) -> Any:
    """A rounded operand in float32, if that is how this device multiplies it fastest."""
    if isinstance(operand, tuple | list):
        return [emulated(item) for item in operand]
    return operand.float() if _is_slow(operand) else operand


@traceable
def rounded_like(result: Any, operand: Any) -> Any:
    """Round what an op computed from `emulated(operand)`."""
    if isinstance(operand, tuple | list):
        return rounded_like(result, operand[0])
    if isinstance(result, tuple):  # Attention's statistics are float32 in any case.
        return rounded_like(result[0], operand), *result[1:]
    return result.to(operand.dtype) if _is_slow(operand) else result


@traceable
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor, wide_bias: Any = None
) -> Tensor:
    if _fits_kernel(input, weight, bias, rounded, outputs=0):
        return ops.linear.linear(input, weight, _bias(bias, wide_bias, weight.shape[0]), rounded)
    return rounded_like(F.linear(*emulated([input, _operand(weight, rounded), bias])), input)


@traceable
def matmul(
    input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor, wide_bias: Any = None
) -> Tensor:
    """`input @ weight`, or with a bias `torch.addmm`."""
    if isinstance(rounded, Tensor) and _fits_kernel(input, weight, bias, rounded, outputs=1):
        bias = _bias(bias, wide_bias, weight.shape[1])
        return ops.linear.linear(input, weight.t(), bias, transposed(rounded))
    left, right, bias = emulated([input, _operand(weight, rounded), bias])
    return rounded_like(left @ right if bias is None else torch.addmm(bias, left, right), input)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return second if first is None else first
        return ops.linear.accumulate(first, second)


def fork(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` twice, with gradients that are added by an op which Inductor cannot fuse."""
    return _Fork.apply(weight)
