"""The steps that this process has traced, each under a key that an op can take.

A key is a digest of all that a step and its backward compute. So a compiler may cache a graph that
holds one, and hand it to any process that has registered the same step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxcast.ops.scan import graphs, joint, peak
from fxcast.ops.scan.derivative import Derivative
from fxcast.ops.scan.step import Settings, Step, digest

Plain = Callable[[int, Sequence[Tensor], Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]
"""The loop in plain torch, from its length, states, rows and constants."""


class Entry(NamedTuple):
    step: Step
    plain: Plain | None = None
    derivative: Derivative | None = None
    wanted: frozenset[int] = frozenset()
    """The arguments whose gradients the derivative was traced for."""


_entries: dict[str, Entry] = {}


def register(body: joint.Body, plain: Plain, settings: Settings) -> str:
    """Trace a step and its backward, and give their key."""
    with peak.kept_whole():
        traced, derivative = joint.trace(body), None
    forward = graphs.extract(traced.module, traced.arguments, traced.results, traced.effects)
    # In training the derivative's own forward runs instead.
    alone = settings._replace(generates=not traced.differentiable)
    step = Step(forward, body.states, body.rows, alone)
    if traced.differentiable:
        derivative = Derivative(traced, body.states, body.rows, settings)
        for part in (derivative.forward, derivative.backward):
            _entries.setdefault(part.key, Entry(part))
    key = digest(step.key, derivative and derivative.key, traced.wanted)
    _entries.setdefault(key, Entry(step, plain, derivative, frozenset(traced.wanted)))
    return key


def entry_of(key: str) -> Entry:
    if key not in _entries:
        raise RuntimeError(
            f"scan: no step has the key {key!r}. A graph that holds a scan runs only in a process "
            "in which fxcast's backend has compiled its loop"
        )
    return _entries[key]


def passes_of(key: str) -> list[Step]:
    """What a call runs: the step, or in training its forward and its backward."""
    step, _, derivative, _ = entry_of(key)
    return [derivative.forward, derivative.backward] if derivative else [step]


def step_of(key: str) -> Step:
    return entry_of(key).step
