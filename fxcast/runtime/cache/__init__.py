"""One half copy of each parameter, shared by all graphs and calls until its value changes.

`_version` alone would miss fused optimizers and writes through `.data` or NumPy, so optimizer
steps are hooked and a sample of each weight is compared with what it was at the cast. Where
no optimizer is known, each backward moves the sample onto a large gradient. In training a copy is
let go in its last micro-batch, and then lives as long as a pending backward needs it.

Marking storage copy-on-write would see every write, but it alters the user's tensors and fails
on mapped files.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.kernels.cpu import native
from fxcast.runtime import casts
from fxcast.runtime.cache.entry import Entry, why_not_cached
from fxcast.runtime.cache.shortcut import Shortcut
from fxcast.runtime.cache.store import Layout, Store, layout_of_each
from fxcast.runtime.copies import pack_weight
from fxcast.torch_internals import dispatcher

__all__ = [
    "Layout",
    "clear_cache",
    "fetcher",
    "half_copies",
    "shut_down",
    "statistics",
    "why_not_cached",
]

_store = Store()


class Statistics(NamedTuple):
    """Lookups since the cache was last cleared, and the copies that are alive now."""

    hits: int
    misses: int
    weights: int
    bytes: int


@casts.traceable
def half_copies(
    weights: Sequence[Tensor], dtype: torch.dtype, mode: str, layouts: Sequence[Layout] = ()
) -> list[Tensor]:
    """Each float32 weight in `dtype`, detached, with its own strides. Never write to the result.

    `mode` is "auto" or "frozen". A weight that cannot be cached is cast afresh, and one that is
    not dense float32, or is under the caller's autocast, keeps its dtype. Of `layouts`, those apply
    whose format serves the device that their weights are on.
    """
    on_gpu = len(weights) > 0 and weights[0].is_cuda  # torch 2.11 cannot trace `bool` of a list.
    if (
        dispatcher.is_recording_ops()
        or (dispatcher.any_autocast_enabled() and any(map(casts.in_autocast, weights)))
        or (on_gpu and torch.cuda.is_current_stream_capturing())
    ):
        chosen = layout_of_each(weights, layouts)
        return [pack_weight(x, dtype, own[0]) for x, own in zip(weights, chosen, strict=True)]
    stream = torch.cuda.current_stream(weights[0].device) if on_gpu else None
    with _store.lock:
        return _store.fetch(weights, layouts, dtype, stream, mode == "auto")


def fetcher(
    positions: Sequence[int], dtype: torch.dtype, mode: str, layouts: Sequence[Layout]
) -> Callable[[tuple[Any, ...]], Sequence[Tensor]]:
    """`half_copies` of the weights among the inputs of a graph that Dynamo guards."""
    graph, first, shortcuts = object(), positions[0], _store.shortcuts

    def fetch(inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        # One graph may serve many modules.
        known = shortcuts.get(key := (graph, id(inputs[first])))
        if known and not (_store.had_compiled_step or dispatcher.count_modes()):
            if known.holds_for(inputs):
                known.hits += 1
                return known.tensors
        weights = [inputs[position] for position in positions]
        with _store.lock:
            if known:
                _store.drop_shortcuts()
            tensors = half_copies(weights, dtype, mode, layouts)
            is_training = torch.is_grad_enabled() and any(x.requires_grad for x in weights)
            if not is_training and native.is_loaded():
                found = list(filter(None, map(_store.holder, weights, tensors)))
                if len(found) == len(weights):
                    shortcuts[key] = Shortcut(inputs, positions, found, mode == "auto")
        return tensors

    return fetch


def statistics(weights: Iterable[Tensor] | None = None) -> Statistics:
    """Of the whole cache; or of some weights, since each was last moved."""
    with _store.lock:
        _store.drop_shortcuts()
        entries = _store.entries.copy()
        chosen = list(entries) if weights is None else entries.keys() & set(map(id, weights))
        counters: list[Store | Entry] = (
            [_store] if weights is None else [entries[k] for k in chosen]
        )
        misses = sum(counter.misses for counter in counters)
        hits = sum(counter.lookups for counter in counters) - misses
        held = [entries[key].storages() for key in chosen]
        size = sum(storage.nbytes() for storage in set(itertools.chain(*held)))
        return Statistics(hits, misses, sum(map(bool, held)), size)


def clear_cache() -> None:
    """Drop every half copy of a weight, and reset the counts of hits and misses.

    Call it after changing a few elements of a weight through `.data` or NumPy.
    """
    with _store.lock:
        _store.drop_shortcuts()
        _store.entries.clear()
        _store.lookups = _store.misses = 0


def shut_down() -> None:
    """Clear the cache and remove its optimizer hooks, until it is next used."""
    with _store.lock:
        clear_cache()
        while _store.optimizer_hooks:
            _store.optimizer_hooks.pop().remove()
