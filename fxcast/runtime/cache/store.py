"""Finds the copies of many weights at once, and renews those that are stale."""

import collections
import logging
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from fxcast.formats import FORMATS, PLAIN
from fxcast.formats.plain import Key
from fxcast.locks import fork_safe_lock
from fxcast.runtime.cache import sampling
from fxcast.runtime.cache.entry import UNTRACKED, Copy, Entry, Use
from fxcast.runtime.cache.shortcut import Shortcut
from fxcast.runtime.copies import copies_to_keep, fresh_copies
from fxcast.torch_internals import memory, regions

Layout = tuple[Key, Sequence[int]]
"""A format, and the indices of the weights that it packs together."""

_ALONE_AND_PLAIN: Layout = (PLAIN.key, ())
_log = logging.getLogger(__package__)


def layout_of_each(weights: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Layout]:
    """Those apply whose format serves the device. With no indices, a weight is packed alone."""
    chosen = [_ALONE_AND_PLAIN] * len(weights)
    for layout in layouts:
        format, members = layout
        if FORMATS[format[0]].serves(weights[members[0]]):
            for index in members:
                chosen[index] = layout
    return chosen


class Store:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Entry]]()
        self.shortcuts: dict[Hashable, Shortcut] = {}
        """They hold copies, so they all go whenever one may be let go."""
        self.lookups = self.misses = 0
        self.lock = fork_safe_lock()
        self.had_compiled_step = False
        self.optimizer_hooks: list[RemovableHandle] = []

    def fetch(
        self,
        weights: Sequence[Tensor],
        layouts: Sequence[Layout],
        dtype: torch.dtype,
        stream: Hashable,
        is_sampled: bool,
    ) -> list[Tensor]:
        if self.had_compiled_step:
            self.had_compiled_step = False
            self._drop_trained(entry.watchers[0]() for entry in self.entries.copy().values())
        use = Use(dtype, stream, is_sampled, torch.is_grad_enabled())
        chosen = layout_of_each(weights, layouts)
        results, stale = self._look_up(weights, chosen, use)
        if stale or (use.is_recording and any(map(use.trains, weights))):
            self.drop_shortcuts()
            self._renew(weights, chosen, use, stale, results)
        return results

    def holder(self, weight: Tensor, tensor: Tensor) -> tuple[Entry, Copy] | None:
        """What holds `tensor`, if that is the copy of a weight on the host."""
        entry = self.entries.get(id(weight))
        if entry is None or not entry.on_host:
            return None
        return next(((entry, x) for x in entry.copies.values() if x.held is tensor), None)

    def drop_shortcuts(self) -> None:
        """Their hits are counted now. The collector may call this in any thread, at any time."""
        for key in [*self.shortcuts]:
            if shortcut := self.shortcuts.pop(key, None):
                self.lookups += shortcut.hits * len(shortcut.entries)
                for entry in shortcut.entries:
                    entry.lookups += shortcut.hits

    def forget(self, weight_id: int) -> None:
        self.entries.pop(weight_id, None)
        self.drop_shortcuts()

    def _look_up(
        self, weights: Sequence[Tensor], layouts: Sequence[Layout], use: Use
    ) -> tuple[list[Any], dict[int, str]]:
        """The tensors, and why some of them are stale."""
        results: list[Any] = []
        stale = {}
        unchecked: dict[torch.device, list[tuple[int, Tensor, Tensor]]] = {}
        for index, (weight, (format, _)) in enumerate(zip(weights, layouts, strict=True)):
            entry, key = self._entry(weight), use.key(format)
            if entry is None or entry.obstacle:
                results += fresh_copies([weight], use.dtype, format)
                continue
            self.lookups += 1
            entry.lookups += 1
            results.append(found := entry.look_up(key, weight, use))
            if isinstance(found, str):
                stale[index] = found
            elif use.is_sampled and isinstance(sample := entry.copies[key].sample, Tensor):
                unchecked.setdefault(weight.device, []).append((index, entry.probe.bits, sample))
        for group in unchecked.values():
            stale |= dict.fromkeys(sampling.changed(group), UNTRACKED)
        if changed := [weights[index] for index, cause in stale.items() if cause == UNTRACKED]:
            stale = self._drop_those_written_along(weights, changed) | stale
        return results, stale

    @regions.untraced
    def _on_gradient(self, weight_id: int, grad: Tensor | None) -> None:
        if torch.compiler.is_compiling() or type(grad) is not Tensor:
            return
        if grad.layout == torch.strided and memory.storage_id(grad) is None:
            return  # A batch of gradients under `vmap`, which is for no step.
        with self.lock:
            entry = self.entries.get(weight_id)
            weight = entry and entry.watchers[0]()
            if entry and isinstance(weight, Tensor) and entry.lies_as(weight):
                self.drop_shortcuts()
                entry.follow_gradient(weight, grad)

    def _drop_those_written_along(
        self, weights: Sequence[Tensor], changed: Sequence[Tensor]
    ) -> dict[int, str]:
        """A loop that writes through `.data` reaches many weights, and a sample may miss some.

        A step by hand reaches those in training, in any graph. If several weights changed, as in a
        target network, it may have reached all of `weights` that are as frozen as those.
        """
        cause, kinds = "another weight's values changed", {x.requires_grad for x in changed}
        alike = {id(x) for x in weights if len(changed) > 1 and x.requires_grad in kinds}
        entries = self.entries.copy()
        dropped = {key for key, x in entries.items() if key in alike or x.is_in_training()}
        for key in dropped:
            entries[key].drop_copies(cause)
        own = (index for index, weight in enumerate(weights) if id(weight) in dropped)
        return {index: cause for index in own if self._keeps(weights[index])}

    def _renew(
        self,
        weights: Sequence[Tensor],
        layouts: Sequence[Layout],
        use: Use,
        stale: dict[int, str],
        results: list[Tensor],
    ) -> None:
        """Cast each stale weight into `results`, together with the others in its layout."""
        made = dict[Hashable, Tensor]()
        for index, cause in stale.items():
            _log.debug("cache miss for a weight of shape %s: %s", [*weights[index].shape], cause)
            format, members = layouts[index]
            if (id(weights[index]), format) not in made:
                group = [weights[i] for i in members or [index] if self._keeps(weights[i])]
                copies = self._cast(group, format, use)
                made |= {(id(x), format): copy for x, copy in zip(group, copies, strict=True)}
            for member in members or [index]:
                results[member] = made.get((id(weights[member]), format), results[member])

    def _keeps(self, weight: Tensor) -> bool:
        entry = self._entry(weight)
        return entry is not None and entry.obstacle is None

    def _entry(self, weight: Tensor) -> Entry | None:
        if type(weight) is not Parameter or weight.dtype is not torch.float32:
            return None
        entry = self.entries.get(id(weight))
        if entry is None or not entry.lies_as(weight):
            if weight.layout != torch.strided or weight.is_nested:
                return None
            self.drop_shortcuts()
            entry = self.entries[id(weight)] = Entry(weight, self.forget, self._on_gradient)
            self._by_storage.setdefault(weight.untyped_storage(), weakref.WeakSet()).add(entry)
        return entry

    def _cast(self, weights: list[Tensor], format: Key, use: Use) -> list[Tensor]:
        if not self.optimizer_hooks:
            self.optimizer_hooks = [
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ]
        key, entries, copies = use.key(format), [self.entries[id(x)] for x in weights], []
        for weight, entry in zip(weights, entries, strict=True):
            entry.misses += 1
            self.misses += 1
            entry.copies.pop(key, None)
            copies.append(entry.new_copy(weight, use))
        # Always new tensors, which autograd may save: an earlier backward may need the old ones.
        with torch.inference_mode(False):
            tensors = copies_to_keep(weights, use.dtype, format)
        for weight, entry, copy, tensor in zip(weights, entries, copies, tensors, strict=True):
            copy.watch(tensor)  # First, since Ctrl-C may come between any two lines.
            entry.copies[key] = copy
            entry.keep(key, tensor, weight, use)
        return tensors

    def _before_step(self, optimizer: Optimizer, args: Sequence[Any], kwargs: Any) -> None:
        """Make room for the optimizer's own tensors, unless a closure will run the model first."""
        if not torch.compiler.is_compiling():
            if not any(map(callable, (*args, *kwargs.values()))):
                self._after_step(optimizer, args, kwargs)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            # Dynamo replays this assignment after each step, with no guard and no graph break.
            self.had_compiled_step = True
            return
        with self.lock:
            self._drop_trained(x for group in optimizer.param_groups for x in group["params"])

    def _drop_trained(self, parameters: Iterable[Any]) -> None:
        plain = (x for x in parameters if type(x) is Parameter)
        trained = [x for x in plain if x.requires_grad or x.grad is not None]
        own = {entry for x in trained if (entry := self.entries.get(id(x)))}
        for entry in (*own, *self._others_within(trained, own)):
            self.drop_shortcuts()
            entry.note_step()

    def _others_within(self, weights: Iterable[Tensor], own: set[Entry]) -> Iterator[Entry]:
        """Of the parameters that start in their memory, as an actor's may in a learner's."""
        spans = collections.defaultdict[torch.UntypedStorage, list[range]](list)
        for weight in weights:
            if memory.storage_id(weight) and not weight.is_nested:
                start = weight.data_ptr()
                spans[weight.untyped_storage()].append(range(start, start + weight.nbytes))
        for storage, written in spans.items():
            for entry in self._by_storage.get(storage, ()):
                if entry not in own and any(entry.address in span for span in written):
                    yield entry
