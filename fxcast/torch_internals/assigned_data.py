"""Keep `state.data = h` from giving the state memory that Inductor will use again.

Inductor may compute `h` right into its place in a `stack` or a `cat`. It then spares that place,
but hands the whole buffer on to the next result of its size.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from fxcast.torch_internals import patches
from fxcast.torch_internals.lowering import lower_for_fxcast


def _lower(assign: Callable[..., Any], tensor: Any, source: Any) -> Any:
    from torch._inductor import ir, lowering, virtualized

    source.realize()
    buffer = virtualized.V.graph.try_get_buffer(source.get_name())
    is_part = isinstance(getattr(buffer, "layout", None), ir.NonOwningLayout)
    return assign(tensor, lowering.clone(source) if is_part else source)


def _apply(undo: contextlib.ExitStack) -> None:
    aten = torch.ops.aten
    lower_for_fxcast(undo, aten.set_.source_Tensor, _lower)
    if hasattr(aten, "shallow_copy_data_"):  # What torch 2.15 traces instead.
        lower_for_fxcast(undo, aten.shallow_copy_data_.default, _lower)


PATCH = patches.Patch(
    "Inductor: keep what is assigned to a tensor's data",
    "a value that is stacked, and assigned to a tensor's data, may be overwritten",
    _apply,
    [
        "torch._inductor.graph:GraphLowering.try_get_buffer",
        "torch._inductor.ir:NonOwningLayout",
        "torch._inductor.lowering:clone",
    ],
)
