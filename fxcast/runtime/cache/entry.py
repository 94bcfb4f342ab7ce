"""The half copies of one parameter, and whether each still has the parameter's value."""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import unserializable_hook

from fxcast.formats.plain import Key
from fxcast.runtime.cache import sampling
from fxcast.runtime.cache.demand import Demand
from fxcast.torch_internals import memory, nn_modules

UNTRACKED = "its values changed"
"""Why a copy is stale, if only a sample shows it."""


class Use(NamedTuple):
    """What a copy is asked for."""

    dtype: torch.dtype
    stream: Hashable
    """Another stream could read a copy before it is written, or after it is freed."""
    is_sampled: bool
    is_recording: bool

    def key(self, format: Key) -> Hashable:
        """It names one of a weight's copies."""
        return self.dtype, self.stream, format

    def trains(self, weight: Tensor) -> bool:
        return self.is_recording and weight.requires_grad


class Copy:
    __slots__ = ("held", "held_version", "place", "sample", "storage", "version")

    def __init__(self, version: int, sample: "sampling.Sample | None") -> None:
        self.version, self.sample = version, sample
        self.held: Tensor | None = None

    def watch(self, tensor: Tensor) -> None:
        # Backward may save a view and drop the tensor, so it is the storage that is watched.
        self.storage = weakref.ref(tensor.untyped_storage())
        self.place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def hold(self, tensor: Tensor) -> None:
        # An eager half function can write to the copy that it is given.
        self.held, self.held_version = tensor, memory.version(tensor)

    def revive(self, dtype: torch.dtype) -> Tensor | None:
        if (storage := self.storage()) is None:
            return None
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *self.place)


class Entry:
    """It lasts for as long as its parameter stays in the same memory."""

    def __init__(
        self,
        weight: Tensor,
        forget: Callable[[int], None],
        on_gradient: Callable[[int, Tensor | None], None],
    ) -> None:
        key = id(weight)
        self._on_gradient = functools.partial(on_gradient, key)
        self.watchers = [
            weakref.ref(watched, lambda _: forget(key))
            for watched in (weight, weight.untyped_storage())
        ]
        self.address, self.shape, self.strides = weight.data_ptr(), weight.shape, weight.stride()
        self.on_host = sampling.is_on_host(weight)
        self.has_version = not weight.is_inference()
        self.obstacle = why_not_cached(weight)
        self.copies: dict[Hashable, Copy] = {}
        self.demands = collections.defaultdict[Hashable, Demand](Demand)
        self.why_absent = "it is new, or has moved"
        self.lookups = self.misses = 0
        self.has_optimizer = False
        self._unhook: Callable[[], object] | None = None
        if self.obstacle is None:
            self.probe = sampling.Probe(weight)

    def lies_as(self, weight: Tensor) -> bool:
        return (
            self.address == weight.data_ptr()
            and self.shape == weight.shape
            and self.strides == weight.stride()
        )

    def _may_be_stepped_by_hand(self, weight: Tensor, use: Use) -> bool:
        """Then even "frozen" compares its sample, or the weight would seem never to move."""
        return not self.has_optimizer and (bool(self.demands) or use.trains(weight))

    def new_copy(self, weight: Tensor, use: Use) -> Copy:
        """Made before the cast, so that a write from another thread makes it stale."""
        version = memory.version(weight) if self.has_version else 0
        self.why_absent = "it has no copy yet in this dtype and format, on this stream"
        if self.probe.start and not self.copies:
            self.probe = sampling.Probe(weight)
        # Comparing a sample on a device waits for it, which a training step should never do.
        takes_sample = self.on_host or (use.is_sampled and not use.trains(weight))
        return Copy(version, self.probe.sample() if takes_sample else None)

    def look_up(self, key: Hashable, weight: Tensor, use: Use) -> Tensor | str:
        """A copy's tensor, or why there is none. The caller compares a sample on a device."""
        if (copy := self.copies.get(key)) is None:
            return self.why_absent
        if self.has_version and copy.version != memory.version(weight):
            return self.drop_copies("it was written")
        if self.on_host and (use.is_sampled or self._may_be_stepped_by_hand(weight, use)):
            if self.probe.bits != copy.sample:
                return self.drop_copies(UNTRACKED)
        if (tensor := copy.revive(use.dtype) if copy.held is None else copy.held) is None:
            return "its copy was freed, since no backward needed it"
        if copy.held is not None and memory.version(tensor) != copy.held_version:
            return "its copy was written"
        if use.is_sampled and copy.sample is None:
            if copy.held is not None or not use.trains(weight):
                return "its copy has no sample to compare"
        if copy.held is None or use.is_recording:
            self.keep(key, tensor, weight, use)
        return tensor

    def keep(self, key: Hashable, tensor: Tensor, weight: Tensor, use: Use) -> None:
        """Hold a copy's tensor if it will be read again. If not, a pending backward still may."""
        # Only a sample shows an untracked write between two micro-batches, or a step by hand.
        can_be_checked = self.on_host or (self.has_optimizer and not use.is_sampled)
        if not use.trains(weight) or (
            can_be_checked and self.demands[key].outlasts_this_read(weight)
        ):
            self.copies[key].hold(tensor)
        else:
            self.copies[key].held = None
        if weight.requires_grad and not self.has_optimizer and not self._unhook:
            is_held = self.copies[key].held is not None
            if (is_held and self.is_in_training()) if self.on_host else use.is_recording:
                handle = weight.register_hook(unserializable_hook(self._on_gradient))
                self._unhook = weakref.finalize(self, handle.remove)

    def _remove_hook(self) -> None:
        if self._unhook:
            self._unhook()
            self._unhook = None

    def follow_gradient(self, weight: Tensor, grad: Tensor) -> None:
        """A step by hand may follow.

        On a device no sample would show it, and a graph that is kept can keep the copy alive. On
        the host, one along a sparse gradient could leave any fixed sample as it was.
        """
        if not self.on_host:
            self.drop_copies("it has a gradient, and no optimizer")
        elif not self.storages():
            self._remove_hook()
        elif grad.layout != torch.strided:
            self.drop_copies("its gradient has a sparse layout")
        elif (offset := sampling.offset_of_large_value(grad, self.strides)) is not None:
            self._move_probe(sampling.Probe(weight, through=offset))

    def _move_probe(self, probe: sampling.Probe) -> None:
        # The old samples are compared last, so that another thread's write cannot slip between.
        sample = probe.sample()
        if any(self.probe.bits != copy.sample for copy in self.copies.values()):
            self.drop_copies(UNTRACKED)
        self.probe = probe
        for copy in self.copies.values():
            copy.sample = sample

    def note_step(self) -> None:
        self.has_optimizer = True
        self.drop_copies("an optimizer stepped")
        self._remove_hook()

    def drop_copies(self, reason: str) -> str:
        """The weight has a new value."""
        self.copies.clear()
        for demand in self.demands.values():
            demand.restart()
        self.why_absent = reason
        return reason

    def is_in_training(self) -> bool:
        """Whether its present value has been read for a backward."""
        return any(demand.rounds for demand in self.demands.values())

    def storages(self) -> list[torch.UntypedStorage]:
        return [x for copy in self.copies.values() if (x := copy.storage()) is not None]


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
