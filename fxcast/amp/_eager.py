"""What a rule does in eager code after `init()`: it casts the arguments of a call."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fxcast.runtime import cache, casts
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import memory, regions

if TYPE_CHECKING:
    from fxcast.amp._apex import Training

_CASTABLE = (torch.float32, *HALF_DTYPES)


@dataclass(frozen=True, eq=False)
class Settings:
    """What `init()` was given."""

    enable_caching: bool
    verbose: bool


class _Session:
    def __init__(self) -> None:
        self.handle: Settings | None = None
        self.training: Training | None = None


session = _Session()


def _dtypes(value: Any) -> list[torch.dtype]:
    if isinstance(value, Tensor):
        return [value.dtype]
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [dtype for item in items for dtype in _dtypes(item)]
    return []


def _cast_nested(
    rule: str,
    arguments: Any,
    convert: Callable[[Tensor], Tensor],
    copied: list[tuple[Any, Any]],
) -> Any:
    """Each list and dict that had to be copied goes in `copied`, before its copy."""
    if rule == "promote" and sum(dtype in _dtypes(arguments) for dtype in _CASTABLE) < 2:
        return arguments
    sources = (torch.float32,) if rule == "half" else HALF_DTYPES

    def visit(value: Any) -> Any:
        if not any(dtype in sources for dtype in _dtypes(value)):
            return value
        if isinstance(value, Tensor):
            return convert(value)
        if isinstance(value, tuple):
            items = [visit(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        result: Any
        if isinstance(value, dict):
            result = {} if type(value) is dict else copy.copy(value)
            for key, item in value.items():
                result[key] = visit(item)
        else:
            result = type(value)([visit(item) for item in value])
        copied.append((value, result))
        return result

    return visit(arguments)


def _target(rule: str, half: torch.dtype = torch.float16) -> torch.dtype:
    return half if rule == "half" else torch.float32


def cast_traced(rule: str, arguments: Any) -> Any:
    """The casts of `CastArguments`, in a form that Dynamo can trace."""
    return _cast_nested(rule, arguments, lambda source: source.to(_target(rule)), [])


class _Cast(NamedTuple):
    """A cast argument, with its version and its autograd node from before the call."""

    source: Tensor
    result: Tensor
    version: int
    history: object


class CastArguments:
    """A call's arguments in a rule's dtype, and the way back for what the call writes to them."""

    def __init__(self, rule: str, arguments: Any, half: torch.dtype = torch.float16) -> None:
        self._dtype = _target(rule, half)
        self.casts: dict[int, _Cast] = {}
        self._copied: list[tuple[Any, Any]] = []
        self.arguments = _cast_nested(rule, arguments, self._cast, self._copied)
        self._contents = [copy.copy(container) for _, container in self._copied]

    def _cast(self, source: Tensor) -> Tensor:
        if id(source) not in self.casts:
            result = _convert(source, self._dtype)
            self.casts[id(source)] = _Cast(source, result, memory.version(result), result.grad_fn)
        return self.casts[id(source)].result

    @regions.untraced
    def write_back(self, has_statistics: bool = False) -> None:
        """With `has_statistics`, the call may have written vectors without a change of version."""
        for source, result, version, history in self.casts.values():
            is_buffer = source.dim() == 1 and type(source) is Tensor and not source.requires_grad
            if memory.version(result) != version or (has_statistics and is_buffer):
                _write(source, result, is_recorded=result.grad_fn is not history)
        originals = {id(cast.result): cast.source for cast in self.casts.values()}
        originals |= {id(container): original for original, container in self._copied}
        for (original, container), before in zip(self._copied, self._contents, strict=True):
            if _identities(container) != _identities(before):
                _refill(original, container, originals)


def _identities(container: Any) -> list[Any]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(item)) for key, item in items]


def _refill(original: Any, container: Any, originals: dict[int, Any]) -> None:
    original.clear()
    if isinstance(container, dict):
        original.update({key: originals.get(id(x), x) for key, x in container.items()})
    else:
        original.extend(originals.get(id(x), x) for x in container)


def _write(source: Tensor, result: Tensor, is_recorded: bool) -> None:
    with torch.no_grad():
        # Elements that the call left alone keep their precision.
        values = torch.where(result == source.to(result.dtype), source, result)
    if is_recorded:
        source.copy_(result)
    with torch.no_grad():
        source.copy_(values)


def _convert(source: Tensor, dtype: torch.dtype) -> Tensor:
    caches = session.handle is not None and session.handle.enable_caching
    is_weight = isinstance(source, nn.Parameter) and casts.is_plain(source) and dtype in HALF_DTYPES
    if caches and is_weight and not casts.in_autocast(source):
        (half,) = cache.half_copies([source], dtype, "auto")
        if not half.is_inference():
            return casts.reuse(source, half)
    if not torch.is_inference_mode_enabled():
        return source.to(dtype)
    # An inference tensor has no version, by which `write_back` could tell that it was written.
    with torch.inference_mode(False), torch.no_grad():
        return source.to(dtype)
