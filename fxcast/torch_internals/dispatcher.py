"""Where torch sends an op: autograd, autocast, modes and tracers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad

from fxcast.torch_internals import regions

below_autograd = torch._C._AutoDispatchBelowAutograd


any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]


any_autocast_enabled = torch._C._is_any_autocast_enabled


_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)


_PLAIN_CPU_KEYS = DispatchKeySet(DispatchKey.AutogradCPU) | DispatchKeySet(DispatchKey.CPU)


leads_straight_to_cpu = _PLAIN_CPU_KEYS.__eq__
"""Whether no mode, subclass or fallback is among the dispatch keys of an autograd kernel."""


backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]


is_batch_of_gradients = torch._C._functorch.is_legacy_batchedtensor  # type: ignore[attr-defined]
"""As `is_grads_batched` and a vectorized `jacobian` pass to backward."""


count_modes = _len_torch_dispatch_stack


running_backward = torch._C._current_graph_task_id
"""A number for the backward that this thread is in, or -1."""


def needs_dispatcher() -> bool:
    """Whether a mode, autocast or the profiler waits to see the ops that run now."""
    return bool(
        _len_torch_dispatch_stack()
        or _len_torch_function_stack()
        or any_autocast_enabled()
        or _profiler_enabled()
    )


def name_of(op: Any) -> str:
    return op._opname


def arguments_of(op: Any) -> str:
    """As they stand in its schema."""
    return str(op._schema).partition("(")[2].rpartition(") -> ")[0]


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


@contextlib.contextmanager
def _switching_on(*keys: DispatchKey) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for key in keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Let autograd record inside an op's kernel, where the dispatcher has switched it off."""
    keys = DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView
    with _switching_on(*keys), torch.enable_grad():
        yield


def allowing_vmap() -> contextlib.AbstractContextManager[object]:
    """A dispatch mode switches it off for the ops it calls. One watches a graph's first call."""
    return _switching_on(
        DispatchKey.FuncTorchDynamicLayerFrontMode,
        DispatchKey.FuncTorchBatched,
        DispatchKey.FuncTorchDynamicLayerBackMode,
    )


def heeding_lazy_signs() -> contextlib.AbstractContextManager[object]:
    """Under a dispatch mode, an op's kernel would likewise read `z.conj()` as `z`."""
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Conjugate):
        return contextlib.nullcontext()  # The guards would add a tenth to a short scan.
    return _switching_on(DispatchKey.Conjugate, DispatchKey.Negative)


def lacks_batching_rule(op: object) -> bool:
    """Whether `vmap` would call an op once for each slice, and warn of that each time."""
    keys = DispatchKey.FuncTorchBatched, DispatchKey.FuncTorchBatchedDecomposition
    return isinstance(op, torch._ops.OpOverload) and not any(
        map(op.has_kernel_for_dispatch_key, (*keys, DispatchKey.CompositeImplicitAutograd))
    )


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@regions.at_trace_time
def is_exporting() -> bool:
    """Traced by the Dynamo of torch 2.11, torch's own function always says yes."""
    return torch.compiler.is_exporting()


def is_recording_ops() -> bool:
    """Whether the ops that run now are being traced, or will be replayed."""
    return (
        torch.compiler.is_compiling()
        or (torch._C._len_torch_dispatch_stack() > 0 and _has_replaying_mode())
        or torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or in_function_transform()
    )


def _has_replaying_mode() -> bool:
    """Tracers and selective checkpointing replay the ops they see. Other modes only watch."""
    return any(
        mode.is_infra_mode() or type(mode).__module__ == "torch.utils.checkpoint"
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    )


def without_nan_check() -> torch.autograd.set_detect_anomaly:
    """Anomaly detection stays as it is, but does not look for NaN in a backward."""
    return torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), check_nan=False)
