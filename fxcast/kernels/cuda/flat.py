"""cuDNN's packed form of a layer: all its parameters in one buffer.

The weight cache keeps its copies of a layer's weights in such a buffer, where they are still plain
matrices to any other kernel. Each call then only has to round the biases into their places.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxcast.kernels.reference.rnn import GATES, Layer


class _Place(NamedTuple):
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


class _Layout(NamedTuple):
    length: int
    weights: list[_Place]
    biases: list[_Place]


@dataclasses.dataclass
class _Shared:
    layout: _Layout
    biases: list[int] | None = None
    """The addresses of the only biases that may use it: a backward may be waiting for theirs."""


_shared: weakref.WeakKeyDictionary[torch.UntypedStorage, _Shared] = weakref.WeakKeyDictionary()


@functools.cache
def _read_layout(kind: str, dtype: torch.dtype, device: torch.device, **options: int) -> _Layout:
    """The layout is cuDNN's to choose, so it is read off a module that torch has flattened.

    torch does not flatten bfloat16, which lies as float16 does.
    """
    dtype = torch.float32 if dtype == torch.float32 else torch.float16
    module = nn.RNNBase(kind.upper(), **options, device="meta", dtype=dtype)  # type: ignore[arg-type]
    parameters = list(module.to_empty(device=device).parameters())
    storages = {parameter.untyped_storage() for parameter in parameters}
    if len(storages) == 1:
        length = storages.pop().nbytes() // dtype.itemsize
        offsets = [int(parameter.storage_offset()) for parameter in parameters]
    else:
        *offsets, length = itertools.accumulate((x.numel() for x in parameters), initial=0)
    places = [
        _Place(offset, x.shape, x.stride()) for offset, x in zip(offsets, parameters, strict=True)
    ]
    return _Layout(length, *([x for x in places if len(x.shape) == dims] for dims in (2, 1)))


def _layout(kind: str, directions: int, has_biases: bool, weights: Sequence[Tensor]) -> _Layout:
    return _read_layout(
        kind,
        weights[0].dtype,
        weights[0].device,
        input_size=weights[0].shape[1],
        hidden_size=weights[0].shape[0] // GATES[kind],
        bias=has_biases,
        bidirectional=directions == 2,
        proj_size=weights[1].shape[1] if len(weights) == 3 * directions else 0,
    )


def _views(inside: Tensor, places: list[_Place]) -> list[Tensor]:
    """Each has its own version, so that writing a bias does not count as writing a weight."""
    storage = inside.untyped_storage()
    return [inside.new_empty(0).set_(storage, *place) for place in places]


def _filled(views: list[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    return [view.copy_(value.detach()) for view, value in zip(views, values, strict=True)]


def _flatten(weights: Sequence[Tensor], layout: _Layout) -> list[Tensor]:
    # cuDNN reads biases from the buffer even if the layer has none.
    allocate = weights[0].new_empty if layout.biases else weights[0].new_zeros
    return _filled(_views(allocate(layout.length), layout.weights), weights)


def _home(weights: Sequence[Tensor], layout: _Layout) -> _Shared | None:
    """The buffer from `gather` in which `weights` lie as `layout` has them."""
    storage = weights[0].untyped_storage()
    shared = _shared.get(storage)
    if shared is None or shared.layout != layout:
        return None
    in_place = (
        x.untyped_storage() is storage and x.storage_offset() == place.offset and x.is_contiguous()
        for x, place in zip(weights, layout.weights, strict=True)
    )
    return shared if all(in_place) else None


def gather(
    kind: str, directions: int, has_biases: bool, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The same values and strides, in a buffer that many calls can share if that is possible."""
    form = weights[0].dtype, weights[0].device, 2, True
    if any((x.dtype, x.device, x.dim(), x.is_contiguous()) != form for x in weights):
        return weights
    try:
        layout = _layout(kind, directions, has_biases, weights)
    except ValueError:
        return weights  # They make no layer that torch knows, and the op will say why.
    if _home(weights, layout) or [x.shape for x in weights] != [x.shape for x in layout.weights]:
        return weights
    weights = _flatten(weights, layout)
    _shared[weights[0].untyped_storage()] = _Shared(layout)
    return weights


def parameters(layer: Layer) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The weights and the biases as views of one buffer, in the dtype of the weights."""
    layout = _layout(layer.kind, layer.directions, bool(layer.biases), layer.weights)
    shared, addresses = _home(layer.weights, layout), [x.data_ptr() for x in layer.biases]
    if shared and shared.biases is None:
        shared.biases = addresses
    is_shared = shared is not None and shared.biases == addresses
    weights = layer.weights if is_shared else _flatten(layer.weights, layout)
    return weights, _filled(_views(weights[0], layout.biases), layer.biases)
