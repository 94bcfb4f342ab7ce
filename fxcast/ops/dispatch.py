"""Choose the code that runs an op.

`cpu`, `cuda` and `reference` each hold one module per op, all with the same functions. They fill
tensors that the caller has checked and allocated, and `describe` names the code for the report.
Importing one never needs Triton or the native library; only running it does.
"""

import functools
import importlib
import operator
from types import ModuleType
from typing import Any

import torch

from fxcast.kernels.scan.program import Unsupported
from fxcast.ops import fallback

DEVICES = {
    "linear": ("cpu",),
    "pack_weight": ("cpu",),
    "rnn": ("cpu", "cuda"),
    "scan": ("cpu", "cuda"),
    "sru": ("cpu", "cuda"),
}


def package(op: str, device: str) -> str:
    """Where the code for an op on a type of device is."""
    return device if device in DEVICES[op] else "reference"


@functools.cache
def _module(package: str, op: str) -> ModuleType:
    has_routes = (package, op) == ("cuda", "rnn")
    name = "ops.routes.cuda" if has_routes else f"kernels.{package}.{op}"
    return importlib.import_module(f"fxcast.{name}")


def implementation(op: str, device: str) -> ModuleType:
    return _module(package(op, device), op)


def generator(device: str) -> ModuleType:
    """What builds the kernel of a scan. Raises `Unsupported` if nothing can here."""
    if device not in DEVICES["scan"]:
        raise Unsupported(f"fxcast generates no kernels for {device}")
    module = implementation("scan", device)
    module.check()
    return module


def _best(op: str, device: str, dtype: torch.dtype) -> ModuleType:
    return _module("reference" if dtype is torch.float64 else package(op, device), op)


def run(op: str, function: str, device: str, dtype: torch.dtype, *args: Any) -> None:
    """Call `function` of the best implementation of `op` that works for these arguments.

    A forward and its backward are in one class of calls, because a kernel's backward reads what
    only its own forward saves. The reference saves nothing, so it can follow either.
    """
    reference = _module("reference", op)
    fallback.first_that_works(
        (_best(op, device, dtype), reference),
        operator.methodcaller(function, *args),
        lambda: fallback.Calls(op, device, *reference.classify(*args)),
    )


def describe(op: str, device: str, dtype: torch.dtype) -> str:
    """The code that `run` tries first."""
    return _best(op, device, dtype).describe()
