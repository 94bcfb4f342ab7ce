"""Intercept what autograd has no hook for: `apply` of the user's functions, and its errors."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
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


def hearing_of_errors(without: str, hear: Callable[[RuntimeError], None]) -> patches.Patch:
    """`hear` gets each error of `backward` and `autograd.grad` on its way to the caller."""

    def apply(undo: contextlib.ExitStack) -> None:
        original = torch.autograd._engine_run_backward

        @regions.never_a_frame
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except RuntimeError as error:
                hear(error)
                raise

        patches.replace(undo, torch.autograd, "_engine_run_backward", run_backward)

    relies_on = ["torch.autograd:_engine_run_backward"]
    return patches.Patch("autograd: explain a failed backward", without, apply, relies_on)
