"""A step, called once for each row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Outputs are stacked in runs of steps, so that their memory is used again while it is in the cache.
_RUN = 32


def scan(
    step: Callable[..., Sequence[Tensor]],
    length: int,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
    is_reversed: bool,
    new_empty: Callable[[Tensor, tuple[int, ...]], Tensor] = Tensor.new_empty,
) -> list[Tensor]:
    """The last states, and each output stacked in the order of the rows. All are new tensors."""
    count, direction, stacks = len(states), -1 if is_reversed else 1, list[Tensor]()
    for start in range(0, length, _RUN)[::direction]:
        run, steps = slice(start, min(start + _RUN, length)), []
        unbound = [tensor[run].unbind()[::direction] for tensor in rows]
        for row in zip(*unbound, strict=True) if rows else [()] * (run.stop - run.start):
            results = step(*states, *row, *constants)
            states = results[:count]
            steps.append(results[count:])
        stacks = stacks or [new_empty(output, (length, *output.shape)) for output in steps[0]]
        for stack, outputs in zip(stacks, zip(*steps[::direction], strict=True), strict=True):
            torch.stack(outputs, out=stack[run])
    return [*(state.clone() for state in states), *stacks]
