"""Choose the code that runs an op, and fall back to the reference when it fails.

`cpu`, `cuda` and `reference` each hold one module per op, all with the same functions. They fill
tensors that the caller has checked and allocated, and `describe` names the code for the report.
Importing one never needs Triton or the native library; only running it does.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from fxcast.errors import warn

DEVICES = {"linear": ("cpu",), "panels": ("cpu",), "rnn": ("cpu", "cuda"), "sru": ("cpu", "cuda")}

failures: dict[tuple[str, str], str] = {}
"""Why a kernel is out of use, by op and type of device."""


@functools.cache
def implementation(op: str, device: str) -> ModuleType:
    package = device if device in DEVICES[op] else "reference"
    return importlib.import_module(f"fxcast.kernels.{package}.{op}")


def _has_kernel(op: str, device: str, dtype: torch.dtype) -> bool:
    return device in DEVICES[op] and dtype != torch.float64 and (op, device) not in failures


def run(op: str, function: str, device: str, dtype: torch.dtype, *args: Any) -> None:
    """Call `function` of the best implementation of `op`.

    A failure retires all of the op's functions on that device, because a kernel's backward reads
    what only its own forward saves. The reference saves nothing, so it can follow either.
    """
    if _has_kernel(op, device, dtype):
        try:
            return getattr(implementation(op, device), function)(*args)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            _retire(op, device, error)
    getattr(implementation(op, "reference"), function)(*args)


def _retire(op: str, device: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}"
    is_new = cause not in failures.values()
    failures[op, device] = cause
    if is_new:
        warn(
            f"fxcast cannot run its {device} kernel for {op}, and uses the slower plain-torch "
            f"reference instead. `python -m fxcast` checks every kernel. Cause: {cause}"
        )


def describe(op: str, device: str, dtype: torch.dtype, *operands: Any) -> str:
    """The code that `run` calls now. `operands`, real or fake, let it name a route by shape."""
    if _has_kernel(op, device, dtype):
        return implementation(op, device).describe(*operands)
    return "reference"
