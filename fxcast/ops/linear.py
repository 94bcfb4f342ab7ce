"""`fxcast::linear`: half weights at full speed on a CPU that has no half arithmetic."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.formats import is_plain, transposed
from fxcast.kernels.reference import linear as reference
from fxcast.kernels.reference import rounded_value, wide_dtype, widen
from fxcast.ops import dispatch, library
from fxcast.ops.checks import check_operands, check_rounded, check_shape
from fxcast.torch_internals import dispatcher


def _check_shapes(left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    if left.dim() == 0 or right.dim() != 2 or left.shape[-1] != right.shape[0]:
        raise RuntimeError(
            f"linear: shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied"
        )
    check_shape("linear", "bias", bias, right.shape[1:])


def _check_product(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    _check_shapes(left, right, bias)
    check_operands("linear", left, right, bias)
    if dtype != left.dtype:
        check_operands("linear", left, left.new_empty(0, dtype=dtype))


def _allocate(left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[1]), dtype=dtype)


def _rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    # Vectorized Jacobians have no rule for `flatten`.
    *leading, width = tensor.shape
    return tensor.reshape(math.prod(leading), width)


def _matmul(
    device: str, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    result = _allocate(left, right, bias, dtype)
    dispatch.run("linear", "matmul", device, dtype, _rows(left), right, bias, _rows(result))
    return result


matmul = library.primitive(
    "matmul(Tensor left, Tensor right, Tensor? bias, ScalarType dtype) -> Tensor",
    _matmul,
    _allocate,
    _check_product,
)


def _matmul_into(left: Tensor, right: Tensor, bias: Tensor | None = None, *, out: Tensor) -> None:
    if not dispatcher.needs_dispatcher():
        dispatch.run("linear", "matmul", "cpu", out.dtype, _rows(left), right, bias, _rows(out))
    elif is_plain(right):
        out.copy_(matmul(left, right, bias, out.dtype))
    else:
        # Only `linear` takes other formats. Of its weight it reads just the shape.
        weight = right.new_empty(()).expand(out.shape[-1], left.shape[-1])
        out.copy_(linear(left, weight, bias, transposed(right)))


matmul.prechecked_on_cpu_into = _matmul_into  # type: ignore[attr-defined]


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor) -> None:
    _check_shapes(input, weight.t(), bias)
    check_rounded("linear", rounded, weight.shape)
    check_operands("linear", input, rounded, bias)


def _run(
    device: str, input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor
) -> Tensor:
    result, right = _fake(input, weight, bias, rounded), transposed(rounded)
    dispatch.run("linear", "matmul", device, input.dtype, _rows(input), right, bias, _rows(result))
    return result


def _fake(input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor) -> Tensor:
    return input.new_empty((*input.shape[:-1], weight.shape[0]))


def _reference(input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor) -> Tensor:
    return reference.product(input, rounded_value(weight, rounded).t(), bias).to(input.dtype)


linear = library.primitive(
    "linear(Tensor input, Tensor weight, Tensor? bias, Tensor rounded) -> Tensor",
    _run,
    _fake,
    _check,
)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor
    ) -> Tensor:
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            input if needs_weight else None,
            *((weight, rounded) if needs_input else (None, None)),
        )
        ctx.weight_dtype = weight.dtype
        ctx.is_transposed = weight.stride(0) == 1 and weight.stride(1) != 1
        with dispatcher.below_autograd():
            return linear(input, weight, bias, rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, rounded = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_input = grad_weight = grad_bias = None
        if needs_input:
            grad_input = linear(grad, weight.t(), None, transposed(rounded))
        if needs_weight and torch.is_grad_enabled():
            grad_weight = F.linear(widen(_rows(grad)).t(), widen(_rows(input)).t())
        elif needs_weight and ctx.is_transposed:
            # In the weight's own layout, the gradient is accumulated without a copy.
            grad_weight = matmul(_rows(input).t(), _rows(grad), None, ctx.weight_dtype).t()
        elif needs_weight:
            grad_weight = matmul(_rows(grad).t(), _rows(input), None, ctx.weight_dtype)
        if needs_bias:
            grad_bias = _rows(grad).sum(0, dtype=wide_dtype(grad))
        return grad_input, grad_weight, grad_bias, None


library.differentiate(linear, _Linear.apply, _reference)

accumulate = library.primitive(
    "accumulate(Tensor total, Tensor gradient) -> Tensor",
    lambda device, total, gradient: total + gradient,
    torch.add,
    layout=torch.Tag.needs_exact_strides,
)
