"""The generated C++ against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxcast.kernels.scan import pointwise
from fxcast.ops import scan
from tests.kernels.native_support import kernel_threads
from tests.kernels.scan.bodies import assert_matches_float64, obstacles, random_case, register

pytestmark = pytest.mark.generates


@pytest.mark.parametrize("seed", [2, *(pytest.param(x, marks=pytest.mark.slow) for x in (3, 4, 5))])
def test_a_random_step_matches_float64(seed):
    assert_matches_float64(*random_case(seed))


def with_products(h, x, first, second, scale):
    h = (F.layer_norm(h @ first, scale.shape, scale).tanh() @ second + x).tanh()
    return h, h


def without_products(state, x, b, a):
    state = (x[..., None] * a).sigmoid() * state + b[:, None]
    return state, (state * b[:, None]).sum(-1)


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (with_products, lambda n: ([(n, 201)], [(9, n, 201)], [(201, 333), (333, 201), (333,)])),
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


SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2.5,
    1e-40,
    1e-10,
    88.5,
    -100,
    3e38,
    math.inf,
    -math.inf,
    math.nan,
]
BINARY = "add sub mul div maximum minimum pow atan2 fmod eq ne lt le gt ge".split()  # noqa: SIM905
BINARY += ["logical_and", "logical_or", "logical_xor"]


def test_each_op_has_torchs_accuracy_and_its_nan_and_infinities():
    unary = [x for x in pointwise.OPS if x not in (*BINARY, "where") and hasattr(torch, x)]
    functions = {name: lambda a, b, name=name: getattr(torch, name)(a) for name in unary}
    functions |= {name: getattr(torch, name) for name in BINARY}
    functions |= {
        "where": lambda a, b: torch.where(a > b, a, b),
        "frexp": lambda a, b: a.frexp().exponent * a.isfinite() + a.frexp().mantissa,
        "float16": lambda a, b: a.half(),
        "bfloat16": lambda a, b: a.bfloat16(),
        "amax": lambda a, b: a.amax(1),
        "amin": lambda a, b: b.amin(1),
        "sum": lambda a, b: a.abs().sum(1),
    }

    def step(h, a, b):
        return h, *(function(a * h, b * h) for function in functions.values())

    special = torch.tensor(SPECIAL)[:, None, None].expand(-1, len(SPECIAL), 21)
    spread = torch.randn(2, 40, len(SPECIAL), 21) * torch.logspace(-3, 2, 40)[:, None, None]
    a, b = torch.cat([special, spread[0]]), torch.cat([special.transpose(0, 1), spread[1]])
    operands = [torch.ones_like(a[0])], [a, b], []
    key = register(step, *operands)
    assert not obstacles(key)
    for name, got in zip(functions, scan.call(key, len(a), *operands)[1:], strict=True):
        want = functions[name](a.double().flatten(0, 1), b.double().flatten(0, 1)).to(got.dtype)
        torch.testing.assert_close(
            got.flatten(0, 1),
            want,
            rtol=6e-7,
            atol=1e-37,
            equal_nan=True,
            msg=f"{name}: {{}}".format,
        )
