"""A single step on CUDA as two products and pointwise ops, which Inductor fuses into one kernel.

That kernel also takes in its neighbours, such as the rounding of the next step's operands.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.cells.layer import Layer, layer_by_layer
from fxcast.kernels.cuda.layer import product
from fxcast.ops import recurrent
from fxcast.torch_internals import dispatcher, regions


class _Product(torch.autograd.Function):
    """`input @ rounded.T` in float32, with the gradient of `rounded` going to `weight`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, rounded: Tensor) -> Tensor:
        input = input.to(rounded.dtype)
        ctx.save_for_backward(input, rounded)
        return product(input, rounded.t())

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, rounded), (needs_input, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(rounded.dtype)
        grad_input = product(grad, rounded) if needs_input else None
        return grad_input, product(grad.t(), input) if needs_weight else None, None


def _one_direction(layer: Layer, rounded: Sequence[Tensor], direction: int) -> list[Tensor]:
    def multiply(input: Tensor, index: int) -> Tensor:
        place = direction * (2 + layer.projects) + index
        result = _Product.apply(input, layer.weights[place], rounded[place])
        return (
            result + layer.biases[2 * direction + index] if layer.biases and index < 2 else result
        )

    state = [part[direction] for part in layer.state]
    from_input, from_hidden = multiply(layer.input.squeeze(0), 0), multiply(state[0], 1)
    hidden, *cell = layer.cell.step(from_input, from_hidden, [part.float() for part in state])
    return [multiply(hidden, 2) if layer.projects else hidden, *cell]


def _open(stack: Layer, rounded: Sequence[Tensor], dropout: float) -> list[Tensor]:
    def run(layer: Layer, index: int) -> list[Tensor]:
        own = stack.share(rounded, index)
        parts = zip(*(_one_direction(layer, own, d) for d in range(layer.directions)), strict=True)
        hidden, *cell = (torch.stack(part).to(layer.state[0].dtype) for part in parts)
        return [torch.cat(hidden.split(1), -1), hidden, *cell]

    return layer_by_layer(stack, run, dropout)


def opened(op: str, *args: Any) -> Any:
    """The call of a recurrent op whose input has one step."""
    if dispatcher.in_function_transform():  # `_Product` has no rules for `torch.func`.
        return recurrent.run_call(op, *args)
    return recurrent.run_call(op, *args, run=_open)
