"""The half copies of one parameter, and whether each still has the parameter's value."""

import weakref
from array import array
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import Parameter

from fxcast.runtime.cache import sampling
from fxcast.torch_internals import memory, nn_modules


class Copy:
    __slots__ = ("held", "held_version", "place", "sample", "storage", "version")

    def __init__(self, version: int, sample: "array[int] | Tensor | None") -> None:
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

    def __init__(self, weight: Tensor, owner: dict[int, "Entry"]) -> None:
        key = id(weight)
        self.watchers = [
            weakref.ref(watched, lambda _: owner.pop(key, None))
            for watched in (weight, weight.untyped_storage())
        ]
        self.address, self.shape, self.strides = weight.data_ptr(), weight.shape, weight.stride()
        self.on_host = sampling.is_on_host(weight)
        self.has_version = not weight.is_inference()
        self.obstacle = why_not_cached(weight)
        self.copies: dict[Hashable, Copy] = {}
        self.why_absent = "it is new, or has moved"
        self.lookups = self.misses = 0
        if self.obstacle is None:
            self.probe = sampling.probe(weight)

    def new_copy(self, weight: Tensor, is_sampled: bool, is_training: bool) -> Copy:
        """Made before the cast, so that a write from another thread makes it stale."""
        version = memory.version(weight) if self.has_version else 0
        self.why_absent = "it has no copy yet in this dtype and format, on this stream"
        if is_sampled and self.on_host:
            return Copy(version, array("i", self.probe.tobytes()))
        # Comparing a sample waits for the device, which a training step should never do.
        return Copy(version, self.probe.clone() if is_sampled and not is_training else None)

    def look_up(
        self, copy: Copy, weight: Tensor, dtype: torch.dtype, is_sampled: bool, is_training: bool
    ) -> Tensor | str:
        """The copy's tensor, or why that is stale. The caller compares a sample on a device."""
        if self.has_version and copy.version != memory.version(weight):
            return "it was written"
        if (tensor := copy.revive(dtype) if copy.held is None else copy.held) is None:
            return "its copy was freed, since no backward needed it"
        if copy.held is not None and memory.version(tensor) != copy.held_version:
            return "its copy was written"
        if is_sampled and self.on_host:
            if self.probe != copy.sample:
                return "its values changed"
        elif is_sampled and copy.sample is None and (copy.held is not None or not is_training):
            return "its copy has no sample to compare"
        if is_training:
            copy.held = None
        elif copy.held is None:
            copy.hold(tensor)
        return tensor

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
