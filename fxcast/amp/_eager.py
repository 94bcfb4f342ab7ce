"""What a rule does in eager code after `init()`: it casts the arguments of a call."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxcast import cache, casts
from fxcast.capture import regions
from fxcast.casts import HALF_DTYPES

_CASTABLE = (torch.float32, *HALF_DTYPES)


@dataclass(frozen=True, eq=False)
class Handle:
    """The settings that `init()` was given."""

    enable_caching: bool
    verbose: bool

    def is_active(self) -> bool:
        """As in apex.amp: true until `reset()`, or the next `init()`."""
        return session.handle is self


class _Session:
    def __init__(self) -> None:
        self.handle: Handle | None = None


session = _Session()


def _dtypes(value: Any) -> list[torch.dtype]:
    if isinstance(value, Tensor):
        return [value.dtype]
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [dtype for item in items for dtype in _dtypes(item)]
    return []


def _cast_nested(rule: str, arguments: Any, convert: Callable[..., Tensor]) -> Any:
    if rule == "promote" and sum(dtype in _dtypes(arguments) for dtype in _CASTABLE) < 2:
        return arguments
    sources = (torch.float32,) if rule == "half" else HALF_DTYPES
    target = torch.float16 if rule == "half" else torch.float32

    def visit(value: Any) -> Any:
        # Unlike pytree's map, this keeps a container with nothing to cast: the callee may fill it.
        if not any(dtype in sources for dtype in _dtypes(value)):
            return value
        if isinstance(value, Tensor):
            return convert(value, target)
        if isinstance(value, dict):
            result = {} if type(value) is dict else copy.copy(value)
            for key, item in value.items():
                result[key] = visit(item)
            return result
        items = [visit(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

    return visit(arguments)


def cast_traced(rule: str, arguments: Any) -> Any:
    """The casts of `cast`, in a form that Dynamo can trace for another backend."""
    return _cast_nested(rule, arguments, lambda source, dtype: source.to(dtype))


class Cast(NamedTuple):
    """A cast argument, with its version and its autograd node from before the call."""

    source: Tensor
    result: Tensor
    version: int
    history: object


Casts = list[Cast]


def cast(rule: str, name: str, arguments: Any, handle: Handle) -> tuple[Any, Casts]:
    """The arguments in the rule's dtype, and the casts that this took."""
    made: Casts = []

    def convert(source: Tensor, dtype: torch.dtype) -> Tensor:
        for earlier, result, *_ in made:
            if earlier is source:
                return result
        result = _convert(source, dtype, handle)
        if handle.verbose:
            print(f"{name}: {source.dtype} -> {result.dtype}, shape {tuple(source.shape)}")
        made.append(Cast(source, result, result._version, result.grad_fn))
        return result

    return _cast_nested(rule, arguments, convert), made


def _convert(source: Tensor, dtype: torch.dtype, handle: Handle) -> Tensor:
    is_weight = isinstance(source, nn.Parameter) and dtype in HALF_DTYPES
    if handle.enable_caching and is_weight and not casts.in_autocast(source):
        (half,) = cache.half_copies([source], dtype, "auto")
        if not half.is_inference():
            return casts.reuse(source, half)
    if not torch.is_inference_mode_enabled():
        return source.to(dtype)
    # An inference tensor has no version, by which `write_back` could tell that it was written.
    with torch.inference_mode(False), torch.no_grad():
        return source.to(dtype)


@regions.untraced
def write_back(made: Casts) -> None:
    """Pass on what the call wrote into its cast arguments."""
    for source, result, version, history in made:
        if result._version == version:
            continue
        if result.grad_fn is not history:
            source.copy_(result)
            continue
        with torch.no_grad():
            # Elements that the call left alone keep their precision.
            source.copy_(torch.where(result == source.to(result.dtype), source, result))
