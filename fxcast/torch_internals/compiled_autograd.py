"""Let compiled autograd add up gradients of which some are None, as the eager engine does.

It records `torch.add` before any backward has run. The exit of a linear layer or a convolution
sends None into the op's own backward, which is there for second derivatives.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxcast.torch_internals import patches

MODULE = "torch._dynamo.compiled_autograd"


def switched_off() -> contextlib.AbstractContextManager[object]:
    """For a backward that fxcast runs on fake tensors, to trace it."""
    return importlib.import_module(MODULE)._disable()


def add_gradients(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _accumulate(
    record_sum: Callable[..., Tensor], compiler: Any, first: Any, second: Any
) -> Tensor:
    total = record_sum(compiler, first, second)
    compiler.to_proxy(total).node.target = add_gradients
    return total


PATCH = patches.wrapping(
    "compiled autograd: add a missing gradient",
    'compiled autograd fails in float16 with compiler="eager"',
    f"{MODULE}:AutogradCompilerInstance.accumulate",
    _accumulate,
    [f"{MODULE}:AutogradCompilerInstance.to_proxy"],
)
