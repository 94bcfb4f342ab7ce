"""Scale gradients on their way into float16, and unscale them on their way out.

Forward goes into a half region at `enter` and out of it at `leave`. So backward meets `leave`
first, which measures the gradient, picks a power of two, and sends its inverse to each `enter` as
the gradient of an empty token. The scale is an ordinary value of the backward graph: it is kept
nowhere, and nothing waits for the device.

Where no gradient is recorded, each function returns the half value that it was given.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.node import map_aggregate
from torch.nn import Parameter

from fxcast import formats
from fxcast.errors import warn
from fxcast.kernels.cuda.layer import product
from fxcast.ops import linear
from fxcast.ops.scan import peak as step_peak
from fxcast.runtime.casts import HALF_DTYPES, is_plain, is_understood, records_gradient, traceable
from fxcast.runtime.half import is_emulated, prefers_kernel
from fxcast.torch_internals import aten, regions, subclasses

# Float16 ends just below 2**16. The spare bit is for rounding, and for a value that is used twice.
_TOP_EXPONENT = 15
_MOST_EXPONENT = 126
# More than an input, a weight and a bias is a recurrent stack, which would pay a launch for each.
_MOST_FUSED_GRADIENTS = 3


def peak(tensor: Tensor, dims: Sequence[int] = ()) -> Tensor:
    """The largest magnitude in float32, over `dims` or else all. That of no elements is 0."""
    has_elements = guard_or_false(tensor.numel() > 0)
    if has_elements and not dims and step_peak.is_kept_whole():
        return step_peak.op(tensor)
    magnitudes = tensor.abs()
    if not has_elements:
        padding = [0, 0] * tensor.dim()
        for dim in dims or range(tensor.dim()):
            padding[-2 * dim - 1] = 1
        magnitudes = F.pad(magnitudes, padding)
    return subclasses.whole(magnitudes.amax(list(dims)).float())


def scale_for(peak: Tensor, gain: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The largest scale under which `gain` times `peak` fits float16, and its inverse.

    It comes from exponents alone, so a loss scale that is a power of two changes no bit.
    """
    exponent = torch.frexp(peak).exponent
    if gain is not None:
        exponent = exponent + torch.frexp(gain).exponent
    power = (_TOP_EXPONENT - exponent).clamp(-_MOST_EXPONENT, _MOST_EXPONENT).float()
    return power.exp2(), power.neg().exp2()


@functools.cache
def _warn_once_of_no_scale() -> None:
    warn(
        "A backward with create_graph=True cannot scale its float16 gradients, so those below "
        "about 6e-5 lose precision or become zero, in it and in each later backward through the "
        'same forward. Use dtype="bfloat16", or scale_gradients=False with a GradScaler.'
    )


def gives_way_to_second_derivative() -> bool:
    """Whether this backward is recorded, which an exit must leave to the ops' own, unscaled."""
    if torch.is_grad_enabled():
        _warn_once_of_no_scale()
    return torch.is_grad_enabled()


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        token = torch.zeros((), dtype=torch.float32, device=sources[0].device)
        # A kernel can still tell that a view belongs to a parameter.
        views = (isinstance(x, Parameter) and is_plain(x) for x in copies)
        return token, *(
            x.view_as(x) if is_view else x.detach()
            for x, is_view in zip(copies, views, strict=True)
        )

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, inverse: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        present = [grad for grad in grads if grad is not None]
        if inverse is None or not present:
            return None, *grads
        present = [grad.to(torch.promote_types(grad.dtype, torch.float32)) for grad in present]
        if len(present) > _MOST_FUSED_GRADIENTS:
            unscaled = iter(aten.multiply_all(present, inverse))
        else:
            unscaled = (grad * inverse for grad in present)
        return None, *(None if grad is None else next(unscaled) for grad in grads)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gain: Tensor, count: int, *values_and_tokens: Tensor) -> Any:
        values = values_and_tokens[:count]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gain)
        ctx.tokens, ctx.is_differentiated = len(values_and_tokens) - count, False
        return tuple(value.detach().float() for value in values)

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # A second derivative comes into the region through the tensors that its ops have saved,
        # with no scale, and is added to whatever comes through here in the same backward.
        ctx.is_differentiated |= gives_way_to_second_derivative()
        present = [grad for grad in grads if grad is not None]
        if ctx.is_differentiated or not present:
            return None, None, *grads, *[None] * ctx.tokens
        scale, inverse = scale_for(torch.stack(list(map(peak, present))).amax(), *ctx.saved_tensors)
        scaled = (None if grad is None else grad * scale for grad in grads)
        return None, None, *scaled, *[inverse] * ctx.tokens


class _LeaveLinear(torch.autograd.Function):
    """Stands in for a linear layer's own backward, with float32 on both sides and in every sum."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        _, weight, bias, rounded, input, ctx.scales_rows, result = operands
        ctx.set_materialize_grads(False)
        linear.save_operands(ctx, input, weight, rounded)
        ctx.bias_shape = None if bias is None else bias.shape
        return result.float()

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or gives_way_to_second_derivative():
            return *[None] * 6, grad
        multiply = linear.gradients if is_emulated(grad, torch.float16) else _scaled_gradients
        grad_bias = grad.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[2] else None
        return *multiply(ctx, grad), grad_bias, None, None, None, None


def _each_scaled(rows: Tensor) -> tuple[Tensor, Tensor]:
    """In float16, with a scale for each row; and the column of their inverses."""
    scale, inverse = scale_for(peak(rows, [1]).unsqueeze(1))
    return (rows * scale).half(), inverse


def _scaled_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """`linear.gradients` for a device that multiplies in half, and can give float32 sums."""
    input, weight, rounded = ctx.saved_tensors
    scale, inverse = scale_for(peak(grad))
    rows, grad_input, grad_weight = linear.rows(grad * scale).half(), None, None
    if rounded is not None:
        own, own_inverse = _each_scaled(linear.rows(grad)) if ctx.scales_rows else (rows, inverse)
        grad_input = product(own, formats.unpack(rounded, weight.shape)) * own_inverse
        grad_input = grad_input.view(*grad.shape[:-1], weight.shape[1])
    if input is not None:
        grad_weight = product(rows.t(), linear.rows(input)) * inverse
    return grad_input, grad_weight


def summed_product(grads: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of a linear layer's weight over any number of rows, summed in float32."""
    grads, inputs = linear.rows(grads).t(), linear.rows(inputs)
    if inputs.dtype not in HALF_DTYPES:
        inputs = inputs.to(grads.dtype)  # Under autocast, the product rounded its own input.
    if inputs.dtype not in HALF_DTYPES:
        return grads @ inputs
    if prefers_kernel(inputs):
        return linear.matmul(grads, inputs, None, torch.float32)
    if grads.dtype == inputs.dtype:
        return product(grads, inputs)
    scale, inverse = scale_for(peak(grads))
    return product((grads * scale).to(inputs.dtype), inputs) * inverse


def _enter(*args: Any) -> Any:
    return _Enter.apply(*args)


def _leave(*args: Any) -> Any:
    return _Leave.apply(*args)


def _leave_linear(*args: Any) -> Any:
    return _LeaveLinear.apply(*args)


@regions.at_trace_time
def _hide_from_dynamo() -> None:
    """It would trace each backward once, for the case with no second derivative."""
    torch.compiler.allow_in_graph([_enter, _leave, _leave_linear])


def _leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def _replaced(nested: Any, chosen: Sequence[bool], new: Sequence[Tensor]) -> Any:
    choices, replacements = iter(chosen), iter(new)
    return map_aggregate(nested, lambda old: next(replacements) if next(choices) else old)


def _select(values: Sequence[Any], test: Callable[[Any], bool]) -> list[bool]:
    chosen = [test(value) for value in values]
    if torch.compiler.is_dynamo_compiling():
        _hide_from_dynamo()
    return chosen


def is_scaled(value: Any) -> bool:
    """Whether `leave` takes charge of a result's gradient."""
    return (
        records_gradient(value)
        and value.dtype in (torch.float16, torch.float32)
        and is_understood(value)
    )


@traceable
def enter(sources: Sequence[Any], copies: Sequence[Any]) -> tuple[Any, ...]:
    """A token, and then `copies`. Their gradients go unscaled to `sources`."""
    chosen = _select(leaves := _leaves(sources), records_gradient)
    if not any(chosen):
        return None, *copies
    pairs = [pair for *pair, wanted in zip(leaves, _leaves(copies), chosen, strict=True) if wanted]
    token, *values = _enter([copy for _, copy in pairs], *(source for source, _ in pairs))
    return token, *_replaced(copies, chosen, values)


@traceable
def leave(result: Any, tokens: Sequence[Tensor | None], gain: Tensor | float | None) -> Any:
    """`result` in float32. Backward in its region multiplies a gradient by `gain` at most."""
    chosen = _select(leaves := _leaves(result), is_scaled)
    if gain is None or not any(chosen):
        return result
    values = [value for value, wanted in zip(leaves, chosen, strict=True) if wanted]
    if not isinstance(gain, Tensor):
        gain = torch.full((), gain, dtype=torch.float32, device=values[0].device)
    present = [token for token in tokens if token is not None]
    return _replaced(result, chosen, _leave(gain, len(values), *values, *present))


@traceable
def leave_linear(
    result: Any,
    sources: Sequence[Any],
    input: Tensor,
    rounded: Tensor,
    is_transposed: bool,
    scales_rows: bool = False,
) -> Any:
    """`result` in float32. Its gradients go to `sources`: the input, the weight and the bias.

    With `scales_rows`, each row of the input's gradient is as accurate as the largest.
    """
    if not all(_select([result], is_scaled)) or result.dtype != torch.float16:
        return result
    source, weight, bias = sources
    if not is_transposed:
        weight, rounded = weight.t(), formats.transposed(rounded)
    return _leave_linear(
        source, weight, bias, rounded.detach(), input.detach(), scales_rows, result
    )
