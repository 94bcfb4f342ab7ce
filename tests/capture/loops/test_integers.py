"""Python's integers have no bounds, and those of a tensor wrap around."""

import sys

import pytest
import torch

from fxcast.reporting.unrolled import Reason
from tests.capture.loops.helpers import Cell, Lowered, check


def _lowered(number, lengths=(6,)):
    def run(cell, x):
        h = x[0]
        for t in range(len(x)):
            h = h * 0.5 + x[t] * number(t)
        return h

    return check(run, Cell(), lengths, has_gradients=False, backend=Lowered())


@pytest.mark.parametrize(
    "number",
    [
        lambda t: (t * 6364136223846793005 + 1) % 7,
        lambda t: (t * 2**31) ** 2 % 7,
        lambda t: (t % 5 * 2**62) / 2**62,
        lambda t: t % 5 < 2**63,
    ],
    ids=["linear", "square", "product", "constant"],
)
def test_an_int_beyond_64_bits_unrolls_the_loop(number):
    (note,) = _lowered(number).notes
    assert Reason.NUMBER.because in note


def test_an_int_that_fits_at_one_length_is_checked_again_at_the_next():
    lowered = _lowered(lambda t: t * 2**60 % 7, lengths=(6, 10))
    assert (lowered.loops, len(lowered.notes)) == (1, 1)


def test_a_dynamic_int_may_be_larger_than_any_size():
    def run(x, seed):
        h = x[0]
        for t in range(len(x)):
            h = h * 0.5 + x[t] * ((t + seed) * 1103515245 % 7)
        return h

    lowered, x = Lowered(), torch.randn(6, 3, dtype=torch.float64)
    compiled = torch.compile(run, backend=lowered, dynamic=True)
    for seed in (5, 2**40):
        torch.testing.assert_close(compiled(x, seed), run(x, seed))
    assert lowered.loops == 1


def test_a_large_int_that_fits_costs_no_scan():
    lowered = _lowered(lambda t: min((t * 1103515245 + 12345) % 2**31, sys.maxsize) % 7, (6, 10))
    assert (lowered.loops, len(lowered.graphs)) == (1, 1)
