"""Weights packed as the recurrent kernel reads them, kept for those whose value is fixed."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast.kernels.cpu.native import library

_kept: dict[int, dict[tuple[int, int], Tensor]] = {}
"""By the `id` of a weight, and then by its number of gates and its version."""


def keep_for(weight: Tensor) -> None:
    """Keep the panels of `weight` while it lives. Its version must count every write to it."""
    if id(weight) not in _kept:
        _kept[id(weight)] = {}
        weakref.finalize(weight, _kept.pop, id(weight), None)


def forget(weight: Tensor) -> None:
    _kept.pop(id(weight), None)


def bytes_kept(weight: Tensor) -> int:
    return sum(panels.nbytes for panels in list(_kept.get(id(weight), {}).values()))


def of(weights: Sequence[Tensor], gates: Sequence[int], rows: int) -> list[Tensor | None]:
    """Each weight's panels for products of `rows` rows in all. None leaves it to the kernel."""
    if rows <= library().MOST_ROWS_IN_PLACE:
        return [None] * len(weights)
    return list(map(_find, weights, gates))


def _find(weight: Tensor, gates: int) -> Tensor | None:
    kept = _kept.get(id(weight))
    if kept is None:
        return None
    key = gates, weight._version
    if key not in kept:
        kept[key] = _pack(weight, gates)
    return kept[key]


def _pack(weight: Tensor, gates: int) -> Tensor:
    native = library()
    units, depth = weight.shape[0] // gates, weight.shape[1]
    panels = weight.new_empty(
        (gates, -(-units // native.PANEL_WIDTH), depth, native.PANEL_WIDTH),
        dtype=weight.dtype if native.HAS_HALF_PANELS else torch.float32,
    )
    native.pack_gates(weight, panels)
    return panels
