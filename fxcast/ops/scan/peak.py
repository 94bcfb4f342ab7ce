"""`fxcast::peak`: the largest magnitude in a tensor, from which a gradient's scale follows.

In a step it is an op of its own, because a generated kernel may then take one for each row of the
batch, which keeps the rows independent. It may not do that for a maximum that the model asks for.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fxcast.ops import library

_tracers: list[None] = []  # Not local to a thread, because autograd has threads of its own.


def plain(tensor: Tensor) -> Tensor:
    return tensor.abs().amax().float()


op = library.primitive(
    "peak(Tensor tensor) -> Tensor",
    lambda device, tensor: plain(tensor),
    lambda tensor: tensor.new_empty((), dtype=torch.float32),
)


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    _tracers.append(None)
    try:
        yield
    finally:
        _tracers.pop()


def is_kept_whole() -> bool:
    return not torch.compiler.is_dynamo_compiling() and bool(_tracers)
