"""The private torch APIs that fxcast uses outside `capture`."""

import contextlib
from collections.abc import Iterator

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]

_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Let autograd record inside an op's kernel, where the dispatcher has switched it off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    return (
        torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0  # type: ignore[attr-defined]
    )
