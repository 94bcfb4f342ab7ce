"""Half arguments for an `autograd.Function` that Dynamo could not trace.

Such a function runs between graphs, where no pass sees it. Casting the arguments of the half
function around it would not do: that may also use float32 tensors which it was not given.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from fxcast.amp import _eager
from fxcast.policy import options, rules
from fxcast.runtime import casts
from fxcast.torch_internals import regions
from fxcast.torch_internals.backends import options_of

_APPLY = vars(Function)["apply"]


def is_apply(function: Callable[..., Any]) -> bool:
    owner = getattr(function, "__self__", None)
    is_bound = isinstance(owner, type) and issubclass(owner, Function)
    return function.__name__ == "apply" if is_bound else function is getattr(_APPLY, "__func__", 0)


@regions.untraced
def in_half(apply: Callable[..., Any], callback: object) -> Callable[..., Any]:
    """`apply`, with casts around it if it is under a half rule between fxcast's graphs."""
    if rules.ambient.rule != "half" or not regions.between_fxcast_graphs(callback):
        return apply
    return functools.partial(_call, apply, options.parse(options_of(callback)).policy.dtype)


@regions.untraced
def _call(apply: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    narrowed = _eager.CastArguments("half", (args, kwargs), dtype)
    args, kwargs = narrowed.arguments
    result = apply(*args, **kwargs)
    narrowed.write_back()
    return casts.widen(result, torch.float32 if narrowed.casts else None)


class _Apply:
    """Stands in for `Function.apply`. Dynamo, and all code outside a half rule, get torch's own."""

    @regions.never_a_frame
    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        apply = _APPLY.__get__(instance, owner)
        # Those of torch, such as checkpointing, are no kernels.
        is_users = not owner.__module__.startswith(("torch.", "fxcast."))
        return in_half(apply, regions.frame_callback()) if is_users else apply


def install() -> None:
    if vars(Function)["apply"] is _APPLY:
        Function.apply = _Apply()  # type: ignore[method-assign, assignment]


def uninstall() -> None:
    if isinstance(vars(Function)["apply"], _Apply):
        Function.apply = _APPLY  # type: ignore[method-assign]
