"""Finds the copies of many weights at once, and renews those that are stale."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from fxcast.formats.plain import Key
from fxcast.locks import fork_safe_lock
from fxcast.runtime.cache import sampling
from fxcast.runtime.cache.entry import Entry
from fxcast.runtime.copies import fresh_copies

Layout = tuple[Key, Sequence[int]]
"""A format, and the indices of the weights that it packs together."""

_log = logging.getLogger(__package__)


class Request(NamedTuple):
    weights: Sequence[Tensor]
    layouts: Sequence[Layout]
    """One for each weight. With no indices, the weight is packed alone."""
    dtype: torch.dtype
    is_sampled: bool
    key: Hashable
    """With a format, it names one of a weight's copies."""


class Store:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.lookups = self.misses = 0
        self.lock = fork_safe_lock()
        self.had_compiled_step = False
        self.optimizer_hook: RemovableHandle | None = None

    def fetch(self, request: Request) -> list[Tensor]:
        weights, layouts, dtype, is_sampled, key = request
        if self.had_compiled_step:
            self.had_compiled_step = False
            self._drop_trained(entry.watchers[0]() for entry in self.entries.copy().values())
        is_recording = torch.is_grad_enabled()
        results: list[Any] = []
        stale: dict[int, str] = {}
        unchecked: dict[torch.device, list[tuple[int, Tensor, Tensor]]] = {}
        self.lookups += len(weights)
        for weight, (format, _) in zip(weights, layouts, strict=True):
            entry = self._entry(weight)
            if entry is None or entry.obstacle:
                self.lookups -= 1
                results += fresh_copies([weight], dtype, format)
                continue
            entry.lookups += 1
            is_training = is_recording and weight.requires_grad
            if (copy := entry.copies.get((key, format))) is None:
                found: Tensor | str = entry.why_absent
            else:
                found = entry.look_up(copy, weight, dtype, is_sampled, is_training)
            if type(found) is str:
                stale[len(results)] = found
            elif is_sampled and not entry.on_host and copy and isinstance(copy.sample, Tensor):
                check = len(results), entry.probe, copy.sample
                unchecked.setdefault(weight.device, []).append(check)
            results.append(found)
        for group in unchecked.values():
            stale |= dict.fromkeys(sampling.changed(group), "its values changed")
        if stale:
            self._renew(request, stale, results)
        return results

    def _renew(self, request: Request, stale: dict[int, str], results: list[Tensor]) -> None:
        """Cast each stale weight into `results`, together with the others in its layout."""
        weights, made = request.weights, dict[Hashable, Tensor]()
        for index, cause in stale.items():
            _log.debug("cache miss for a weight of shape %s: %s", [*weights[index].shape], cause)
            format, members = request.layouts[index]
            if (id(weights[index]), format) not in made:
                group = [weights[i] for i in members or [index] if self._keeps(weights[i])]
                copies = self._cast(group, format, request)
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
        if (
            entry is None
            or entry.address != weight.data_ptr()
            or entry.shape != weight.shape
            or entry.strides != weight.stride()
        ):
            if weight.layout != torch.strided or weight.is_nested:
                return None
            entry = self.entries[id(weight)] = Entry(weight, self.entries)
        return entry

    def _cast(self, weights: list[Tensor], format: Key, request: Request) -> list[Tensor]:
        if self.optimizer_hook is None:
            self.optimizer_hook = register_optimizer_step_post_hook(self._after_step)
        key, is_recording, copies = (request.key, format), torch.is_grad_enabled(), []
        for weight in weights:
            entry, is_training = self.entries[id(weight)], is_recording and weight.requires_grad
            entry.misses += 1
            self.misses += 1
            entry.copies.pop(key, None)
            copies.append(entry.new_copy(weight, request.is_sampled, is_training))
        # Always new tensors, which autograd may save: an earlier backward may need the old ones.
        with torch.inference_mode(False):
            tensors = fresh_copies(weights, request.dtype, format)
        for weight, copy, tensor in zip(weights, copies, tensors, strict=True):
            self.entries[id(weight)].copies[key] = copy
            copy.watch(tensor)
            if not (is_recording and weight.requires_grad):
                copy.hold(tensor)
        return tensors

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            # Dynamo replays this assignment after each step, with no guard and no graph break.
            self.had_compiled_step = True
            return
        with self.lock:
            self._drop_trained(x for group in optimizer.param_groups for x in group["params"])

    def _drop_trained(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            entry = self.entries.get(id(parameter))
            if entry and (parameter.requires_grad or parameter.grad is not None):
                entry.copies.clear()
                entry.why_absent = "an optimizer stepped"
