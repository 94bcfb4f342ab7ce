"""What sets one kind of recurrent cell apart from another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Tensors = Sequence[Tensor]


class Cell(NamedTuple):
    name: str
    """That of torch's function for a whole sequence, and of fxcast's op."""
    step: Callable[[Tensor, Tensor, Tensors], list[Tensor]]
    """The next state, from the input's product, the hidden state's product and the last state."""
    gates: int
    saves: int
    """The values that a step on the CPU keeps for each unit: `kSaved` in cells.h."""
    has_cell_state: bool = False
    keeps_apart: bool = False
    """Whether the last gate reads the two products apart, and not only their sum."""

    @property
    def sums(self) -> int:
        """The values that a step reads for each unit."""
        return self.gates + self.keeps_apart

    def weight_gates(self, projects: bool = False) -> list[int]:
        """How many gates each of one direction's weights has."""
        return [self.gates, self.gates, *[1] * projects]

    def state_shapes(self, weight_hh: Tensor, *leading: int) -> list[tuple[int, ...]]:
        rows, output_size = weight_hh.shape
        sizes = (output_size, rows // self.gates) if self.has_cell_state else (output_size,)
        return [(*leading, size) for size in sizes]

    def zero_state(self, weight_hh: Tensor, *leading: int) -> list[Tensor]:
        return [weight_hh.new_zeros(shape) for shape in self.state_shapes(weight_hh, *leading)]

    def as_state(self, parts: Sequence[Any]) -> Any:
        """As torch passes a state: a pair, or one tensor."""
        return (parts[0], parts[1]) if self.has_cell_state else parts[0]


def split_gates(gates: Tensor, count: int) -> list[Tensor]:
    # By index, because FX traces a step too and cannot iterate over a proxy.
    parts = gates.chunk(count, -1)
    return [parts[index] for index in range(count)]
