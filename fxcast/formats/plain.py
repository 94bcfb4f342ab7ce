"""What every format of a half copy can do, as the plain one does it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

Key = tuple[Any, ...]
"""A format's name and fields, as graphs and the weight cache hold it."""
Spans = tuple[tuple[int, int], tuple[int, int]]
"""The rows and the columns of a block of a matrix, each from and to."""


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """A copy with the shape and the strides of its weight."""

    name: ClassVar[str] = "plain"
    transposing: ClassVar[tuple[int, ...]] = (1, 0)
    """The permutation that transposes a matrix in this format."""

    @property
    def key(self) -> Key:
        return (self.name, *dataclasses.astuple(self))

    @property
    def is_private(self) -> bool:
        """Whether only a kernel that asked for this very format can read it, and only whole."""
        return False

    @staticmethod
    def serves(weight: Tensor) -> bool:
        """Whether the kernels on the weight's device read this format."""
        return True

    def suits(self, shape: Sequence[int], blocks: Iterable[Spans]) -> bool:
        """Whether it pays for a weight of `shape`, and `window` can give each of `blocks`."""
        return True

    def of_transpose(self) -> "WeightFormat":
        """The format in which the transposed weight has the same memory."""
        return self

    def pack(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Copies of detached weights. They are plain if the weights do not fit the format."""
        return [weight.to(dtype) for weight in weights]

    def window(self, copy: Tensor, spans: Spans) -> Tensor:
        return copy[slice(*spans[0]), slice(*spans[1])]

    @staticmethod
    def shapes(rows: int, columns: int, gates: int) -> Sequence[tuple[int, ...]]:
        """The shapes that a copy of a matrix can have."""
        return [(rows, columns)]

    @staticmethod
    def unpack(copy: Tensor, shape: Sequence[int], gates: int) -> Tensor:
        return copy
