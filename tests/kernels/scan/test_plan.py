"""From a step to its program, which here is run by the interpreter."""

import pytest
import torch
import torch.nn.functional as F

from fxcast.kernels.scan import interpreter
from fxcast.kernels.scan.units import find_units
from fxcast.ops import fallback, scan
from fxcast.runtime.loops import loop
from tests.kernels.scan import bodies
from tests.kernels.scan.bodies import (
    assert_matches_float64,
    obstacles,
    randn,
    random_case,
    register,
)

pytestmark = [pytest.mark.generates, pytest.mark.usefixtures("programs")]


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(bodies.PRODUCTS + bodies.OTHERS), 3))
def test_every_op_matches_float64(first):
    ops = (bodies.PRODUCTS + bodies.OTHERS)[first : first + 3]
    assert_matches_float64(*random_case(first, ops=ops))


def normed(h, x, weight):
    h = F.layer_norm(x + h @ weight, weight.shape[1:]).tanh()
    return h, h.mean()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_one_program_serves_every_batch_and_length(programs, is_dynamic):
    def step(h, x, weight):
        return normed(h, x, weight) if is_dynamic else normed(h, x, weight)[:1]

    key = None
    for length, batch in ((3, 2), (1, 7), (5, 6)):
        operands = randn((batch, 6)), randn((length, batch, 6)), randn((6, 6))
        key = key if key and is_dynamic else register(step, *operands, is_dynamic)
        assert_matches_float64(step, *operands, key=key)
    assert len(set(programs)) == 2  # Forward and backward.


def selective(state, x, b, a):
    state = (x[..., None] * a).sigmoid() * state + b[:, None]
    return state, (state * b[:, None]).sum(-1)


def side_by_side(h, other, x, y):
    return (h + x).tanh(), other * 0.5 + y


def stacked(h, x, weight):
    first = (h[0] @ weight + x).tanh()
    return (torch.stack([first, (h[1] + first @ weight).tanh()]),)


def swapping(a, b, c, x):
    return b, a, c.flip(-1) + x * a, c


def columns(h, x, weight):
    return ((weight @ h + x).tanh(),)


@pytest.mark.parametrize(
    ("step", "states", "rows", "constants", "grid"),
    [
        (selective, [(2, 24, 8)], [(2, 24), (2, 8)], [(24, 8)], (2, 3)),
        (selective, [(1, 24, 8)], [(1, 24), (1, 8)], [(24, 8)], (1, 3)),
        (side_by_side, [(3, 128), (3, 5)], [(3, 128), (5,)], [], (3, 2)),
        (side_by_side, [(1, 128), ()], [(128,), ()], [], (1, 2)),
        (stacked, [(2, 3, 5)], [(3, 5)], [(5, 5)], (3, 1)),
        (swapping, [(3, 5)] * 3, [(3, 5)], [], (3, 1)),
        (columns, [(5, 3)], [(5, 1)], [(5, 5)], (3, 1)),
    ],
)
def test_a_step_is_cut_where_it_falls_apart(monkeypatch, step, states, rows, constants, grid):
    grids, run = set(), interpreter._run

    def record(program, operands, *rest):
        grids.add(operands[0].shape[1:3])
        run(program, operands, *rest)

    monkeypatch.setattr(interpreter, "_run", record)
    rows = [(4, *shape) for shape in rows]
    assert_matches_float64(step, randn(*states), randn(*rows), randn(*constants))
    assert grids == {grid}


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.mean(0),
        lambda h: h + h[:1],
        lambda h: h / (1 + h.abs().amax()),
        lambda h: h.t().reshape(h.shape),
        lambda h: h * h.sum().tanh(),
    ],
)
def test_rows_that_meet_are_not_cut_apart(mix):
    assert_matches_float64(lambda h, x: (mix(h + x).tanh(),), randn((4, 6)), randn((3, 4, 6)), [])


@pytest.mark.parametrize(
    ("size", "mix", "units"),
    [
        (64, lambda h, x: h * x, 64),
        (64, lambda h, x: h * x.flip(1) + x[:, :1], 64),
        (64, lambda h, x: h * (1 - x[:, :3].sum(1, keepdim=True)), 64),
        (64, lambda h, x: torch.cat(h.chunk(2, 1)[::-1], 1), 32),
        (64, lambda h, x: h.roll(16, 1), 16),
        (64, lambda h, x: h.roll(1, 1), 0),
        (64, lambda h, x: h.flip(1), 0),
        (64, lambda h, x: h * h[:, :1], 0),
        (64, lambda h, x: h.softmax(1), 0),
        (64, lambda h, x: h.unflatten(1, (2, -1)).transpose(1, 2).flatten(1), 0),
        (72, lambda h, x: h * x, 0),
    ],
)
def test_units_are_shared_out_only_if_none_needs_another(programs, size, mix, units):
    def step(h, x, weight):
        gate, candidate = (h @ weight).chunk(2, 1)
        return (mix(gate.sigmoid() * candidate, x).tanh(),)

    states, rows = [torch.randn(2, size)], [torch.randn(3, 2, size)]
    assert_matches_float64(step, states, rows, [torch.randn(size, 2 * size) / size])
    assert [find_units(program).size for program in programs] == [units]


def test_a_sum_over_the_batch_is_finished_before_anything_but_a_linear_op():
    def step(h, decayed, offset, x):
        return h + x, 0.5 * decayed - h.sum(0), offset + h.sum() + 1, h.sum(0).square()

    assert_matches_float64(step, randn((4, 6), (6,), ()), randn((3, 4, 6)), [])


@pytest.mark.parametrize(
    ("step", "dtype", "obstacle"),
    [
        (lambda h, x: (h.cumsum(1) + x,), torch.float32, "it has aten::cumsum"),
        (lambda h, x: (h.lgamma() + x,), torch.float32, "it has aten::lgamma"),
        (
            lambda h, x: (h.view(torch.int32) * x,),
            torch.float32,
            "it has aten::view as another dtype",
        ),
        (lambda h, x: (h + x,), torch.float64, "it computes in float64"),
        (lambda h, x: (h + (x > 0),), torch.int64, "it carries integers that float32 may not hold"),
    ],
)
def test_a_step_that_gets_no_kernel_says_why_and_still_runs(step, dtype, obstacle):
    operands = [torch.full((2, 3), 2**25 + 1).to(dtype)], [torch.ones(4, 2, 3, dtype=dtype)], []
    key = register(step, *operands)
    assert obstacles(key) == [obstacle]
    torch.testing.assert_close(scan.call(key, 4, *operands), list(loop(step, 4, *operands)))


def test_sizes_that_keep_changing_stop_getting_kernels(programs):
    def step(h, x):
        return ((h + x).softmax(1),)

    key = register(step, [torch.zeros(2, 3)], [torch.zeros(1, 2, 3)], [], is_dynamic=True)
    for size in range(3, 9):
        assert_matches_float64(step, [torch.randn(2, size)], [torch.randn(3, 2, size)], [], key=key)
    assert len(programs) == 3
    assert list(fallback.detours.values()) == ["generated interpreted or op by op"]
