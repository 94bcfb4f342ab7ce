"""One recurrent layer on CUDA: the choice of route, and what forward keeps for backward.

A single step keeps its gates in `saved`. A sequence cannot: its route depends on sizes and flags
that a traced graph does not fix, and cuDNN keeps an autograd graph. Its `saved` is a token, which
keeps a tape alive for as long as its storage lives. A backward that finds no tape, as after
offloading, runs forward again.
"""

import contextlib
import importlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast import compat
from fxcast.errors import unknown
from fxcast.kernels.cuda import cudnn, hardware
from fxcast.kernels.cuda import layer as triton_layer
from fxcast.kernels.reference import rnn as reference
from fxcast.kernels.reference.rnn import GATES, Gradients, Layer

_CUDNN_MOST_STEPS = 65535
# Bytes for each unit, beside the weights, in which tiles change layout. The tests check it.
_ON_CHIP_SCRATCH = 128


def _is_single_step(layer: Layer) -> bool:
    return layer.batch_sizes is None and statically_known_true(layer.input.shape[0] == 1)


def _cudnn_applies(layer: Layer) -> bool:
    steps = (layer.input if layer.batch_sizes is None else layer.batch_sizes).shape[0]
    return (
        torch.backends.cudnn.enabled
        and hardware.has_dtype(layer.weights[0])
        and not statically_known_true(steps > _CUDNN_MOST_STEPS)
    )


def shared_memory_on_chip(layer: Layer) -> float:
    """The bytes that the on-chip kernels need at most: infinite if no tile is wide enough."""
    for units in hardware.ON_CHIP_WARPS:
        if statically_known_true(layer.weights[1].shape[1] <= units):
            return units * (GATES[layer.kind] * units * 2 + _ON_CHIP_SCRATCH)
    return math.inf


def _fits_on_chip(layer: Layer) -> bool:
    gpu = hardware.of(layer.input.device)
    if layer.projects or layer.weights[1].dtype == torch.float32 or not gpu.is_ampere_or_newer:
        return False
    if layer.batch_sizes is not None and _is_capturing():
        return False  # A CUDA graph would keep reading the batch sizes from freed host memory.
    return shared_memory_on_chip(layer) <= gpu.shared_memory


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


ROUTES: dict[str, Callable[[Layer], bool]] = {
    "cudnn": lambda layer: not _is_single_step(layer) and _cudnn_applies(layer),
    "on_chip": lambda layer: not _is_single_step(layer) and _fits_on_chip(layer),
    "per_step": lambda layer: True,
}
"""A layer takes the first route that accepts it. Only a measurement may put one above cuDNN."""

_NAMES = {"cudnn": "cuDNN", "on_chip": "Triton on-chip", "per_step": "Triton per-step"}

_forced: list[str] = []
_tapes: weakref.WeakKeyDictionary[torch.UntypedStorage, cudnn.Graph | Tensor]
_tapes = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def force_route(route: str) -> Iterator[None]:
    """For tests and benchmarks: every layer that `route` accepts takes it, in all threads.

    Compiled models follow without being compiled again.
    """
    if route not in ROUTES:
        raise unknown("route", route, ROUTES)
    _forced.append(route)
    try:
        yield
    finally:
        _forced.pop()


def choose_route(layer: Layer) -> str:
    return next(route for route in (*_forced[-1:], *ROUTES) if ROUTES[route](layer))


def describe(layer: Layer | None = None) -> str:
    if layer is None:
        return f"{_NAMES['cudnn']} or Triton, by shape"
    return _NAMES[choose_route(layer)]


def _triton_loops(layer: Layer) -> ModuleType:
    # Both Triton routes save the same things, so either one's backward can follow either forward.
    route = "on_chip" if choose_route(layer) == "on_chip" else "per_step"
    return importlib.import_module(f"{__package__}.{route}")


def _is_empty(layer: Layer) -> bool:
    return any(tensor.numel() == 0 for tensor in (layer.input, *layer.state))


def new_saved(layer: Layer) -> Tensor:
    if _is_single_step(layer):
        return triton_layer.new_saved(layer)
    return layer.input.new_empty(1, dtype=torch.float32)


def _run_sequence(
    layer: Layer, results: Sequence[Tensor], train: bool
) -> cudnn.Graph | Tensor | None:
    if choose_route(layer) == "cudnn":
        return cudnn.forward(layer, results, train)
    tape = triton_layer.new_saved(layer) if train else None
    triton_layer.forward(_triton_loops(layer).forward, layer, results, tape)
    return tape


def forward(layer: Layer, results: Sequence[Tensor], saved: Tensor | None) -> None:
    if _is_empty(layer):
        return reference.forward(layer, results, saved)
    layer = layer.without_panels()
    with torch.cuda.device_of(layer.input):
        if _is_single_step(layer):
            triton_layer.forward(_triton_loops(layer).forward, layer, results, saved)
        elif saved is None or compat.in_inductor_cuda_graph(layer.input.device):
            _run_sequence(layer, results, train=False)
        elif (tape := _run_sequence(layer, results, train=True)) is not None:
            _tapes[saved.untyped_storage()] = tape


def backward(layer: Layer, saved: Tensor, grads: Sequence[Tensor], into: Gradients) -> None:
    if _is_empty(layer):
        return reference.backward(layer, saved, grads, into)
    layer = layer.without_panels()
    with torch.cuda.device_of(layer.input):
        tape = saved if _is_single_step(layer) else _tapes.get(saved.untyped_storage())
        if tape is None:
            tape = _run_sequence(layer, [grad.new_empty(grad.shape) for grad in grads], train=True)
        if isinstance(tape, Tensor):
            triton_layer.backward(_triton_loops(layer).backward, layer, tape, grads, into)
        elif tape is not None:
            cudnn.backward(layer, tape, grads, into)
