"""The private torch APIs that fxcast uses outside `capture`."""

import contextlib
import sys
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


def is_recording_ops() -> bool:
    """Whether a tracer or a dispatch mode sees the ops that run now."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or in_function_transform()
    )


def borrow_memory(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The memory of a dense tensor, as a storage that does not keep it alive."""
    return torch._C._construct_storage_from_data_pointer(  # type: ignore[return-value]
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )


def is_fsdp_parameter(parameter: torch.Tensor) -> bool:
    if getattr(parameter, "_fsdp_flattened", False):
        return True
    # FSDP2 gathers into a plain Parameter, which only its own state can identify.
    registry = sys.modules.get("torch.distributed._composable_state")
    states = [ref() for ref in list(registry._module_state_mapping.values())] if registry else []
    return any(
        getattr(managed, "_unsharded_param", None) is parameter
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None)
        or [getattr(state, "_fsdp_param_group", None)]
        for managed in getattr(group, "fsdp_params", ())
    )
