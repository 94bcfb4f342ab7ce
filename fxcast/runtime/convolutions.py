"""A convolution's backward in float16, with a scale for each of its sums.

One scale would have to leave room for the weight's sum over every position, and the input's
gradient would underflow for it. torch gives that sum in half, so both its factors are made to fit.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.runtime import scales
from fxcast.runtime.casts import traceable
from fxcast.runtime.half import emulated
from fxcast.torch_internals import regions

# Smaller inputs would leave more room to the gradient, and lose their own small values.
_MEAN_INPUT_EXPONENT = -4


def _others(tensor: Tensor, dim: int) -> list[int]:
    return [other for other in range(tensor.dim()) if other != dim]


def _largest_sum(tensor: Tensor, dim: int) -> Tensor:
    return scales.peak(tensor.abs().sum(_others(tensor, dim), dtype=torch.float32))


def _backward(grad: Tensor, input: Tensor, weight: Tensor, options: Any, wanted: int) -> Tensor:
    operands = emulated([grad.half(), input, weight])
    mask = [index == wanted for index in range(3)]
    return torch.ops.aten.convolution_backward(*operands, None, *options, mask)[wanted].half()


def _input_gradient(grad: Tensor, input: Tensor, weight: Tensor, options: Any) -> Tensor:
    is_transposed = options[3]
    gain = _largest_sum(weight, 0 if is_transposed else 1).clamp(min=1)
    scale, inverse = scales.scale_for(scales.peak(grad), gain)
    return _backward(grad * scale, input, weight, options, 0).float() * inverse


def _weight_gradient(grad: Tensor, input: Tensor, weight: Tensor, options: Any) -> Tensor:
    """Each output channel has a scale of its own, since no sum mixes two."""
    is_transposed, groups = options[3], options[-1]
    total = _largest_sum(input, 1)
    mean = total * input.shape[1] / torch.sym_max(input.numel(), 1)
    shrink = (_MEAN_INPUT_EXPONENT - torch.frexp(mean).exponent).clamp(max=0).float().exp2()
    peaks = scales.peak(grad, _others(grad, 1))
    scale, inverse = scales.scale_for(peaks, (total * shrink).clamp(min=1))
    spatial = [1] * (grad.dim() - 2)
    found = _backward(grad * scale.view(-1, *spatial), (input * shrink).half(), weight, options, 1)
    if is_transposed:
        inverse = inverse.view(groups, 1, -1).expand(-1, weight.shape[0] // groups, -1)
    return found.float() * (inverse / shrink).reshape(weight.shape[0], -1, *spatial)


class _LeaveConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        *_, input, weight, ctx.options, result = operands
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight)
        return result.float()

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or scales.gives_way_to_second_derivative():
            return *[None] * 6, grad
        input, weight = ctx.saved_tensors
        shape, (needs_input, needs_weight, needs_bias) = input.shape, ctx.needs_input_grad[:3]
        if input.dim() < weight.dim():
            grad, input = grad[None], input[None]
        operands = grad, input, weight, ctx.options
        return (
            _input_gradient(*operands).reshape(shape) if needs_input else None,
            _weight_gradient(*operands) if needs_weight else None,
            grad.sum(_others(grad, 1)) if needs_bias else None,
            *[None] * 4,
        )


def _leave_convolution(*args: Any) -> Any:
    return _LeaveConvolution.apply(*args)


@regions.at_trace_time
def _hide_from_dynamo() -> None:
    torch.compiler.allow_in_graph(_leave_convolution)


@traceable
def leave_convolution(
    result: Any, sources: Sequence[Any], input: Tensor, weight: Tensor, options: Sequence[Any]
) -> Any:
    """`result` in float32. Its gradients go to `sources`: the input, the weight and the bias.

    `options` are those of `torch.convolution`, with a number allowed for a list.
    """
    if not scales.is_scaled(result) or result.dtype != torch.float16:
        return result
    if torch.compiler.is_dynamo_compiling():
        _hide_from_dynamo()

    def for_each_dim(option: Any) -> list[int]:
        items = list(option) if isinstance(option, tuple | list) else [option]
        return items * (weight.dim() - 2) if len(items) == 1 else items

    stride, padding, dilation, is_transposed, output_padding, groups = options
    sizes = [for_each_dim(option) for option in (stride, padding, dilation)]
    options = (*sizes, is_transposed, for_each_dim(output_padding), groups)
    return _leave_convolution(*sources, input.detach(), weight.detach(), options, result)
