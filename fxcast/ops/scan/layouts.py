"""A step is traced for dense operands, and gets them so whatever the strides of the scan's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.kernels.scan.inputs import stacked
from fxcast.torch_internals import fakes


def grouped(
    states: int, rows: int, arguments: Sequence[Any]
) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """A step's arguments as states, rows and constants."""
    return arguments[:states], arguments[states : states + rows], arguments[states + rows :]


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory. Those that broadcast keep their place."""
    strides = [fakes.size_hint(stride) for stride in tensor.stride()]
    placed = [
        d for d, stride in enumerate(strides) if stride and fakes.size_hint(tensor.size(d)) > 1
    ]
    moved = dict(zip(placed, sorted(placed, key=lambda d: -strides[d]), strict=True))
    return tuple(moved.get(d, d) for d in range(tensor.dim()))


@functools.cache
def inverse(order: tuple[int, ...]) -> tuple[int, ...] | None:
    """None for the usual order."""
    places = tuple(sorted(range(len(order)), key=order.__getitem__))
    return None if places == tuple(range(len(order))) else places


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """`tensor` itself if it is dense in that order, and else a copy that is."""
    if (places := inverse(order)) is None:
        return tensor.contiguous()
    permuted = tensor.permute(order)
    dense = permuted.contiguous()
    return tensor if dense is permuted else dense.permute(places)


class Layout(NamedTuple):
    """Of one of a step's arguments. With no dtype it is an integer, which is its one size."""

    sizes: tuple[int | str, ...]
    """One that changes from call to call is a name."""
    order: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None

    @classmethod
    def of(cls, traced: Any) -> "Layout":
        if not isinstance(traced, Tensor):
            return cls((_named(traced),))
        return cls(tuple(map(_named, traced.shape)), order_of(traced), traced.dtype, traced.device)

    def describes(self, argument: Any, is_stacked: bool) -> bool:
        """As far as sizes that are plain numbers show."""
        if not isinstance(argument, Tensor):
            return self.dtype is None
        shape = argument.shape[is_stacked:]
        return (argument.dtype, len(shape)) == (self.dtype, len(self.sizes)) and all(
            size == given
            for size, given in zip(self.sizes, shape, strict=True)
            if isinstance(size, int) and isinstance(given, int)
        )

    def stacked(self, length: str) -> "Layout":
        return self._replace(sizes=(length, *self.sizes), order=stacked(self.order))

    def conform(self, argument: Any) -> Any:
        return in_order(argument, self.order) if self.dtype else argument

    def conform_rows(self, rows: Tensor) -> Tensor:
        return in_order(rows, stacked(self.order))

    def empty(self, named: Mapping[str, Any]) -> Any:
        sizes: list[Any] = [named[size] if isinstance(size, str) else size for size in self.sizes]
        if self.dtype is None:
            return sizes[0]
        return torch.empty_permuted(sizes, self.order, dtype=self.dtype, device=self.device)


def _named(size: int | torch.SymInt) -> int | str:
    text = str(size)
    return int(text) if text.isdigit() else text
