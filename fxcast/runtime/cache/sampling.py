"""A few values of each weight, by which a write that changes no version is seen."""

import ctypes
import functools
import itertools
import math
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fxcast.torch_internals import memory, modes

Sample: TypeAlias = "array[int] | Tensor"

_SAMPLE_SIZE = 64
_WIDEST_UNSEEN_BLOCK = 1 / 20
"""Of a weight's columns."""


def is_on_host(weight: Tensor) -> bool:
    return weight.is_cpu


@functools.lru_cache(maxsize=4096)
def _step(count: int, columns: int) -> int:
    """Any step spreads a sample over the rows. Most would crowd it into a few columns."""

    def widest_unseen(step: int) -> int:
        seen = sorted(index % columns for index in range(0, count, step))
        return max(b - a - 1 for a, b in itertools.pairwise([-1, *seen, columns]))

    sizes = itertools.count(_SAMPLE_SIZE)
    steps = (count // size - less for size in sizes for less in range(min(4, count // size)))
    # A common factor would keep it to some of the positions in a convolution's kernel.
    coprime = (step for step in steps if math.gcd(step, count) == 1)
    return next(x for x in coprime if widest_unseen(x) <= _WIDEST_UNSEEN_BLOCK * columns)


def _step_of(weight: Tensor) -> int:
    if weight.numel() <= 2 * _SAMPLE_SIZE:
        return 1
    strides = zip(weight.stride(), weight.shape, strict=True)
    return _step(weight.numel(), max(stride for stride, size in strides if size > 1))


class Probe:
    """A view of the bits of `_SAMPLE_SIZE` values or a few more, spread over rows and columns.

    It does not own its memory, or `model.cpu()` would free nothing. Read it only after checking
    the weight's layout. On the host it is a memoryview, which is read faster than any op starts.
    """

    __slots__ = ("bits", "start", "step")

    def __init__(self, weight: Tensor, through: int = 0) -> None:
        """`through` is the offset of a value that it must include."""
        self.step = _step_of(weight)
        self.start = through % self.step
        self.bits: Any = _bits_of(weight)[self.start :: self.step]

    def sample(self) -> Sample:
        is_tensor = isinstance(self.bits, Tensor)
        return self.bits.clone() if is_tensor else array("i", self.bits.tobytes())


def _bits_of(weight: Tensor) -> memoryview | Tensor:
    if not is_on_host(weight):
        bits = torch.empty(0, dtype=torch.int32, device=weight.device)
        return bits.set_(memory.borrow_memory(weight), 0, (weight.numel(),), (1,))
    if not weight.numel():
        return memoryview(b"")
    data = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    return memoryview(data).cast("B").cast("i")


def offset_of_large_value(grad: Tensor, strides: Sequence[int]) -> int | None:
    """Under `strides`, or None if all are zero. One `argmax` would take as long as many casts."""
    with modes.without_dispatch_modes():
        # The added dimension leaves the last round, too, one to reduce.
        offset, part = 0, grad.detach().unsqueeze(-1)
        for stride in strides:
            norms = torch.linalg.vector_norm(part, dim=tuple(range(1, part.dim())))
            if not norms.any():
                return None
            index = int(norms.argmax())
            offset, part = offset + index * stride, part[index]
        return offset


def changed(group: list[tuple[int, Tensor, Tensor]]) -> list[int]:
    """The indices whose probe differs from its sample. If none does, this waits only once."""
    _, probes, samples = zip(*group, strict=True)
    if torch.equal(torch.cat(probes), torch.cat(samples)):
        return []
    return [index for index, now, sample in group if not torch.equal(now, sample)]
