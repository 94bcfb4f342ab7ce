"""A loop over time as one call. Capture puts it in Dynamo's graph, and this is what it means."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def loop(
    step: Callable[..., Sequence[Tensor]],
    length: int,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
    copies: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """The last states, and then each of the step's outputs, stacked along a new first dimension.

    `step(*states, *one_row_of_each, *constants)` gives the next states and then its outputs, and
    writes to none of its arguments. A state keeps its shape, dtype and device. `length` is at
    least 1, and is the first size of each of `rows`. The passes add `copies`: rounded constants,
    which come last among the step's arguments and get no gradient.
    """
    unbound, outputs = [tensor.unbind() for tensor in rows], []
    for index in range(length):
        results = step(*states, *(row[index] for row in unbound), *constants, *copies)
        states = results[: len(states)]
        outputs.append(results[len(states) :])
    return (*states, *map(torch.stack, zip(*outputs, strict=True)))
