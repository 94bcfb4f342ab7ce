"""cuDNN's form of a stack's parameters: all of them in one buffer.

The weight cache rounds a stack's weights straight into such a buffer, where they are still plain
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

from fxcast.cells import CELLS
from fxcast.cells.layer import Layer
from fxcast.formats.plain import WeightFormat
from fxcast.torch_internals import aten, memory


@dataclasses.dataclass(frozen=True)
class Flat(WeightFormat):
    """The fields are what the layout depends on, beside the shapes of the weights."""

    kind: str
    directions: int
    has_biases: bool
    layers: int = 1

    name = "flat"

    @staticmethod
    def serves(weight: Tensor) -> bool:
        return weight.is_cuda

    def pack(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        shared = _gather(self, weights, dtype) if len(weights) > 1 else None
        return shared or [weight.to(dtype) for weight in weights]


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
    dtype = torch.float16 if dtype == torch.bfloat16 else dtype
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


def _layout(form: Flat, weights: Sequence[Tensor], dtype: torch.dtype) -> _Layout:
    return _read_layout(
        form.kind,
        dtype,
        weights[0].device,
        input_size=weights[0].shape[1],
        hidden_size=weights[0].shape[0] // CELLS[form.kind].gates,
        num_layers=form.layers,
        bias=form.has_biases,
        bidirectional=form.directions == 2,
        proj_size=weights[1].shape[1] if len(weights) == 3 * form.directions * form.layers else 0,
    )


def _fill(inside: Tensor, places: list[_Place], values: Sequence[Tensor]) -> list[Tensor]:
    """Each view has its own version, so that writing a bias does not count as writing a weight."""
    storage = inside.untyped_storage()
    views = [inside.new_empty(0).set_(storage, *place) for place in places]
    aten.copy_all(views, [value.detach() for value in values])
    return views


def _flatten(weights: Sequence[Tensor], layout: _Layout, dtype: torch.dtype) -> list[Tensor]:
    # cuDNN reads biases from the buffer even if the layer has none.
    allocate = weights[0].new_empty if layout.biases else weights[0].new_zeros
    return _fill(allocate(layout.length, dtype=dtype), layout.weights, weights)


def _lie_at(places: list[_Place], tensors: Sequence[Tensor]) -> bool:
    storage = tensors[0].untyped_storage()
    return all(
        x.untyped_storage() is storage and x.storage_offset() == place.offset and x.is_contiguous()
        for x, place in zip(tensors, places, strict=True)
    )


def _gather(form: Flat, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor] | None:
    """`weights` in `dtype`, in a buffer that many calls can share. None if they fit in none."""
    found = {(x.device, x.dim(), x.is_contiguous()) for x in weights}
    if found != {(weights[0].device, 2, True)}:
        return None
    try:
        layout = _layout(form, weights, dtype)
    except ValueError:
        return None  # They make no layer that torch knows, and the op will say why.
    if [x.shape for x in weights] != [x.shape for x in layout.weights]:
        return None
    copies = _flatten(weights, layout, dtype)
    _shared[copies[0].untyped_storage()] = _Shared(layout)
    return copies


def _claim(stack: Layer, layout: _Layout) -> bool:
    """Whether the weights lie in a buffer from `Flat.pack` that may take this stack's biases."""
    shared = _shared.get(stack.weights[0].untyped_storage())
    if shared is None or shared.layout != layout or not _lie_at(layout.weights, stack.weights):
        return False
    # A bias that is computed can have another value at the same address in the next call.
    if not all(map(memory.is_parameter_or_view, stack.biases)):
        return False
    addresses = [bias.data_ptr() for bias in stack.biases]
    shared.biases = addresses if shared.biases is None else shared.biases
    return shared.biases == addresses


def _is_flat_module(stack: Layer, layout: _Layout) -> bool:
    """Whether nothing is rounded, and torch has flattened the parameters already."""
    tensors, first = [*stack.weights, *stack.biases], stack.weights[0]
    return (
        all(isinstance(x, nn.Parameter) and x.dtype == first.dtype for x in tensors)
        and first.untyped_storage().nbytes() >= layout.length * first.itemsize
        and _lie_at(layout.weights + layout.biases, tensors)
    )


def parameters(stack: Layer) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The weights and the biases as views of one buffer, in the dtype of the weights."""
    form = Flat(stack.kind, stack.directions, bool(stack.biases), stack.layers)
    dtype = stack.weights[0].dtype
    layout = _layout(form, stack.weights, dtype)
    if _is_flat_module(stack, layout):
        return stack.weights, stack.biases
    weights = stack.weights if _claim(stack, layout) else _flatten(stack.weights, layout, dtype)
    return weights, _fill(weights[0], layout.biases, stack.biases)
