"""Casts that also pack a weight for the CPU kernels. Elsewhere they only round it."""

import torch
from torch import Tensor

from fxcast.formats.panels import WIDTH, count, transposed
from fxcast.ops.pack_weight import Packing, pack
from fxcast.runtime import casts
from fxcast.torch_internals import dispatcher

Span = tuple[int, int]


@casts.traceable
def pack_weight(weight: Tensor, dtype: torch.dtype, packing: Packing) -> Tensor:
    """`narrow`, with a matrix cut into panels."""
    side, gates = packing
    if (
        casts.is_narrowed(weight)
        and weight.is_cpu
        and weight.layout == torch.strided
        and weight.dim() == 2
        and weight.shape[side] % gates == 0
        # `torch.func` has no rule for the op, and an exported program may be moved or translated.
        and not dispatcher.in_function_transform()
        and not torch.compiler.is_exporting()
    ):
        return pack(weight, dtype, side, gates)
    return casts.narrow(weight, dtype)


@casts.traceable
def window(
    copy: Tensor,
    weight: Tensor,
    view: Tensor,
    shape: tuple[int, int],
    side: int,
    spans: tuple[Span, Span],
    is_transposed: bool,
) -> Tensor:
    """`view` rounded, as a part of what `pack_weight` made of `weight`.

    `spans` are the view's rows and columns in a weight of `shape`. On `side` they start a panel.
    """
    if weight.shape != shape:
        return casts.narrow(view, copy.dtype)  # A module was given another parameter.
    if copy.dim() == 2:
        copy = copy[slice(*spans[0]), slice(*spans[1])]
    else:
        (start, end), depth = spans[side], slice(*spans[1 - side])
        runs = slice(start // WIDTH, count(end))
        copy = copy[runs, :, :, depth] if side == 0 else copy[:, depth, runs]
    return transposed(copy) if is_transposed else copy
