"""A few values of each weight, by which a write that changes no version is seen."""

import ctypes
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fxcast.torch_internals import memory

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


def probe(weight: Tensor, start: int = 0) -> Any:
    """A view of the bits of `_SAMPLE_SIZE` values or a few more, spread over rows and columns.

    It does not own its memory, or `model.cpu()` would free nothing. Read it only after checking
    the weight's layout. On the host it is a memoryview, which is read faster than any op starts.
    """
    count, step = weight.numel(), _step_of(weight)
    if is_on_host(weight):
        data = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
        return memoryview(data).cast("B").cast("i")[start::step] if count else memoryview(b"")
    bits = torch.empty(0, dtype=torch.int32, device=weight.device)
    return bits.set_(memory.borrow_memory(weight), start, (-((start - count) // step),), (step,))


def start_for_step(weight: Tensor, grad: Tensor) -> int:
    """Where a probe starts that has a value which a step along `grad` moves far."""
    if (step := _step_of(weight)) == 1:
        return 0
    offset, part = 0, grad.detach()
    # `argmax` over all of it would take longer than many casts.
    for stride in weight.stride():
        sizes = torch.linalg.vector_norm(part.unsqueeze(-1), dim=tuple(range(1, part.dim() + 1)))
        index = int(sizes.argmax())
        offset, part = offset + index * stride, part[index]
    return offset % step


def changed(group: list[tuple[int, Tensor, Tensor]]) -> list[int]:
    """The indices whose probe differs from its sample. If none does, this waits only once."""
    _, probes, samples = zip(*group, strict=True)
    if torch.equal(torch.cat(probes), torch.cat(samples)):
        return []
    return [index for index, now, sample in group if not torch.equal(now, sample)]
