"""In a compiled step on a CPU, a small convolution is a matrix product over windows.

oneDNN spends some 200 us on Skylake before it multiplies anything, and a scan would pay that at
each step. These are decompositions, which decline all other convolutions.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.torch_internals import fakes

_MOST_MULTIPLICATIONS = 1 << 20

Sizes = Sequence[int]


def _is_small(input: Tensor, weight: Tensor, *options: Any) -> bool:
    stride, padding, dilation, is_transposed, _, groups = options
    kernel = weight.shape[2:]
    work = fakes.size_hint(input.numel() * weight.shape[0] * math.prod(kernel))
    return (
        work <= _MOST_MULTIPLICATIONS
        and input.dtype in (torch.float32, torch.float64)
        and {*stride, *dilation, groups, not is_transposed} == {1}
        and len(padding) == len(kernel)
        and all(isinstance(k, int) and p < k for p, k in zip(padding, kernel, strict=True))
        # Or torch's result would have other strides than this one.
        and input.is_contiguous()
        and weight.is_contiguous()
    )


def _windows(input: Tensor, kernel: Sizes, padding: Sizes) -> Tensor:
    """As `[batch, channels * kernel, *positions]`."""
    windows = F.pad(input, [side for size in reversed(padding) for side in (size, size)])
    positions = range(2, input.dim())
    for dim, size in zip(positions, kernel, strict=True):
        windows = windows.unfold(dim, size, 1)
    return windows.permute(0, 1, *range(input.dim(), windows.dim()), *positions).flatten(
        1, len(kernel) + 1
    )


def _convolve(input: Tensor, weight: Tensor, padding: Sizes) -> Tensor:
    windows = _windows(input, weight.shape[2:], padding)
    result = weight.flatten(1) @ windows.transpose(0, 1).flatten(1)
    return result.unflatten(1, (input.shape[0], *windows.shape[2:])).transpose(0, 1).contiguous()


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if not _is_small(input, weight, *options):
        return NotImplemented
    result = _convolve(input, weight, options[1])
    return result if bias is None else result + bias.view(-1, *[1] * (input.dim() - 2))


def _backward(grad: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> Any:
    *options, (of_input, of_weight, of_bias) = rest
    if not (_is_small(input, weight, *options) and grad.is_contiguous()):
        return NotImplemented
    kernel, padding, positions = weight.shape[2:], options[1], list(range(2, input.dim()))
    others = [size - 1 - side for size, side in zip(kernel, padding, strict=True)]
    grads, windows = (
        x.transpose(0, 1).flatten(1) for x in (grad, _windows(input, kernel, padding))
    )
    return (
        _convolve(grad, weight.transpose(0, 1).flip(positions), others) if of_input else None,
        (grads @ windows.t()).view(weight.shape) if of_weight else None,
        grad.sum([0, *positions]) if of_bias else None,
    )


DECOMPOSITIONS = {
    torch.ops.aten.convolution.default: _forward,
    torch.ops.aten.convolution_backward.default: _backward,
}
