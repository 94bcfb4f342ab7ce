"""Intercept `apply` of the user's autograd functions, for which torch has no hook."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.autograd import Function

from fxcast.torch_internals import patches, regions

Apply = Callable[..., Any]


def is_apply(function: Apply) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, Function):
        return function.__name__ == "apply"
    return getattr(function, "__qualname__", None) == "Function.apply"


class _Descriptor:
    def __init__(self, wrap: Callable[[Apply, object], Apply]) -> None:
        self.original, self.wrap = vars(Function)["apply"], wrap

    @regions.never_a_frame
    def __get__(self, instance: object, owner: type) -> Apply:
        apply = self.original.__get__(instance, owner)
        is_users = not owner.__module__.startswith(("torch.", "fxcast."))
        return self.wrap(apply, regions.frame_callback()) if is_users else apply


def intercepting(without: str, wrap: Callable[[Apply, object], Apply]) -> patches.Patch:
    """`Kernel.apply` becomes `wrap(Kernel.apply, callback)`, with the caller's frame callback."""

    def apply(undo: contextlib.ExitStack) -> None:
        patches.replace(undo, Function, "apply", _Descriptor(wrap))

    relies_on = ["torch.autograd:Function.apply.__self__"]
    return patches.Patch("autograd: intercept Function.apply", without, apply, relies_on)
