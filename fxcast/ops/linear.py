"""`fxcast::linear`: half weights at full speed on a CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.formats import is_plain, transposed
from fxcast.kernels.cpu import direct
from fxcast.kernels.reference import linear as reference
from fxcast.kernels.reference import rounded_value, wide_dtype, widen
from fxcast.ops import dispatch, library
from fxcast.ops.checks import check_operands, check_rounded, check_shape
from fxcast.torch_internals import dispatcher, regions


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


def rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    # Vectorized Jacobians have no rule for `flatten`.
    *leading, width = tensor.shape
    return tensor.reshape(math.prod(leading), width)


def _matmul(
    device: str, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    result = _allocate(left, right, bias, dtype)
    dispatch.run("linear", "matmul", device, dtype, rows(left), right, bias, rows(result))
    return result


matmul = library.primitive(
    "matmul(Tensor left, Tensor right, Tensor? bias, ScalarType dtype) -> Tensor",
    _matmul,
    _allocate,
    _check_product,
)


def _matmul_into(left: Tensor, right: Tensor, bias: Tensor | None = None, *, out: Tensor) -> None:
    if not dispatcher.needs_dispatcher():
        if not library.serves(direct.matmul, left, right, bias, out):
            dispatch.run("linear", "matmul", "cpu", out.dtype, rows(left), right, bias, rows(out))
    elif is_plain(right):
        out.copy_(matmul(left, right, bias, out.dtype))
    else:
        # Only `linear` takes other formats. Of its weight it reads just the shape.
        weight = right.new_empty(()).expand(out.shape[-1], left.shape[-1])
        out.copy_(linear(left, weight, bias, transposed(right)))


library.prechecked.matmul_into = _matmul_into


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor) -> None:
    _check_shapes(input, weight.t(), bias)
    check_rounded("linear", rounded, weight.shape)
    check_operands("linear", input, rounded, bias)


def _run(
    device: str, input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor
) -> Tensor:
    result, right = _fake(input, weight, bias, rounded), transposed(rounded)
    dispatch.run("linear", "matmul", device, input.dtype, rows(input), right, bias, rows(result))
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


def save_operands(ctx: Any, input: Tensor, weight: Tensor, rounded: Tensor) -> None:
    """For `gradients`, in a function whose first two arguments take an input's and a weight's."""
    needs_input, needs_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(
        input if needs_weight else None, *((weight, rounded) if needs_input else (None, None))
    )
    ctx.weight_dtype = weight.dtype
    ctx.is_transposed = weight.stride(0) == 1 and weight.stride(1) != 1


def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Of the input, in the dtype of `grad`, and of the weight."""
    input, weight, rounded = ctx.saved_tensors
    grad_input = None if weight is None else linear(grad, weight.t(), None, transposed(rounded))
    if input is None:
        return grad_input, None
    if torch.is_grad_enabled():
        return grad_input, F.linear(widen(rows(grad)).t(), widen(rows(input)).t())
    if ctx.is_transposed:
        # In the weight's own layout, the gradient is accumulated without a copy.
        return grad_input, matmul(rows(input).t(), rows(grad), None, ctx.weight_dtype).t()
    return grad_input, matmul(rows(grad).t(), rows(input), None, ctx.weight_dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, rounded: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        save_operands(ctx, input, weight, rounded)
        with dispatcher.below_autograd():
            return linear(input, weight, bias, rounded)

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        needs_bias = ctx.needs_input_grad[2]
        grad_bias = rows(grad).sum(0, dtype=wide_dtype(grad)) if needs_bias else None
        return *gradients(ctx, grad), grad_bias, None


library.differentiate(linear, _Linear.apply, _reference)

accumulate = library.primitive(
    "accumulate(Tensor total, Tensor gradient) -> Tensor",
    lambda device, total, gradient: total + gradient,
    torch.add,
    layout=torch.Tag.needs_exact_strides,
)
