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
from fxcast.runtime.frozen import FrozenWeight

Undo = Callable[[], object]
_LARGEST_ARRAY = 16 << 20
"""In bytes. A larger array is taken for data, and not copied."""
_Generator = (
    torch.Generator
    | random.Random
    | np.random.RandomState
    | np.random.Generator
    | np.random.BitGenerator
)
_Container = dict | list | set | collections.deque


def _random_state() -> Undo:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def undo() -> None:
        random.setstate(python)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)
        np.random.set_state(numpy)

    return undo


def _generator_state(generator: Any) -> Undo:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state())  # type: ignore[arg-type]
    if isinstance(generator, random.Random):
        twister: Any = super(random.Random, generator)  # A subclass may refuse to give a state.
        return functools.partial(twister.setstate, twister.getstate())
    bits = getattr(generator, "bit_generator", generator)
    return functools.partial(setattr, bits, "state", bits.state)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    undo = _random_state()
    try:
        yield
    finally:
        undo()


def _place(tensor: Tensor) -> tuple[torch.Size, int]:
    return tensor.shape, tensor.data_ptr()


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
        has_moved = is_plain and _place(tensor) != _place(memory)
        if has_moved or isinstance(tensor, FrozenWeight):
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


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, Tensor):
        return [value.grad] if value.is_leaf else []
    if isinstance(value, closures.Function):
        return closures.reached_by(value)
    return _contents(value) if isinstance(value, _Container | tuple) else ()


class Snapshot:
    def __init__(self, keeps_weights: bool = True) -> None:
        """Without `keeps_weights` no parameter is copied. To undo a write, add an alias first."""
        self._keeps_weights = keeps_weights
        self._seen: dict[int, tuple[Any, int]] = {}
        """By `id`: the value, which keeps that unique, and the depth to which it was entered."""
        self._undo = [_random_state()]

    def add(self, value: Any, depth: int) -> None:
        """Remember `value` and what it holds.

        Plain objects, such as a cache of keys and values, are entered to `depth` only: further on
        lie trainers, loggers and data sets, which other threads may be changing.
        """
        if isinstance(value, str | int | float | type | None) or inspect.ismodule(value):
            return
        if isinstance(value, nn.Module):
            depth = 2
        elif isinstance(value, closures.Trainer | _Generator):
            depth = 1
        if id(value) not in self._seen:
            self._keep_values(value)
        elif depth <= self._seen[id(value)][1]:
            return
        self._seen[id(value)] = value, depth
        for item in _items(value):
            self.add(item, depth)
        if depth and not isinstance(value, Tensor | closures.Function):
            for item in self._attributes(value):
                self.add(item, depth - 1)

    def _keep_values(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._undo.append(_tensor_state(value, self._keeps_weights))
        elif isinstance(value, _Container):
            self._undo.append(_container_state(value))
        elif isinstance(value, _Generator):
            self._undo.append(_generator_state(value))
        elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
            self._undo.append(_array_state(np.asarray(value)))
        elif isinstance(value, array.array | bytearray):
            if memoryview(value).nbytes <= _LARGEST_ARRAY:
                self._undo.append(_buffer_state(value))

    def _attributes(self, owner: object) -> list[Any]:
        slots = _filled_slots(owner)
        if hasattr(type(owner), "__slots__"):
            self._undo.append(functools.partial(_put_back_slots, owner, slots))
        try:  # Without `__getattr__`, which may take the name for a key.
            return [type(owner).__getattribute__(owner, "__dict__"), *slots.values()]
        except AttributeError:
            return [*slots.values()]

    def restore(self) -> None:
        for undo in self._undo:
            undo()
