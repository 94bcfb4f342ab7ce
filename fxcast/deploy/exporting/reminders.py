"""`torch.export` sees through `torch.compile`, `enable` and `freeze` to float32. Say so."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxcast.analysis import frozen_models
from fxcast.deploy import frozen_modules
from fxcast.enabled.entries import session_of
from fxcast.errors import warn
from fxcast.torch_internals import backends, exporting, patches

_thread = threading.local()
_FIRST_OPSET = 9


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For the calls of `torch.export` that `fxcast.export` makes."""
    _thread.is_silenced = True
    try:
        yield
    finally:
        _thread.is_silenced = False


def _is_mixed(module: nn.Module) -> bool:
    is_compiled = backends.is_ours(backends.compiler_of(module))
    return is_compiled or bool(session_of(module) or frozen_models.mark_of(module))


def _export(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not getattr(_thread, "is_silenced", False) and any(map(_is_mixed, model.modules())):
        warn(
            "torch.export and torch.onnx.export ignore torch.compile, fxcast.enable and "
            "fxcast.freeze, so this program is plain float32. For mixed precision and half "
            "weights, use fxcast.export(model, args, dynamic_shapes=...), with kernels=False for "
            "ONNX."
        )
    with frozen_modules.thawed(model):
        return original(model, *args, **kwargs)


PATCH = patches.wrapping(
    "torch.export: warn of a float32 program",
    "torch.export gives a compiled or enabled model in float32 without a warning",
    exporting.EXPORT,
    _export,
)


def _refuse(*args: Any) -> None:
    raise RuntimeError(
        "With dynamo=False, torch.onnx.export cannot translate fxcast's kernels. Leave that out, "
        "and give it fxcast.export(model, args, dynamic_shapes=..., kernels=False)"
    )


def tell_older_onnx_exporter() -> None:
    for name in torch.ops.fxcast:
        torch.onnx.register_custom_op_symbolic(f"fxcast::{name}", _refuse, _FIRST_OPSET)
