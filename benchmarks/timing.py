"""Timing contenders in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from benchmarks import placement

Step = Callable[[], object]

_IDLE_WINDOW_SECONDS = 0.02
_MOST_IDLE_WINDOWS = 25


class Effort(NamedTuple):
    rounds: int
    turn_seconds: float
    compiler: str
    max_latency: float | None = None
    """In nanoseconds between two cores. A turn counts if it starts and ends within that."""


FULL = Effort(rounds=9, turn_seconds=0.06, compiler="inductor")
WARM_UP = Effort(rounds=2, turn_seconds=0.0, compiler="inductor")
QUICK = Effort(rounds=2, turn_seconds=0.0, compiler="aot_eager")


class Timing(NamedTuple):
    median: float
    spread: float
    """The interquartile range of the rounds, over their median."""


def seconds(step: Step, device: str = "cpu") -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def _wait_for_idle_threads() -> None:
    """A thread pool spins for a while after its work, on the cores that the next one needs."""
    for _ in range(_MOST_IDLE_WINDOWS):
        used = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - used < _IDLE_WINDOW_SECONDS / 4:
            return


def _turn(step: Step, prepare: Step, device: str, duration: float) -> float:
    _wait_for_idle_threads()
    samples: list[float] = []
    start = time.perf_counter()
    while not samples or time.perf_counter() - start < duration:
        prepare()
        samples.append(seconds(step, device))
    # The first call wakes the threads and refills the caches, which is lost in a long call.
    return statistics.median(samples[1:] or samples)


def _turn_that_counts(step: Step, prepare: Step, device: str, effort: Effort) -> float:
    if effort.max_latency is None:
        return _turn(step, prepare, device, effort.turn_seconds)
    while True:
        placement.wait_for(effort.max_latency)
        median = _turn(step, prepare, device, effort.turn_seconds)
        _wait_for_idle_threads()
        if placement.latency() <= effort.max_latency:
            return median


def interleave(
    steps: Mapping[str, Step], prepare: Step, device: str, effort: Effort
) -> dict[str, Timing]:
    """Seconds per call of each warm step. `prepare` runs before every call, untimed."""
    names = list(steps)
    turns: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(effort.rounds):
        for name in names:
            turns[name].append(_turn_that_counts(steps[name], prepare, device, effort))
        names.append(names.pop(0))
    quartiles = {name: statistics.quantiles(turns[name], method="inclusive") for name in steps}
    return {name: Timing(mid, (high - low) / mid) for name, (low, mid, high) in quartiles.items()}
