"""The copies that a compiled graph got last time, with all that would make them stale.

One C call compares what `Entry` does, for all the weights. If anything differs, `Entry` finds out
what. Dynamo's guards have already seen to each weight's type, dtype, shape and strides.
"""

import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fxcast.kernels.cpu import native
from fxcast.runtime.cache.entry import Copy, Entry
from fxcast.torch_internals import memory


def _note(position: int, weight: Tensor, entry: Entry, copy: Copy, sample: Any) -> Iterator[int]:
    """A `Note` of watch.h."""
    yield from (position, id(weight), entry.address)
    yield from (copy.version if entry.has_version else -1, copy.held_version)
    yield from (entry.probe.start, entry.probe.step)
    yield from (len(sample), *sample)


class Shortcut:
    def __init__(
        self,
        inputs: Sequence[Any],
        positions: Sequence[int],
        found: Sequence[tuple[Entry, Copy]],
        is_sampled: bool,
    ) -> None:
        self.entries = [entry for entry, _ in found]
        self.tensors: list[Any] = [copy.held for _, copy in found]
        self.hits = 0
        notes = array("q")
        for position, (entry, copy) in zip(positions, found, strict=True):
            sample = copy.sample if is_sampled else ()
            notes.extend(_note(position, inputs[position], entry, copy, sample))
        self.holds_for = functools.partial(
            native.library().are_as_noted, memory.version, notes.tobytes(), self.tensors
        )
