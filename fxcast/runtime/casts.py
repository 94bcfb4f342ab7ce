"""The casts that a transformed graph calls.

Each looks at its tensor when it runs, because `symbolic_trace` knows no dtypes. Inside the
caller's own `torch.autocast` region they do nothing, and autocast decides.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.node import map_aggregate

from fxcast.torch_internals import dispatcher, regions, subclasses

HALF_DTYPES = (torch.float16, torch.bfloat16)

# Float32 values of this size are 8 apart, so adding an attention score no longer changes them.
_ABSORBS_SCORES = 2.0**26

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    """Stay one node when FX traces a graph that calls `function`, as unpickling one does."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for arg in args:
            first = arg[0] if isinstance(arg, list) and arg else arg
            if isinstance(first, Proxy):
                return first.tracer.create_proxy("call_function", wrapper, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, wrapper)


def in_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    # Dynamo in torch 2.11 cannot trace the query, so the usual devices skip it.
    is_available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    return is_available and torch.is_autocast_enabled(device)


def _each_tensor(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return map_aggregate(value, lambda x: function(x) if isinstance(x, Tensor) else x)
    return value


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not subclasses.overrides_ops(tensor)


def is_understood(tensor: Tensor) -> bool:
    """Whether it can be cast, and given to fxcast's linear kernel."""
    return is_plain(tensor) or subclasses.is_distributed(tensor)


def is_narrowed(tensor: Any) -> bool:
    is_float32 = isinstance(tensor, Tensor) and tensor.dtype == torch.float32
    return is_float32 and is_understood(tensor) and not in_autocast(tensor)


def records_gradient(tensor: Any) -> bool:
    """Whether a backward of ours will be run. Export keeps none, and `torch.func` calls none."""
    return (
        isinstance(tensor, Tensor)
        and tensor.requires_grad
        and torch.is_grad_enabled()
        and not (dispatcher.in_function_transform() or in_autocast(tensor))
        and not (dispatcher.is_exporting() or torch.jit.is_tracing())
    )


@traceable
def narrow(value: Any, dtype: torch.dtype) -> Any:
    """Round float32 tensors to `dtype`, and leave everything else."""
    return _each_tensor(value, lambda x: x.to(dtype) if is_narrowed(x) else x)


@traceable
def widen(value: Any, traced: torch.dtype | None, may_be_wide: bool = False) -> Any:
    """Give half tensors the dtype that they had in the original program.

    One that `may_be_wide` has passed the exit of its region, even if that dtype is half too.
    """
    if may_be_wide and traced in HALF_DTYPES:
        return narrow(value, traced)
    return _each_tensor(
        value,
        lambda x: x.to(traced) if traced and x.dtype in HALF_DTYPES and not in_autocast(x) else x,
    )


@traceable
def half_or_source(
    halves: list[Any], sources: list[Any], rounded: list[Any], dtype: torch.dtype
) -> list[Any]:
    """An op's operands: `halves`, unless one that was to be `rounded` could not be."""
    for x in rounded:
        if not isinstance(x, Tensor):
            continue
        if not is_plain(x) or (x.dtype != dtype and (x.is_floating_point() or x.is_complex())):
            is_wide = any(getattr(y, "dtype", None) == torch.float32 for y in sources)
            return [widen(y, torch.float32 if is_wide else None) for y in sources]
    return halves


@traceable
def traced_dtype(*operands: Any) -> torch.dtype | None:
    """The dtype that an op gives from these operands, or dtypes, before any is narrowed."""
    found: list[Any] = []
    map_aggregate(operands, lambda x: found.append(x.dtype if isinstance(x, Tensor) else x))
    floating = [x for x in found if isinstance(x, torch.dtype) and x.is_floating_point]
    return functools.reduce(torch.promote_types, floating) if floating else None


class _Reuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, copy: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return copy.detach()

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.float(), None


@traceable
def reuse(source: Any, copy: Any) -> Any:
    """The value of `copy`, an earlier cast of `source`, with its own gradient edge to `source`."""
    if isinstance(source, tuple | list):
        return [reuse(*pair) for pair in zip(source, copy, strict=True)]
    if copy is source or not is_narrowed(source):
        return source
    # Export keeps no custom backward, and `torch.func` would need one of its own.
    if dispatcher.in_function_transform() or dispatcher.is_exporting():
        return source.to(copy.dtype)
    if source.requires_grad and torch.is_grad_enabled():
        return _Reuse.apply(source, copy)
    return copy.detach() if copy.requires_grad else copy


@traceable
def narrow_mask(mask: Any, dtype: torch.dtype) -> Any:
    """An additive attention mask in half, with the same softmax and no new infinity."""
    if not is_narrowed(mask):
        return mask
    if mask.numel():
        mask = mask - mask.detach().amax(-1, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    return torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min)).to(dtype)


@traceable
def mute_masked_rows(query: Tensor, mask: Any) -> Tensor:
    """Zero the queries whose scores a huge finite mask would absorb, so they attend evenly."""
    if not is_narrowed(mask) or not mask.numel():
        return query
    is_absorbed = mask.amax(-1, keepdim=True) < -_ABSORBS_SCORES
    return query - torch.where(is_absorbed, query.detach(), 0.0)
