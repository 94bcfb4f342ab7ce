"""Make Triton's interpreter as strict as a GPU.

As shipped it treats bfloat16 as integers, lets stray addresses through, and reads masked lanes
as zero. It has no threads that could race, and no libdevice. It has no public hooks either, so this
replaces private methods.
"""

import dataclasses
import functools
import re

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fxcast.kernels.scan import pointwise

_IN_TORCH = {"nearbyint": torch.round, "ilogb": lambda x: x.frexp().exponent - 1}


def _from_libdevice(name, *operands):
    operands = tl.broadcast(*operands) if len(operands) == 2 else operands
    function = _IN_TORCH.get(name) or getattr(torch, name)
    result = function(*(torch.tensor(x.handle.data).double() for x in operands)).float()
    return tl.tensor(TensorHandle(result.numpy(), tl.float32), operands[0].type)


def _to_float32(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(values):
    rounded = torch.tensor(np.asarray(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _tensors(args):
    for arg in args:
        if isinstance(arg, tuple):
            yield from _tensors(arg)
        elif isinstance(arg, torch.Tensor) and arg.numel():
            yield arg


def _addresses(tensor):
    offsets = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    elements = offsets.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor.untyped_storage().data_ptr() + elements.flatten().numpy() * tensor.itemsize


class Races:
    """Any thread may get any lane, so only a barrier orders two accesses within an instance."""

    def __init__(self):
        self.touched, self.by_instance, self.by_others = ((set(), set()) for _ in range(3))

    def note(self, addresses, writes):
        for read, written in (self.touched, self.by_others):
            if not written.isdisjoint(addresses) or (writes and not read.isdisjoint(addresses)):
                raise RuntimeError("two accesses race for an address")
        self.touched[writes].update(addresses)
        self.by_instance[writes].update(addresses)

    def pass_barrier(self):
        self.touched = set(), set()

    def start_instance(self):
        for others, own in zip(self.by_others, self.by_instance, strict=True):
            others.update(own)
        self.touched, self.by_instance = (set(), set()), (set(), set())


class Strict:
    """Each method takes the interpreter's own as `original`."""

    def launch(self, original, executor, *args, **kwargs):
        self.addresses = np.unique(np.concatenate([_addresses(x) for x in _tensors(args)]))
        self.patched = set()
        # The handwritten kernels update a lane in place, and know which thread has it.
        self.races = Races() if executor.fn.__name__ == "scan" else None
        with np.errstate(all="ignore"):
            return original(executor, *args, **kwargs)

    def patch_language(self, original, function):
        # The interpreter does this at every call of a helper, which takes most of its time.
        if function.__module__ not in self.patched:
            self.patched.add(function.__module__)
            return original(function)

    def patch_tensor(self, original, tensor, scope):
        original(tensor, scope)
        # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    def start_instance(self, original, builder, *place):
        if self.races:
            self.races.start_instance()
        original(builder, *place)

    def barrier(self, original, builder):
        if self.races:
            self.races.pass_barrier()

    def check_addresses(self, pointers, mask, writes):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        nearest = np.searchsorted(self.addresses, used.astype(np.int64))
        if (self.addresses.take(nearest, mode="clip") != used.astype(np.int64)).any():
            raise IndexError("an address is no element of the kernel's arguments")
        if self.races:
            self.races.note(used.tolist(), writes)

    def load(self, original, builder, pointers, mask, other, *rest):
        self.check_addresses(pointers, mask, writes=False)
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating():
            undefined = TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
            other = builder.cast_impl(undefined, dtype)
        return original(builder, pointers, mask, other, *rest)

    def store(self, original, builder, pointers, value, mask, *rest):
        self.check_addresses(pointers, mask, writes=True)
        return original(builder, pointers, value, mask, *rest)

    def cast(self, original, builder, source, dtype):
        if dtype.scalar == tl.bfloat16:
            return _to_bfloat16(_to_float32(source).data)
        return original(builder, _to_float32(source), dtype)

    def binary(self, original, builder, left, right, op):
        if left.dtype.scalar in (tl.float16, tl.bfloat16):
            raise TypeError("arithmetic in half precision")
        return original(builder, left, right, op)

    def dot(self, original, builder, left, right, *rest):
        return original(builder, _to_float32(left), _to_float32(right), *rest)


def make_strict(monkeypatch):
    # These checks are slow, and the interpreter drops their verdicts.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    for name in re.findall(r"libdevice\.(\w+)", " ".join(x.triton for x in pointwise.OPS.values())):
        monkeypatch.setattr(libdevice, name, functools.partial(_from_libdevice, name))
    strict = Strict()
    for owner, name, replacement in [
        (interpreter.GridExecutor, "__call__", strict.launch),
        (interpreter, "_patch_lang", strict.patch_language),
        (interpreter, "_patch_lang_tensor", strict.patch_tensor),
        (InterpreterBuilder, "create_masked_load", strict.load),
        (InterpreterBuilder, "create_masked_store", strict.store),
        (InterpreterBuilder, "set_grid_idx", strict.start_instance),
        (InterpreterBuilder, "create_barrier", strict.barrier),
        (InterpreterBuilder, "cast_impl", strict.cast),
        (InterpreterBuilder, "binary_op", strict.binary),
        (InterpreterBuilder, "create_dot", strict.dot),
    ]:
        bound = functools.partial(replacement, getattr(owner, name))
        monkeypatch.setattr(owner, name, lambda *args, _call=bound, **kw: _call(*args, **kw))
