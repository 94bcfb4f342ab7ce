"""Where a kernel's inputs come from: the step's arguments, and tensors made for the call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.kernels.scan import values
from fxcast.kernels.scan.values import Kind, Value, Varying


class Traced(NamedTuple):
    """All that is kept of a fake tensor."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    """Of its dimensions, from the outermost in memory."""


@functools.cache
def stacked(order: tuple[int, ...]) -> tuple[int, ...]:
    """With a dimension for the steps before the others."""
    return 0, *(dim + 1 for dim in order)


class Draw(NamedTuple):
    """Random numbers that depend on nothing but a shape, and so are drawn before the loop."""

    fill: Callable[[Tensor], Tensor]
    like: Traced

    def _empty(self, steps: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        shape, _, order = self.like
        return torch.empty_permuted((steps, *shape), stacked(order), dtype=dtype, device=device)

    def make(self, device: torch.device, steps: int) -> Tensor:
        return self.fill(self._empty(steps, self.like.dtype, device))

    def join(self, steps: Sequence[Tensor]) -> Tensor:
        """In the traced order of dimensions, in which a kernel reads them."""
        return torch.cat([*steps], out=self._empty(len(steps), steps[0].dtype, steps[0].device))


Source = int | Callable[[Tensor], Tensor]
"""A place among the arguments and then the draws, or what makes a tensor on another's device."""


def _count_to(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.float32, device=like.device)


class Inputs:
    def __init__(self, arguments: int, keeps_draws: bool) -> None:
        """With `keeps_draws`, random numbers must be those that eager mode would draw."""
        self.sources, self.orders = dict[Value, Source](), dict[Value, Sequence[int]]()
        self.draws, self.keeps_draws, self._arguments = list[Draw](), keeps_draws, arguments

    def add(self, traced: Traced, source: Source) -> Value:
        is_exact = not values.is_integer(traced.dtype)
        value = Value(Kind.INPUT, traced.shape, traced.dtype, is_exact=is_exact)
        self.sources[value], self.orders[value] = source, traced.order
        return value

    def scalar(self, number: Any) -> Value:
        """A number that follows the sizes is an input, so that one program serves them all."""
        if isinstance(number, Value):
            return number
        literal = values.number(number)
        make = functools.partial(Tensor.new_full, size=(), fill_value=number, dtype=torch.float32)
        if not isinstance(number, Varying):
            return literal
        given = self.add(Traced((), torch.float32, ()), make)
        return values.retyped(given, literal.dtype, literal.is_exact)

    def positions(self, size: int) -> Value:
        traced = Traced((size,), torch.float32, (0,))
        return values.retyped(self.add(traced, functools.partial(_count_to, size)), torch.int64)

    def draw(
        self, fill: Callable[[Tensor], Tensor], like: Traced, dtype: torch.dtype | None = None
    ) -> Value:
        """`fill` is given an empty tensor with a first dimension for the steps."""
        self.draws.append(Draw(fill, like))
        place = self._arguments + len(self.draws) - 1
        return self.add(like._replace(dtype=dtype or like.dtype), place)
