"""One half copy of each parameter, shared by all graphs and calls until its value changes.

`_version` alone would miss fused optimizers and writes through `.data` or NumPy, so optimizer
steps are hooked and a sample of each weight is compared with what it was at the cast. In training
a copy is held weakly: it lives as long as a pending backward needs it, and no longer.

Marking storage copy-on-write would see every write, but it alters the user's tensors and fails
on mapped files.
"""

import ctypes
import itertools
import math
import threading
import weakref
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from fxcast.formats import flat
from fxcast.ops import rnn_stack
from fxcast.ops.pack_weight import Packing
from fxcast.runtime import casts, copies
from fxcast.torch_internals import dispatcher, memory, nn_modules

_SAMPLE_SIZE = 64
_GOLDEN_SECTION = 0.382

FlatStack = tuple[str, int, bool, Sequence[int]] | tuple[str, int, bool, Sequence[int], int]
"""A stack's kind, its directions, whether it has biases, its weights' indices, and its layers."""


class Statistics(NamedTuple):
    """Lookups since the cache was last cleared, and the copies that are alive now."""

    hits: int
    misses: int
    weights: int
    bytes: int


@dataclass(slots=True)
class _Copy:
    version: int
    sample: "array[int] | Tensor | None"
    # Backward may save a view and drop the tensor, so it is the storage that is watched.
    storage: "weakref.ref[torch.UntypedStorage]" = field(init=False)
    place: tuple[Any, ...] = field(init=False)
    held: Tensor | None = None
    held_version: int = 0
    """An eager half function can write to the copy that it is given."""

    def watch(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self.place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def hold(self, tensor: Tensor) -> None:
        self.held, self.held_version = tensor, tensor._version

    def revive(self, dtype: torch.dtype) -> Tensor | None:
        if (storage := self.storage()) is None:
            return None
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *self.place)


class _Entry:
    """The copies of one parameter, for as long as it stays in the same memory."""

    def __init__(self, weight: Tensor, owner: dict[int, "_Entry"]) -> None:
        key = id(weight)
        self.watchers = [
            weakref.ref(watched, lambda _: owner.pop(key, None))
            for watched in (weight, weight.untyped_storage())
        ]
        self.address, self.shape, self.strides = weight.data_ptr(), weight.shape, weight.stride()
        self.on_host = _is_on_host(weight)
        self.has_version = not weight.is_inference()
        self.obstacle = why_not_cached(weight)
        self.copies: dict[Hashable, _Copy] = {}
        self.lookups = self.misses = 0
        if self.obstacle is None:
            self.probe = _probe(weight)

    def sample(self, training: bool) -> "array[int] | Tensor | None":
        if self.on_host:
            return array("i", self.probe.tobytes())
        # Comparing a sample waits for the device, which a training step should never do.
        return None if training else self.probe.clone()

    def storages(self) -> list[torch.UntypedStorage]:
        return [x for copy in self.copies.values() if (x := copy.storage()) is not None]


def _is_on_host(weight: Tensor) -> bool:
    return weight.is_cpu


def _probe(weight: Tensor) -> Any:
    """A view of the bits of about `_SAMPLE_SIZE` values, spread over rows and columns.

    It does not own its memory, or `model.cpu()` would free nothing. Read it only after checking
    the weight's layout. On the host it is a memoryview, which is read faster than any op starts.
    """
    count = weight.numel()
    step = 1
    if count > 2 * _SAMPLE_SIZE:
        strides = zip(weight.stride(), weight.shape, strict=True)
        columns = max(stride for stride, size in strides if size > 1)
        rows = count // columns
        sideways = min(_GOLDEN_SECTION * columns, count / (_SAMPLE_SIZE - 1.5))
        step = rows // _SAMPLE_SIZE * columns + int(sideways)
        while math.gcd(step, count) != 1:
            step += 1
    if _is_on_host(weight):
        data = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
        return memoryview(data).cast("B").cast("i")[::step] if count else memoryview(b"")
    bits = torch.empty(0, dtype=torch.int32, device=weight.device)
    return bits.set_(memory.borrow_memory(weight), 0, (-(-count // step),), (step,))


def fresh_copy(weight: Tensor, dtype: torch.dtype, packing: Packing | None) -> Tensor:
    weight = weight.detach()
    return (
        casts.narrow(weight, dtype)
        if packing is None
        else copies.pack_weight(weight, dtype, packing)
    )


def _fresh_copies(
    weights: list[Tensor], dtype: torch.dtype, packing: Packing | flat.Form | None
) -> list[Tensor]:
    if not isinstance(packing, flat.Form):
        return [fresh_copy(weight, dtype, packing) for weight in weights]
    return flat.gather(packing, weights, dtype) or _fresh_copies(weights, dtype, None)


class _Request(NamedTuple):
    dtype: torch.dtype
    sampled: bool
    key: Hashable
    """With a packing, it names one of a weight's copies."""


class _Cache:
    def __init__(self) -> None:
        self.entries: dict[int, _Entry] = {}
        self.lookups = self.misses = 0
        self.lock = threading.RLock()
        self.had_compiled_step = False
        self.optimizer_hook: RemovableHandle | None = None

    def fetch(
        self,
        weights: Sequence[Tensor],
        packings: Sequence[Any],
        stacks: dict[int, Sequence[int]],
        request: _Request,
    ) -> list[Tensor]:
        """`stacks` has, for each weight in cuDNN's buffer, the indices of all that share it."""
        dtype, sampled, key = request
        if self.had_compiled_step:
            self.had_compiled_step = False
            self._drop_trained(entry.watchers[0]() for entry in self.entries.copy().values())
        recording = torch.is_grad_enabled()
        results: list[Tensor] = []
        stale: list[int] = []
        unchecked: dict[torch.device, list[tuple[int, Tensor, Tensor]]] = {}
        self.lookups += len(weights)
        for weight, packing in zip(weights, packings, strict=True):
            entry = self._entry(weight)
            if entry is None or entry.obstacle:
                self.lookups -= 1
                results.append(
                    fresh_copy(weight, dtype, None if len(results) in stacks else packing)
                )
                continue
            entry.lookups += 1
            training = recording and weight.requires_grad
            copy = entry.copies.get((key, packing))
            tensor = None
            if copy and copy.version == (weight._version if entry.has_version else 0):
                if copy.held is None:
                    tensor = copy.revive(dtype)
                elif copy.held._version == copy.held_version:
                    tensor = copy.held
            if copy and tensor is not None and sampled:
                if entry.on_host:
                    tensor = tensor if entry.probe == copy.sample else None
                elif isinstance(copy.sample, Tensor):
                    unchecked.setdefault(weight.device, []).append(
                        (len(results), entry.probe, copy.sample)
                    )
                elif copy.held is not None or not training:
                    tensor = None
            if not copy or tensor is None:
                stale.append(len(results))
                tensor = weight
            elif training:
                copy.held = None
            elif copy.held is None:
                copy.hold(tensor)
            results.append(tensor)

        for group in unchecked.values():
            stale += _changed(group)
        if stale:
            self._renew(weights, packings, stacks, request, stale, results)
        return results

    def _renew(
        self,
        weights: Sequence[Tensor],
        packings: Sequence[Any],
        stacks: dict[int, Sequence[int]],
        request: _Request,
        stale: list[int],
        results: list[Tensor],
    ) -> None:
        """Cast each stale weight into `results`, together with the others in its stack."""
        made: dict[Hashable, Tensor] = {}
        for index in stale:
            packing, members = packings[index], stacks.get(index, [index])
            if (id(weights[index]), packing) not in made:
                group = [weights[i] for i in members if self._keeps(weights[i])]
                copies = self._cast(group, packing, request)
                made |= {(id(x), packing): copy for x, copy in zip(group, copies, strict=True)}
            for member in members:
                results[member] = made.get((id(weights[member]), packing), results[member])

    def _keeps(self, weight: Tensor) -> bool:
        entry = self._entry(weight)
        return entry is not None and entry.obstacle is None

    def _entry(self, weight: Tensor) -> _Entry | None:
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
            entry = self.entries[id(weight)] = _Entry(weight, self.entries)
        return entry

    def _cast(
        self, weights: list[Tensor], packing: Packing | flat.Form | None, request: _Request
    ) -> list[Tensor]:
        if self.optimizer_hook is None:
            self.optimizer_hook = register_optimizer_step_post_hook(self._after_step)
        key, recording, copies = (request.key, packing), torch.is_grad_enabled(), []
        for weight in weights:
            entry = self.entries[id(weight)]
            entry.misses += 1
            self.misses += 1
            entry.copies.pop(key, None)
            # Read before the cast, so that a write from another thread makes the copy stale.
            version = weight._version if entry.has_version else 0
            sample = entry.sample(recording and weight.requires_grad) if request.sampled else None
            copies.append(_Copy(version, sample))
        # Always new tensors, which autograd may save: an earlier backward may need the old ones.
        with torch.inference_mode(False):
            tensors = _fresh_copies(weights, request.dtype, packing)
        for weight, copy, tensor in zip(weights, copies, tensors, strict=True):
            self.entries[id(weight)].copies[key] = copy
            copy.watch(tensor)
            if not (recording and weight.requires_grad):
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


def _changed(group: list[tuple[int, Tensor, Tensor]]) -> list[int]:
    """The indices whose probe differs from its sample. If none does, this waits only once."""
    _, probes, samples = zip(*group, strict=True)
    if torch.equal(torch.cat(probes), torch.cat(samples)):
        return []
    return [index for index, probe, sample in group if not torch.equal(probe, sample)]


_cache = _Cache()


@casts.traceable
def half_copies(
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    mode: str,
    packings: Sequence[Packing | None] = (),
    layers: Sequence[FlatStack] = (),
) -> list[Tensor]:
    """Each float32 weight in `dtype`, detached, with its own strides. Never write to the result.

    `mode` is "auto" or "frozen". A weight that cannot be cached is cast afresh, and one that is
    not float32, or is under the caller's autocast, keeps its dtype. On a CPU, a weight with one of
    `packings` is cut into panels. On a GPU, the weights of each of `layers` lie in one buffer.
    """
    on_gpu = len(weights) > 0 and weights[0].is_cuda  # torch 2.11 cannot trace `bool` of a list.
    packings = packings or [None] * len(weights)
    if on_gpu:
        packings = [
            packing if x.is_cpu else None for x, packing in zip(weights, packings, strict=True)
        ]
    if (
        dispatcher.is_recording_ops()
        or (dispatcher.any_autocast_enabled() and any(map(casts.in_autocast, weights)))
        or (on_gpu and torch.cuda.is_current_stream_capturing())
    ):
        return [fresh_copy(x, dtype, packing) for x, packing in zip(weights, packings, strict=True)]
    # Another stream could read a copy before it is written, or after it is freed.
    key = (dtype, torch.cuda.current_stream(weights[0].device)) if on_gpu else dtype
    request = _Request(dtype, mode == "auto", key)
    formats: list[Any] = list(packings)
    stacks: dict[int, Sequence[int]] = {}
    for kind, directions, has_biases, indices, *depth in layers:
        if rnn_stack.is_on_cuda(weights[indices[0]]):
            form = flat.Form(kind, directions, has_biases, *depth)
            for index in indices:
                formats[index], stacks[index] = form, indices
    with _cache.lock:
        return _cache.fetch(weights, formats, stacks, request)


def why_not_cached(weight: Tensor) -> str | None:
    """Why a weight is cast on every call, or None if its copy is kept."""
    if nn_modules.is_fsdp_parameter(weight):
        return "FSDP refills it"
    if not isinstance(weight, Parameter):
        return "not a parameter"
    if type(weight) is not Parameter:
        return f"a tensor subclass ({type(weight).__name__})"
    if weight.dtype != torch.float32:
        return "not float32"
    if not (weight.is_cpu or weight.is_cuda):
        return f"on the {weight.device.type} device"
    if weight.layout != torch.strided or weight.is_nested or not _is_dense(weight):
        return "not dense in memory"
    return None


def _is_dense(weight: Tensor) -> bool:
    order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return weight.detach().permute(order).is_contiguous()


def statistics(weights: Iterable[Tensor] | None = None) -> Statistics:
    """Of the whole cache; or of some weights, since each was last moved."""
    with _cache.lock:
        entries = _cache.entries.copy()
        chosen = list(entries) if weights is None else entries.keys() & set(map(id, weights))
        counters: list[_Cache | _Entry] = (
            [_cache] if weights is None else [entries[k] for k in chosen]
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
    with _cache.lock:
        _cache.entries.clear()
        _cache.lookups = _cache.misses = 0


def shut_down() -> None:
    """Clear the cache and remove its optimizer hook, until it is next used."""
    with _cache.lock:
        clear_cache()
        if _cache.optimizer_hook is not None:
            _cache.optimizer_hook.remove()
            _cache.optimizer_hook = None
