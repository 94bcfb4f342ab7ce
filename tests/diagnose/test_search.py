import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fxcast.diagnose.search import Search


def search(errors, goal, costs=None):
    """Pins and the number of runs, where the errors of ops add up in quadrature."""
    runs = []

    def error_with(pinned):
        runs.append(pinned)
        return math.hypot(*(error for op, error in enumerate(errors) if op not in set(pinned)))

    costs = dict(enumerate(costs or [1.0] * len(errors)))
    return set(Search(costs, error_with, goal).run(math.hypot(*errors))), len(runs)


@pytest.mark.parametrize("size", [0.5, math.inf])
@pytest.mark.parametrize("culprits", [{0}, {199}, {17, 18}, {3, 90, 160}])
def test_a_few_culprits_are_found_exactly_in_few_runs(culprits, size):
    pins, runs = search([size if op in culprits else 1e-4 for op in range(200)], goal=1e-2)
    assert pins == culprits
    assert runs <= 2 + 16 * len(culprits)


def test_error_spread_over_all_ops_takes_few_runs_and_hardly_more_pins_than_needed():
    pins, runs = search([1e-3] * 400, goal=1e-2)
    assert 300 <= len(pins) <= 320
    assert runs < 60


def test_the_cheaper_of_two_equal_ops_is_pinned():
    assert search([0.008, 0.008], goal=1e-2, costs=[9.0, 1.0])[0] == {1}


def test_ops_that_fail_only_together_are_still_fixed():
    def error_with(pinned):
        return 0.0 if {2, 13} & set(pinned) else 1.0

    pins = Search(dict.fromkeys(range(16), 1.0), error_with, 1e-2).run(1.0)
    assert error_with(pins) == 0 and len(pins) <= 2


@given(st.lists(st.sampled_from([0, 1e-4, 3e-3, 0.1, math.inf]), max_size=40), st.integers(0, 40))
def test_what_is_returned_meets_the_goal(errors, position):
    errors.insert(position, 0.02)
    pins, _ = search(errors, goal=1e-2)
    assert math.hypot(*(error for op, error in enumerate(errors) if op not in pins)) <= 1e-2
