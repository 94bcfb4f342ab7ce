"""What a function works on without being given it."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import Generator, Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Function = types.FunctionType | types.MethodType | functools.partial
Trainer = Optimizer | LRScheduler


def _globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_read(inner)


def _members(container: Any) -> list[Any]:
    """Whatever else it holds, such as a log or a data set, is not the model's."""
    if not isinstance(container, dict | list | tuple):
        return []
    items = container.values() if isinstance(container, dict) else container
    return [x for x in items if isinstance(x, nn.Module | Trainer)]


def reached_by(function: Any) -> list[Any]:
    """Its modules, tensors, optimizers and generators, and any function that it wraps."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        owner, code = function.__self__, getattr(function, "__code__", None)
        attributes = getattr(owner, "__dict__", {})
        return [owner, *_members([attributes.get(name) for name in code.co_names] if code else ())]
    found = [function.__globals__.get(name) for name in _globals_read(function.__code__)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    direct = [x for x in found if isinstance(x, nn.Module | Trainer | Tensor | Generator)]
    held = [member for container in found for member in _members(container)]
    return [*direct, *held, getattr(function, "__wrapped__", None)]


def parts_of(model: object) -> list[Any]:
    """The functions and the modules that a call of `model` is seen to run, itself first."""
    if isinstance(model, Function):
        return [model, *(part for held in reached_by(model) for part in parts_of(held))]
    if isinstance(model, nn.Module):
        return list(model.modules())
    return parts_of(getattr(model, "__dict__", {}).get("__wrapped__")) if callable(model) else []
