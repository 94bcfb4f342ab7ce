"""Undo what running a model did to it, to its arguments and to the random generators.

Everything is put back in place, because a copy of the model would lose its ties to the closures,
globals and arguments that share its tensors.
"""

import array
import collections
import contextlib
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxcast.diagnose import closures

Undo = Callable[[], None]
_LARGEST_ARRAY = 16 << 20
"""In bytes. A larger array is taken for data, and not copied."""


def _random_state() -> Undo:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def undo() -> None:
        random.setstate(python)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)
        np.random.set_state(numpy)

    return undo


def _numpy_generator_state(generator: Any) -> Undo:
    if hasattr(generator, "get_state"):
        return functools.partial(generator.set_state, generator.get_state())
    bits = getattr(generator, "bit_generator", None)
    return functools.partial(setattr, bits, "state", bits.state) if bits else lambda: None


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    undo = _random_state()
    try:
        yield
    finally:
        undo()


def _tensor_state(tensor: Tensor, keeps_weights: bool) -> Undo:
    if nn.parameter.is_lazy(tensor):
        raise ValueError("the model has a lazy module that is not initialized. Call it once first")
    memory, was_leaf, requires_grad = tensor.detach(), tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if was_leaf else None
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    is_plain = is_dense and type(memory) is Tensor
    is_kept = is_plain and (keeps_weights or not isinstance(tensor, nn.Parameter))
    # On the CPU, where a second copy of the weights is most likely to fit.
    values = memory.to("cpu", copy=True) if is_kept else None

    def undo() -> None:
        if was_leaf and not tensor.is_leaf:
            tensor.detach_()
        if is_plain and (tensor.shape != memory.shape or tensor.data_ptr() != memory.data_ptr()):
            tensor.data = memory
        # Needless writes would end cached casts, and fail a backward that is still pending.
        if values is not None and not _is_same(memory.cpu(), values):
            with torch.inference_mode(memory.is_inference()):
                # Batch norm writes its statistics with no new version, and backward counts on that.
                (memory if isinstance(tensor, nn.Parameter) else memory.data).copy_(values)
        if was_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if was_leaf and tensor.grad is not grad:
            tensor.grad = grad

    return undo


def _is_same(now: Tensor, before: Tensor) -> bool:
    return torch.equal(now, before) or bool(
        ((now == before) | (now.isnan() & before.isnan())).all()
    )


def _array_state(values: np.ndarray) -> Undo:
    before = values.copy()

    def undo() -> None:
        if values.shape == before.shape and values.tobytes() != before.tobytes():
            if values.flags.writeable:
                values[...] = before

    return undo


def _buffer_state(values: Any) -> Undo:
    kind: Any = bytearray if isinstance(values, bytearray) else array.array  # Not a subclass.
    before = kind.__getitem__(values, slice(None))

    def undo() -> None:
        if memoryview(values).tobytes() != bytes(before):
            kind.__setitem__(values, slice(None), before)

    return undo


def _filled_slots(owner: object) -> dict[Any, Any]:
    """The values by their descriptors, which a frozen dataclass does not guard."""
    members = (vars(cls).values() for cls in type(owner).__mro__ if "__slots__" in vars(cls))
    filled = {}
    for slot in filter(inspect.ismemberdescriptor, itertools.chain(*members)):
        with contextlib.suppress(AttributeError, TypeError):  # It is empty, or another type's.
            filled[slot] = slot.__get__(owner)
    return filled


def _put_back_slots(owner: object, before: dict[Any, Any]) -> None:
    for slot in _filled_slots(owner).keys() - before.keys():
        slot.__delete__(owner)
    for slot, value in before.items():
        slot.__set__(owner, value)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _container_state(container: Any) -> Undo:
    before = _contents(container)

    def undo() -> None:
        if list(map(id, _contents(container))) == list(map(id, before)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, item in zip(before[::2], before[1::2], strict=True):
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(before)

    return undo


class Snapshot:
    def __init__(self, keeps_weights: bool = True) -> None:
        """Without `keeps_weights` no parameter is copied. To undo a write, add an alias first."""
        self._keeps_weights = keeps_weights
        self._seen: dict[int, Any] = {}
        self._undo = [_random_state()]

    def add(self, value: Any, depth: int) -> None:
        """Remember `value` and what it holds.

        Plain objects, such as a cache of keys and values, are entered to `depth` only: further on
        lie trainers, loggers and data sets, which other threads may be changing.
        """
        if isinstance(value, str | int | float | type | None) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        held: Iterable[Any] = ()
        if (
            isinstance(value, array.array | bytearray)
            and memoryview(value).nbytes <= _LARGEST_ARRAY
        ):
            self._undo.append(_buffer_state(value))
        if isinstance(value, Tensor):
            self._undo.append(_tensor_state(value, self._keeps_weights))
            held = [value.grad] if value.is_leaf else []
        elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
            self._undo.append(_array_state(np.asarray(value)))
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif type(value).__module__.startswith("numpy.random"):
            self._undo.append(_numpy_generator_state(value))
        elif isinstance(value, dict | list | set | collections.deque):
            self._undo.append(_container_state(value))
            held = _contents(value)
        elif isinstance(value, tuple):
            held = value
        elif isinstance(value, nn.Module):
            held, depth = self._attributes(value), 1
        elif isinstance(value, closures.Trainer):
            held, depth = [vars(value)], 0
        elif isinstance(value, closures.Function):
            held = closures.reached_by(value)
        elif depth and not inspect.ismodule(value):
            held, depth = self._attributes(value), depth - 1
        for item in held:
            self.add(item, depth)
        if depth and isinstance(value, dict | list | set | collections.deque | np.ndarray):
            for item in self._attributes(value):  # Those of a subclass, such as a ring's position.
                self.add(item, depth - 1)

    def _attributes(self, owner: object) -> list[Any]:
        slots = _filled_slots(owner)
        if hasattr(type(owner), "__slots__"):
            self._undo.append(functools.partial(_put_back_slots, owner, slots))
        return [getattr(owner, "__dict__", None), *slots.values()]

    def restore(self) -> None:
        for undo in self._undo:
            undo()
