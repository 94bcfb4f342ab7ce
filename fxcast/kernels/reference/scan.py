"""A step, called once for each row."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def scan(
    step: Callable[[list[Any]], Sequence[Tensor]],
    length: int,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
    is_reversed: bool,
) -> list[Tensor]:
    """The last states, and each output stacked in the order of the rows. All are new tensors.

    `step` takes its arguments as one list, which it may empty.
    """
    count, direction = len(states), -1 if is_reversed else 1
    unbound = [tensor.unbind()[::direction] for tensor in rows]
    steps = []
    for row in zip(*unbound, strict=True) if rows else itertools.repeat((), length):
        results = step([*states, *row, *constants])
        states = results[:count]
        steps.append(results[count:])
    outputs = list(zip(*steps[::direction], strict=True))
    # Each output's steps are freed as soon as they are stacked.
    steps.clear()
    return [*map(Tensor.clone, states), *(_stack(outputs.pop(0)) for _ in range(len(outputs)))]


def _stack(steps: tuple[Tensor, ...]) -> Tensor:
    return torch.stack(steps).contiguous()
