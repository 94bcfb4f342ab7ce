"""A few values of each weight, by which a write that changes no version is seen."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from fxcast.torch_internals import memory

_SAMPLE_SIZE = 64
_GOLDEN_SECTION = 0.382


def is_on_host(weight: Tensor) -> bool:
    return weight.is_cpu


def probe(weight: Tensor) -> Any:
    """A view of the bits of about `_SAMPLE_SIZE` values, spread over rows and columns.

    It does not own its memory, or `model.cpu()` would free nothing. Read it only after checking
    the weight's layout. On the host it is a memoryview, which is read faster than any op starts.
    """
    count = weight.numel()
    step = 1
    if count > 2 * _SAMPLE_SIZE:
        strides = zip(weight.stride(), weight.shape, strict=True)
        columns = max(stride for stride, size in strides if size > 1)
        rows = count // columns
        sideways = min(_GOLDEN_SECTION * columns, count / (_SAMPLE_SIZE - 1.5))
        step = rows // _SAMPLE_SIZE * columns + int(sideways)
        while math.gcd(step, count) != 1:
            step += 1
    if is_on_host(weight):
        data = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
        return memoryview(data).cast("B").cast("i")[::step] if count else memoryview(b"")
    bits = torch.empty(0, dtype=torch.int32, device=weight.device)
    return bits.set_(memory.borrow_memory(weight), 0, (-(-count // step),), (step,))


def changed(group: list[tuple[int, Tensor, Tensor]]) -> list[int]:
    """The indices whose probe differs from its sample. If none does, this waits only once."""
    _, probes, samples = zip(*group, strict=True)
    if torch.equal(torch.cat(probes), torch.cat(samples)):
        return []
    return [index for index, now, sample in group if not torch.equal(now, sample)]
