"""Casts that also give a weight the format that its kernel reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast import formats
from fxcast.formats.panels import Panels
from fxcast.formats.plain import Key, Spans
from fxcast.ops import library
from fxcast.runtime import casts
from fxcast.runtime.frozen import FrozenWeight


def fresh_copies(weights: Sequence[Tensor], dtype: torch.dtype, key: Key) -> list[Tensor]:
    """`narrow` of each weight, detached, and in a format if that serves them all."""
    if len(weights) == 1 and isinstance(only := weights[0], FrozenWeight):
        if not casts.in_autocast(only):
            return [only.copy_in(dtype, key)]
    format, weights = formats.named(key), [weight.detach() for weight in weights]
    if all(casts.is_narrowed(weight) and format.serves(weight) for weight in weights):
        return format.pack(weights, dtype)
    return [casts.narrow(weight, dtype) for weight in weights]


def copies_to_keep(weights: Sequence[Tensor], dtype: torch.dtype, key: Key) -> list[Tensor]:
    """`fresh_copies` of dense float32 parameters, outside autocast and tracers.

    Each optimizer step calls for them, and the dispatcher takes as long as packing a small one.
    """
    format = formats.named(key)
    if isinstance(format, Panels) and all(format.serves(x) and format.fits(x) for x in weights):
        return [format.cut(weight, dtype, library.prechecked) for weight in weights]
    return fresh_copies(weights, dtype, key)


@casts.traceable
def pack_weight(weight: Tensor, dtype: torch.dtype, key: Key) -> Tensor:
    return fresh_copies([weight], dtype, key)[0]


@casts.traceable
def window(
    copy: Tensor,
    weight: Tensor,
    view: Tensor,
    shape: tuple[int, int],
    key: Key,
    spans: Spans,
    is_transposed: bool,
) -> Tensor:
    """`view` rounded: the block `spans` of what `pack_weight` made of a `weight` of `shape`."""
    if weight.shape != shape:
        return casts.narrow(view, copy.dtype)  # A module was given another parameter.
    block = (formats.PLAIN if formats.is_plain(copy) else formats.named(key)).window(copy, spans)
    return formats.transposed(block) if is_transposed else block
