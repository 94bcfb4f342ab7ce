"""The last answer to a request in inference, with all that would make it stale.

It compares what `Entry` and `Store` do, but for all the weights at once, and with no Python frame
for each. If anything differs, they find out what.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.runtime.cache.entry import Copy, Entry
from fxcast.torch_internals import memory

_form = operator.attrgetter("shape", "dtype")
_requires_grad = operator.attrgetter("requires_grad")


def _places(weights: Sequence[Tensor]) -> list[Any]:
    return [*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights), *map(_form, weights)]


class Shortcut:
    def __init__(
        self, layouts: object, weights: Sequence[Tensor], found: list[tuple[Entry, Copy]]
    ) -> None:
        self.layouts, self.places = layouts, _places(weights)
        self.entries = [entry for entry, _ in found]
        self.tensors: list[Any] = [copy.held for _, copy in found]
        self.has_version = [entry.has_version for entry in self.entries]
        self.versions = [copy.version for entry, copy in found if entry.has_version]
        self.versions += [copy.held_version for _, copy in found]
        self.probes = [entry.probe for entry in self.entries]
        self.samples = [copy.sample for _, copy in found]

    def holds(self, layouts: object, weights: Sequence[Tensor], is_sampled: bool) -> bool:
        versioned = itertools.compress(weights, self.has_version)
        return (
            layouts == self.layouts
            and not (torch.is_grad_enabled() and any(map(_requires_grad, weights)))
            and _places(weights) == self.places
            and [*map(memory.version, [*versioned, *self.tensors])] == self.versions
            and (not is_sampled or self.probes == self.samples)
        )
