"""Floats that follow from the step's number and the length, as a solver's or a sampler's do."""

import math

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fxcast.reporting.unrolled import Reason
from tests.capture.loops.helpers import Captured, Cell, Lowered, check
from tests.marks import slow
from tests.programs import inductor, net

SCHEDULES = {
    "midpoint": lambda t, n: t * (1 / n) + (1 / n) / 2,
    "root of the width": lambda t, n: math.sqrt(1 / n) * t,
    "over a float of the length": lambda t, n: t / (n / 3),
    "square": lambda t, n: (1 - t / n) ** 2,
    "cube of either sign": lambda t, n: (0.5 - t / n) ** 3,
    "polynomial decay": lambda t, n: (1 - t / n) ** 0.9,
    "root that ends at zero": lambda t, n: math.sqrt(1 - (t + 1) / n),
    "inverse time": lambda t, n: 1 / (1 + 0.1 * t),
    "inverse root": lambda t, n: (t + 1) ** -0.5,
    "inverse square": lambda t, n: (t + 1.0) ** -2,
    "bias correction": lambda t, n: math.sqrt(1 - 0.999 ** (t + 1)) / (1 - 0.9 ** (t + 1)),
    "logistic": lambda t, n: 1 / (1 + math.exp(3 - t)),
    "logarithm": lambda t, n: math.log(1 + t / n),
    "step decay": lambda t, n: 0.5 ** (t // 4),
    "over a cycle": lambda t, n: 1 / (1 + t % 3),
    "root of a quotient that starts at one": lambda t, n: (1 - n / (n + t)) ** 0.1,
    "floor under a cosine": lambda t, n: math.sqrt(max(math.cos(t), 0.0)),
}


def _with(schedule):
    def run(cell, x):
        h, n = x[0], len(x)
        for t in range(n):
            h = cell(x[t] * schedule(t, n), h)
        return h

    return run


@pytest.mark.parametrize("backend", [Captured, slow(Lowered)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_one_graph_serves_each_length(name, backend):
    captured = check(_with(SCHEDULES[name]), Cell(), lengths=(6, 9, 49), backend=backend())
    assert (len(captured.graphs), captured.loops, captured.notes) == (1, 1, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_inductor_gives_pythons_values(name):
    def forward(self, x):
        h, n, outputs = x[0], len(x), []
        for t in range(n):
            outputs.append(h := h / 2 + x[t] * SCHEDULES[name](t, n))
        return torch.stack(outputs)

    model = net(forward)
    call = inductor(model)
    for length in (6, 9, 49):
        x = torch.randn(length, 3, dtype=torch.float64)
        torch.testing.assert_close(call(x), model(x))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda t, n: 1 / (1 - t / 8),
        lambda t, n: (1 - t / 8) ** -1,
        lambda t, n: math.sqrt(1 - t / 7),
        lambda t, n: math.log(1 - t / 8),
        lambda t, n: 1 / (1 - 0.9 ** (8 - t)),
        lambda t, n: t / (1 - n / 9),
        lambda t, n: 1 / (1 - (0.7 + 0.75 * t / 20)),
        lambda t, n: math.log(1 - (1 - 0.005**t)),
    ],
    ids=["quotient", "power", "root", "logarithm", "of a power", "of the length", "sum", "lost"],
)
def test_a_length_at_which_python_refuses_a_number_raises(schedule):
    backend, cell = Captured(), Cell()
    call = torch.compile(_with(schedule), backend=backend, dynamic=True)
    call(cell, torch.randn(6, 3, 4))
    assert backend.loops == 1
    with pytest.raises(Exception, match=r"by zero|negative power|domain error|expected a "):
        call(cell, torch.randn(9, 3, 4))


@pytest.mark.parametrize(
    ("schedule", "lengths"),
    [
        (lambda t, n: math.sqrt(1 - t / 10 - 0.3), (8,)),
        (lambda t, n: math.sqrt(3 - 3 * ((t + 1) * (1 / n))), (6, 10, 17)),
        (lambda t, n: math.sqrt(t * (1 - n / 10 - 0.3)), (7,)),
        (lambda t, n: math.sqrt(t * ((1 - n / 10 - 0.7) / n)), (3,)),
    ],
    ids=["of constants", "of the length", "at every step", "of a quotient"],
)
def test_a_root_may_end_within_rounding_of_zero(schedule, lengths):
    captured = check(_with(schedule), Cell(), lengths=lengths)
    assert (len(captured.graphs), captured.loops) == (1, 1)


def test_a_power_that_turns_complex_unrolls_the_loop():
    captured = check(_with(lambda t, n: abs((1 - t / 7) ** 0.5)), Cell(), (9,), dynamic=False)
    assert captured.loops == 0


@pytest.mark.parametrize("backend", [Captured, slow(Lowered)])
def test_an_inner_loop_computes_with_a_float_of_the_outer_step(backend):
    def run(cell, x):
        h, width = x[0], 1 / len(x)
        for step in x:
            half = width / 2
            for t in range(len(x)):
                h = cell(step * (t * width + half / 2), h)
        return h

    captured = check(run, Cell(), lengths=(6, 9), backend=backend())
    assert captured.loops == 2 * len(captured.graphs)


def in_a_checkpoint(cell, x):
    def run(x, h):
        for t in range(len(x)):
            h = cell(x[t] * (t * width + width / 2), h)
        return h

    width = 1 / len(x)
    return checkpoint(run, x, x[0], use_reentrant=False)


def with_a_growing_time(cell, x):
    h, time, width, t = x[0], 0.0, 1 / len(x), 0
    while t < len(x):
        h = cell(x[t] * (time + width / 2), h) + math.sqrt(width) * x[t]
        time, t = time + width, t + 1
    return h


@pytest.mark.parametrize("backend", [Captured, slow(Lowered)])
@pytest.mark.parametrize("function", [in_a_checkpoint, with_a_growing_time])
def test_a_float_of_the_length_that_a_step_computes_stays_free(function, backend):
    captured = check(function, Cell(), lengths=(6, 9, 11), backend=backend())
    assert (len(captured.graphs), captured.notes) == (1, [])


def test_a_numpy_table_is_said_to_need_the_number():
    table = np.linspace(0, 1, 20)

    def run(cell, x):
        h = x[0]
        for t in range(20):
            h = cell(h * table[t], h)
        return h

    (note,) = check(run, Cell(), lengths=(6,), dynamic=False).notes
    assert Reason.NUMBER.because in note


@pytest.mark.parametrize(
    "schedule",
    [
        lambda t, phase: phase,
        lambda t, phase: (t + 0.5) % phase,
        lambda t, phase: 1 / (t + phase),
        lambda t, phase: phase**t,
        lambda t, phase: min(t / 3, phase),
    ],
    ids=["itself", "remainder", "quotient", "power", "minimum"],
)
def test_a_remainder_of_floats_is_not_kept_from_an_earlier_call(schedule):
    def run(x):
        h = x[0]
        for t in range(len(x)):
            h = h / 2 + x[t] + schedule(t, 1 / len(x) % 0.9)
        return h

    call = torch.compile(run, backend=Lowered(), dynamic=True)
    for length in (6, 9):
        x = torch.rand(length, 3, dtype=torch.float64)
        torch.testing.assert_close(call(x), run(x))
