"""The routes that a recurrent stack can take on CUDA, and the order in which they are tried."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast import formats
from fxcast.cells.layer import Gradients, Layer, Needs
from fxcast.errors import unknown
from fxcast.kernels.cuda import hardware
from fxcast.kernels.cuda import layer as triton_layer
from fxcast.kernels.reference.rnn import new_saved
from fxcast.ops import routes
from fxcast.ops.routes import Route, cudnn, layerwise, tuning
from fxcast.torch_internals import aten

__all__ = ["ROUTES", "backward", "describe", "force_route", "forward", "new_saved", "routes_for"]

# Bytes for each unit, beside the weights, in which tiles change layout. The tests check it.
_ON_CHIP_SCRATCH = 128


def shared_memory_on_chip(layer: Layer) -> float:
    """The bytes that the on-chip kernels need at most: infinite if no tile is wide enough."""
    for units in hardware.ON_CHIP_WARPS:
        if statically_known_true(layer.weights[1].shape[1] <= units):
            return units * (layer.cell.gates * units * 2 + _ON_CHIP_SCRATCH)
    return math.inf


def _fits_on_chip(layer: Layer) -> bool:
    gpu = hardware.of(layer.input.device)
    if layer.projects or layer.weights[1].itemsize != 2 or not gpu.is_ampere_or_newer:
        return False
    if layer.batch_sizes is not None and hardware.is_capturing():
        return False  # A CUDA graph would keep reading the batch sizes from freed host memory.
    is_step = statically_known_true(layer.steps == 1)
    return not is_step and shared_memory_on_chip(layer) <= gpu.shared_memory


def _triton(name: str, module: str) -> Route:
    def run(function: str, layer: Layer, *args: Any) -> None:
        kernels = importlib.import_module(f"fxcast.kernels.cuda.{module}")
        with torch.cuda.device_of(layer.input):
            getattr(kernels, function)(layer, *args)

    both_ways = functools.partial(run, "forward"), functools.partial(run, "backward")
    return layerwise.route(name, layerwise.Kernel(triton_layer.new_saved, *both_ways))


class _Option(NamedTuple):
    route: Route
    accepts: Callable[[Layer], bool]


ROUTES = {
    "cudnn": _Option(
        cudnn.ROUTE,
        lambda layer: cudnn.takes(layer.steps, layer.input.device, layer.weights[0].dtype),
    ),
    "on_chip": _Option(_triton("Triton on-chip", "on_chip"), _fits_on_chip),
    "per_step": _Option(
        _triton("Triton per-step", "per_step"), lambda layer: layer.input.dtype != torch.float64
    ),
}
"""A stack takes the first route that accepts it. Only a timing may put one above cuDNN."""

_forced: list[str] = []


@contextlib.contextmanager
def force_route(route: str) -> Iterator[None]:
    """For tests and benchmarks: every stack that `route` accepts takes it, in all threads.

    Compiled models follow without being compiled again.
    """
    if route not in ROUTES:
        raise unknown("route", route, ROUTES)
    _forced.append(route)
    try:
        yield
    finally:
        _forced.pop()


def _accepting(stack: Layer) -> list[Route]:
    options = (ROUTES[name] for name in dict.fromkeys((*_forced[-1:], *ROUTES)))
    return [route for route, accepts in options if accepts(stack)]


def routes_for(stack: Layer, train: bool) -> list[Route]:
    """In the order in which to try them. This may time them."""
    if any(tensor.numel() == 0 for tensor in (stack.input, *stack.state)):
        return [layerwise.REFERENCE]
    found = _accepting(stack)
    return [*(found if _forced else tuning.fastest_first(found, stack, train)), layerwise.REFERENCE]


def describe(stack: Layer | None = None) -> str:
    """The route that a stack, real or fake, takes unless it fails or loses a timing."""
    if stack is None:
        return "cuDNN or Triton, by shape"
    return [*_accepting(stack), layerwise.REFERENCE][0].name


# Only a stored graph calls `rnn_layer` on CUDA. It has no token, so backward runs forward again.


def forward(layer: Layer, results: Sequence[Tensor], saved: Tensor | None) -> None:
    layer = formats.unpacked(layer)
    aten.copy_all(results, routes.forward(routes_for(layer, False), layer, None))


def backward(layer: Layer, saved: Tensor, grads: Sequence[Tensor], into: Gradients) -> None:
    layer, needs = formats.unpacked(layer), Needs(into.input is not None, bool(into.weights))
    found = routes.backward(routes_for(layer, True), layer, saved, None, grads, needs)
    aten.copy_all(into.tensors(), found.tensors())
