"""The generated C++ against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.native_support import kernel_threads
from tests.kernels.scan.accuracy import assert_ops_match_torch
from tests.kernels.scan.bodies import assert_matches_float64, random_case, register
from tests.kernels.test_native import OTHER_BUILDS, run_python

pytestmark = pytest.mark.generates


@pytest.mark.parametrize("seed", [2, *(pytest.param(x, marks=pytest.mark.slow) for x in (3, 4, 5))])
def test_a_random_step_matches_float64(seed):
    assert_matches_float64(*random_case(seed))


def with_products(h, x, first, second, scale):
    h = (F.layer_norm(h @ first, scale.shape, scale).tanh() @ second + x).tanh()
    return h, h


def with_units(h, lines, x, keeps, gates, candidates, bias):
    """Its units meet only in products, of which one waits for the other and has three lines."""
    reset, update = (h @ gates + bias).sigmoid().chunk(2, 1)
    lines = ((lines * reset[:, None]) @ candidates + x[:, None]).tanh()
    h = torch.lerp(h * (1 - keeps), lines[:, 0] - lines[:, 2], update)
    return h, lines, torch.cat([h, reset], 1)


def without_products(state, x, b, a):
    state = (x[..., None] * a).sigmoid() * state + b[:, None]
    return state, (state * b[:, None]).sum(-1)


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (with_products, lambda n: ([(n, 201)], [(9, n, 201)], [(201, 333), (333, 201), (333,)])),
        (
            with_units,
            lambda n: (
                [(n, 336), (n, 3, 336)],
                [(9, n, 336), (9, n, 1)],
                [(336, 672), (336, 336), (672,)],
            ),
        ),
        (without_products, lambda n: ([(n, 64, 19)], [(5, n, 64), (5, n, 19)], [(64, 19)])),
    ],
)
def test_any_number_of_threads_matches_float64(step, shapes):
    key = None
    for batch in (2, 5, 13, 101):
        operands = [[(torch.randn(x) / 15).requires_grad_() for x in xs] for xs in shapes(batch)]
        for weight in operands[2][:-1]:
            weight.requires_grad_(False)  # The passes leave those gradients out of the step.
        key = key or register(step, *operands, is_dynamic=True)
        for threads in (1, 2, 7):
            with kernel_threads(threads):
                assert_matches_float64(step, *operands, key=key)


def test_each_op_has_torchs_accuracy_and_its_nan_and_infinities():
    assert_ops_match_torch("cpu", samples=40, rtol=6e-7)


@pytest.mark.slow
@pytest.mark.parametrize("build", OTHER_BUILDS)
def test_other_builds_pass_these_tests(build):
    tests = "each_op or random_step or with_products or with_units"
    run_python("-m", "pytest", "-qx", "-pno:cacheprovider", "-k", tests, __file__, FXCAST_CPU=build)
