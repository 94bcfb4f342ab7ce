"""The schema of the scan, its checks, and its fake."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.ops import library
from fxcast.ops.scan.layouts import Layout
from fxcast.ops.scan.registry import step_of
from fxcast.torch_internals import dispatcher, fakes

_PARAMETERS = (
    "str step, SymInt length, Tensor[] states, Tensor[] rows, Tensor[] constants, SymInt[] sizes"
)


class Call(NamedTuple):
    key: str
    length: int
    states: Sequence[Tensor]
    rows: Sequence[Tensor]
    constants: Sequence[Any]
    """The tensors, and then the sizes."""

    @classmethod
    def of(cls, args: Sequence[Any]) -> "Call":
        key, length, states, rows, tensors, sizes, *_ = args
        return cls(key, length, states, rows, [*tensors, *sizes])

    @property
    def arguments(self) -> list[Any]:
        """In the order of the step's."""
        return [*self.states, *self.rows, *self.constants]


def _check(*args: Any) -> None:
    given = Call.of(args)
    fakes.assume(given.length >= 1, lambda: f"scan: length must be at least 1, got {given.length}")
    for rows in given.rows:
        is_whole = rows.dim() > 0 and rows.shape[0] == given.length
        fakes.assume(is_whole, lambda: f"scan: each of rows must have {given.length} rows")
    layouts, first_row = step_of(given.key).layouts, len(given.states)
    if len(given.arguments) != len(layouts):
        raise RuntimeError(
            f"scan: the step takes {len(layouts)} arguments, got {len(given.arguments)}"
        )
    for index, (layout, argument) in enumerate(zip(layouts, given.arguments, strict=True)):
        if not layout.describes(argument, is_stacked=0 <= index - first_row < len(given.rows)):
            got = f"{argument.dtype} {argument.shape}" if isinstance(argument, Tensor) else argument
            wanted = f"{layout.dtype or 'a size'} {list(layout.sizes)}"
            raise RuntimeError(f"scan: the step takes {wanted} as argument {index}, got {got}")


def _run(device: str, *args: Any) -> list[Tensor]:
    given = Call.of(args)
    with dispatcher.heeding_lazy_signs():
        return step_of(given.key).scan(device, *given[1:])


def _fake(*args: Any) -> list[Tensor]:
    given = Call.of(args)
    return step_of(given.key).allocate(*given[1:])


def _define(draws: bool, reads_host: bool) -> library.Op:
    name = f"{'random_' * draws}scan{'_from_host' * reads_host}"
    schema = f"{name}({_PARAMETERS}{', Tensor token' * draws}) -> Tensor[]"
    return library.primitive(schema, _run, _fake, _check, reads_host_data=reads_host, draws=draws)


VARIANTS = {key: _define(*key) for key in itertools.product((False, True), repeat=2)}
"""By whether the step draws and reads the host. Compilers learn that only from an op's tags."""
scan, random_scan = VARIANTS[False, False], VARIANTS[True, False]


def call(
    key: str,
    length: int,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
) -> list[Tensor]:
    """The op that suits a step. Tensors come first among the constants."""
    step, tensors = step_of(key), [x for x in constants if isinstance(x, Tensor)]
    # Outside the op, a compiler can fuse these copies with what makes the rows.
    rows = list(map(Layout.conform_rows, step.layouts[len(states) :], rows))
    args = key, length, list(states), rows, tensors, list(constants[len(tensors) :])
    devices = [x.device for x in (*states, *rows, *tensors)]
    op = VARIANTS[step.draws, len({device.type for device in devices}) > 1]
    # AOTAutograd merges equal calls of any op that is not torch's, but never two of `empty`.
    return op(*args, torch.empty(0, device=devices[0])) if step.draws else op(*args)
