"""Time the routes that accept a stack on the user's own device, once for each class of calls."""

import contextvars
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.cells.layer import Layer, Needs
from fxcast.kernels.cuda import hardware
from fxcast.locks import fork_safe_lock
from fxcast.ops import fallback, routes
from fxcast.ops.routes import Route

_ROUNDS = 5
# A route this much slower than the first is not worth timing again.
_HOPELESS = 3
# cuDNN rounds its state at every step, and in float32 it multiplies in TF32.
_ROUNDINGS_APART = 8
_TF32 = 2.0**-10

Trial = Callable[[Route], Sequence[Tensor]]

_requested = contextvars.ContextVar("fxcast_times_routes", default=False)
_lock = fork_safe_lock()

winners: dict[fallback.Calls, Route] = {}


def requested_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with routes timed as if `torch.backends.cudnn.benchmark` were set."""

    def run(*args: Any) -> Any:
        earlier = _requested.set(True)
        try:
            return function(*args)
        finally:
            _requested.reset(earlier)

    return run


def fastest_first(accepting: list[Route], stack: Layer, train: bool) -> list[Route]:
    """A winner serves whoever calls, as a backward must that runs forward again in its thread."""
    is_requested = torch.backends.cudnn.benchmark or _requested.get()
    if len(accepting) < 2 or not (is_requested or winners) or _is_deterministic():
        return accepting
    calls = routes.classify(stack, train)
    if is_requested and calls not in winners and not hardware.is_capturing():
        with _lock:
            working = [route for route in accepting if (calls, route) not in fallback.failures]
            if calls not in winners and (winner := _race(working, stack, train, calls)):
                winners[calls], fallback.detours[calls] = winner, winner.name
    return sorted(accepting, key=lambda route: route is not winners.get(calls))


def _is_deterministic() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _trial(stack: Layer, train: bool) -> Trial:
    if not train:
        return lambda route: route.forward(stack, False)[0]
    generator = torch.Generator(stack.input.device).manual_seed(0)
    # Small enough that their sum over many rows fits in float16.
    grads = [x.uniform_(-1 / 16, 1 / 16, generator=generator) for x in stack.new_results()]

    def run(route: Route) -> list[Tensor]:
        results, gradients = routes.run_both_ways(route, stack, grads, Needs(True, True))
        return [*results, *gradients.tensors()]

    return run


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32))


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    tolerance = _ROUNDINGS_APART * max(torch.finfo(dtype).eps, _TF32)
    pairs = zip(found, expected, strict=True)
    return all(_norm(tensor - wanted) <= tolerance * _norm(wanted) for tensor, wanted in pairs)


def seconds(trial: Trial, route: Route, device: torch.device) -> float:
    """On the clock of the host, whose launches are most of a small layer's time."""
    hardware.wait_for(device)
    start = time.perf_counter()
    trial(route)
    hardware.wait_for(device)
    return time.perf_counter() - start


def _race(working: list[Route], stack: Layer, train: bool, calls: fallback.Calls) -> Route | None:
    """The fastest route that agrees with the first. None if this call cannot tell."""
    if len(working) < 2:
        return None
    trial, (standard, *others) = _trial(stack, train), working
    try:
        expected = trial(standard)
    except Exception:
        return None  # The call itself will now raise this, or hand over to the next route.
    if not 0 < _norm(expected[0]) < math.inf:
        return None
    measure = functools.partial(seconds, trial, device=stack.input.device)
    best = {standard: measure(standard)}
    for route in others:
        try:
            if _agree(trial(route), expected, stack.weights[0].dtype):
                best[route] = measure(route)
        except Exception as error:
            # A route that needs more memory than there is has lost, and no more than that.
            if not fallback.is_out_of_memory(error):
                fallback.record(calls, route, standard, error)
    for _ in range(_ROUNDS - 1):
        hopeless = _HOPELESS * best[standard]
        best |= {route: min(x, measure(route)) for route, x in best.items() if x < hopeless}
    return min(best, key=best.__getitem__)
