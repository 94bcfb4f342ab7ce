"""The arguments of the ops for one step and for a whole sequence, by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxcast.cells import CELLS
from fxcast.cells.cell import Cell

STEPS = {f"{kind}_cell": cell for kind, cell in CELLS.items()}
CELL_OF = CELLS | STEPS
"""By the name of an op, which is the same in torch and in fxcast."""

_STEP = {
    "input": "Tensor",
    **dict.fromkeys(("state", "weights", "biases", "rounded"), "Tensor[]"),
}
_SEQUENCE = {"input": "Tensor", "batch_sizes": "Tensor?", **_STEP, "layers": "int"}
_SEQUENCE |= {"dropout": "float", "train": "bool", "bidirectional": "bool", "batch_first": "bool"}


def _parameters(op: str) -> dict[str, str]:
    return _STEP if op in STEPS else _SEQUENCE


def schema(op: str) -> str:
    parameters = ", ".join(f"{type} {name}" for name, type in _parameters(op).items())
    results = (op not in STEPS) + 1 + CELL_OF[op].has_cell_state
    return f"{op}({parameters}) -> ({', '.join(['Tensor'] * results)})"


def position(op: str, parameter: str) -> int:
    return list(_parameters(op)).index(parameter)


class Call(NamedTuple):
    """The values are tensors when the op runs, and nodes in a graph."""

    op: str
    input: Any
    state: Any
    """Empty for zeros. Results have its dtype, whatever that of `input` and `rounded`."""
    weights: Any
    biases: Any
    rounded: Any
    batch_sizes: Any = None
    layers: Any = 1
    dropout: Any = 0.0
    train: Any = False
    bidirectional: Any = False
    batch_first: Any = False

    @classmethod
    def of(cls, op: str, args: Sequence[Any]) -> "Call":
        return cls(op, **dict(zip(_parameters(op), args, strict=True)))

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in _parameters(self.op))

    @property
    def cell(self) -> Cell:
        return CELL_OF[self.op]

    @property
    def is_step(self) -> bool:
        return self.op in STEPS

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    def over(self, steps: Any) -> "Call":
        """The sequence op that calls this single step on each of `steps`, from the same state."""
        is_known = isinstance(self.state, list)
        state = [part.unsqueeze(0) for part in self.state] if is_known else self.state
        return self._replace(op=self.cell.name, input=steps, state=state)

    def steps_first(self) -> Tensor:
        """The input as `[steps, batch, input_size]`, unless it is packed."""
        input = self.input
        if self.is_step:
            return input[(None,) * (3 - input.dim())]
        if self.batch_sizes is None and input.dim() == 2:
            return input.unsqueeze(1)
        return input.transpose(0, 1) if self.batch_first and input.dim() == 3 else input


def split_parameters(
    parameters: Sequence[Any], has_biases: bool, layers: int, bidirectional: bool
) -> tuple[list[Any], list[Any]]:
    """The weights and the biases in the flat list that `torch.lstm` and its kin take."""
    group = len(parameters) // (layers * (2 if bidirectional else 1))
    weights, biases = [], []
    for index, parameter in enumerate(parameters):
        if has_biases and index % group in (2, 3):
            biases.append(parameter)
        else:
            weights.append(parameter)
    return weights, biases
