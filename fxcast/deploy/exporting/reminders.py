"""`torch.export` sees through `torch.compile` and `enable` to the float32 model. Say so."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fxcast.enabled.entries import session_of
from fxcast.errors import warn
from fxcast.torch_internals import backends, exporting, patches

_thread = threading.local()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For the calls of `torch.export` that `fxcast.export` makes."""
    _thread.is_silenced = True
    try:
        yield
    finally:
        _thread.is_silenced = False


def _is_mixed(module: nn.Module) -> bool:
    return session_of(module) is not None or backends.is_ours(backends.compiler_of(module))


def _export(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not getattr(_thread, "is_silenced", False) and any(map(_is_mixed, model.modules())):
        warn(
            "torch.export and torch.onnx.export ignore torch.compile and fxcast.enable, so this "
            "program is plain float32. For mixed precision and half weights, use "
            "fxcast.export(model, args, dynamic_shapes=...), with kernels=False for ONNX."
        )
    return original(model, *args, **kwargs)


PATCH = patches.wrapping(
    "torch.export: warn of a float32 program",
    "torch.export gives a compiled or enabled model in float32 without a warning",
    exporting.EXPORT,
    _export,
)
