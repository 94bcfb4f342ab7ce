"""What each kind of op gives in a program, against eager code."""

import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fxcast.ops import scan
from fxcast.runtime.loops import loop
from tests.kernels.scan.accuracy import SPECIAL
from tests.kernels.scan.bodies import (
    assert_matches_eager,
    assert_matches_float64,
    obstacles,
    randn,
    register,
)

pytestmark = [pytest.mark.generates, pytest.mark.usefixtures("programs")]


def test_lerp_gets_a_kernel_for_operands_in_different_orders():
    states = [torch.randn(6, 4).t().requires_grad_()]
    assert_matches_float64(lambda h, x: (h.lerp(x, 0.3),), states, randn((3, 4, 6)), [])


@pytest.mark.parametrize("shift", [6, -6])
def test_a_pad_may_shift_out_a_whole_row(shift):
    def step(h, x):
        return (F.pad(h, (shift, -shift), value=0.5) * x + h,)

    operands = randn((4, 6)), randn((3, 4, 6)), []
    key = register(step, *operands)
    assert_matches_float64(step, *operands, key=key)
    assert not obstacles(key)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_large_integers_are_compared_exactly(mode):
    def step(h, x, ids, wanted):
        return (torch.where((ids == wanted)[:, None], h + x, h) * (ids % 3)[:, None],)

    ids, wanted = 2**40 + torch.randint(3, (5, 4)), torch.full((4,), 2**40 + 1)
    operands = randn((4, 6)), [*randn((5, 4, 6)), ids], [wanted]
    key = register(step, *operands)
    with mode():
        assert_matches_float64(step, *operands, key=key)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_is_compared_with_half_is_rounded_to_it(dtype):
    def step(h, x, limit, counts):
        x = h * x
        with_numbers = x == 0.1, x > 0.1, x < 0.1, x >= 70_001, x[:, :2].fmod(0.1)
        return h, *with_numbers, limit != x, x[0, 0] == limit, x == counts

    rows = [torch.tensor([0.1, 2049, 70_001]).repeat(2, 2, 1).to(dtype)]
    constants = [torch.tensor(0.1), torch.tensor([0, 2049, 70_001])]
    assert_matches_eager(step, [torch.ones(2, 3, dtype=dtype)], rows, constants)


@pytest.mark.parametrize(
    "divide",
    [torch.remainder, torch.floor_divide]
    + [functools.partial(torch.div, rounding_mode=mode) for mode in ("floor", "trunc")],
)
def test_a_division_that_rounds_is_eagers_at_every_edge(divide):
    def step(h, x, y):
        return h, divide(h * x, y), divide(h * x, 0.1), divide(h * x, -3)

    # Torch's vectors give NaN where the quotient overflows.
    edges = [x for x in SPECIAL if x not in (1e-40, 3e38)]
    numbers = torch.tensor([*edges, 0.1, -0.1, 0.3, -7, 1e7, *(torch.arange(60) / 100)])
    rows = [x[None] for x in torch.broadcast_tensors(numbers, numbers[:, None])]
    operands = [torch.ones_like(rows[0][0])], rows, []
    key = register(step, *operands)
    assert not obstacles(key)
    expected = list(loop(step, 1, *operands))
    found = list(scan.call(key, 1, *operands))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_phase_that_wraps_has_gradients():
    def step(h, x, period):
        return ((h + x) % (1 + period.abs()) + torch.fmax(h, x).hypot(x).asinh().copysign(x),)

    assert_matches_float64(step, randn((4, 6)), randn((3, 4, 6)), randn((6,)))


def test_an_integer_has_no_negative_zero():
    def step(h, x):
        whole = (h * x).long()
        return h, 1 / whole.float(), 1 / (-(h * x > 0).long()).float()

    assert_matches_eager(step, [torch.ones(2, 3)], [torch.full((2, 2, 3), -0.5)], [])


@pytest.mark.parametrize(
    "wave", [lambda h: torch.randn(2, 3, dtype=torch.complex64), lambda h: (1j * h).exp()]
)
def test_a_step_that_makes_complex_numbers_gets_no_kernel(wave):
    key = register(lambda h: (h + wave(h).abs(),), [torch.ones(2, 3)], [], [])
    assert "on complex numbers" in str(obstacles(key))


def test_a_half_value_on_a_bound_gets_eagers_gradient():
    def step(h, x):
        return h, (h * x).clamp(max=0.1), F.threshold(h * x, 0.1, 0)

    rows = [torch.full((2, 2, 3), 0.1, dtype=torch.bfloat16, requires_grad=True)]
    assert_matches_eager(step, [torch.ones(2, 3, dtype=torch.bfloat16)], rows, [])


def test_an_op_with_a_dtype_casts_where_torch_does():
    def step(h, x):
        ops = torch.sum, torch.nansum, torch.mean, torch.softmax, torch.log_softmax
        in_half = (op(h * x, 1, dtype=torch.float16) for op in ops)
        return h, *in_half, (h * x.round()).sum(1, dtype=torch.bool)

    rows = [torch.tensor([[3000.75, -3000], [3000.25, 3000], [30, -30]]).repeat(2, 1, 1)]
    assert_matches_eager(step, [torch.ones(3, 2)], rows, [])


def test_a_sum_in_integers_truncates_each_term():
    def step(h, x):
        return (h + (h * x).sum(1, keepdim=True, dtype=torch.int64),)

    operands = [torch.ones(2, 3)], [torch.full((2, 2, 3), 0.75)], []
    found = scan.call(register(step, *operands), 2, *operands)
    torch.testing.assert_close(list(found), list(loop(step, 2, *operands)))


def test_a_fill_with_an_integer_of_the_step_prints_nothing(capfd, recwarn):
    def step(h, x, number):
        filled = torch.zeros(2, 3, dtype=torch.int64).t().copy_(number)
        return ((h + x * filled.t().view(6)).tanh(),)

    assert_matches_float64(step, randn((4, 6)), [*randn((3, 4, 6)), torch.arange(3)], [])
    assert "batching rule" not in capfd.readouterr().err + "".join(map(str, recwarn))


def written(index, value):
    def write(ids):
        copy = ids.clone()
        copy[index(ids)] = value(ids)
        return copy

    return write


BEYOND_VMAP = {
    "shift": written(lambda ids: (..., slice(1, None)), lambda ids: ids[:, :-1]),
    "stride": written(lambda ids: (..., slice(0, None, 2)), lambda ids: ids[:, 3:]),
    "mask": written(lambda ids: ids > 1, lambda ids: 0),
    "number": written(lambda ids: (..., 0), lambda ids: 1),
    "isin": lambda ids: torch.isin(ids, ids[0, :1]),
}


@pytest.mark.parametrize("name", BEYOND_VMAP)
def test_integer_ops_that_vmap_cannot_batch_keep_the_kernel(name, capfd, recwarn):
    def step(h, x, ids):
        return ((h + x * BEYOND_VMAP[name](ids)).tanh(),)

    rows = [*randn((3, 4, 6)), torch.randint(3, (3, 4, 6))]
    assert_matches_float64(step, randn((4, 6)), rows, [])
    assert "batching rule" not in capfd.readouterr().err + "".join(map(str, recwarn))


def test_outputs_that_follow_from_integers_are_exact():
    def step(h, x, ids):
        halves = ids.t() // 2
        return (h + x * (ids % 3)).tanh(), halves, h, halves, ids.cumsum(1)

    rows = [*randn((3, 4, 6)), 2**40 + torch.randint(9, (3, 4, 6))]
    operands = randn((4, 6)), rows, []
    key = register(step, *operands)
    found, expected = scan.call(key, 3, *operands), loop(step, 3, *operands)
    assert not obstacles(key)
    torch.testing.assert_close(list(found), list(expected), check_stride=True)
    assert found[1].data_ptr() != found[3].data_ptr()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, weight: F.group_norm(x, 3),
        lambda x, weight: F.group_norm(x.view(-1, 6, 2), 2, weight[:6], weight[6:]).flatten(1),
        lambda x, weight: F.batch_norm(
            x, torch.ones(12).to(x), torch.arange(1, 13).to(x), weight, weight
        ),
    ],
    ids=["groups", "groups of channels", "running statistics"],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_norm_that_keeps_the_rows_apart_is_fused(norm, is_dynamic):
    def step(h, x, weight):
        return (norm(h + x, weight).tanh(),)

    operands = randn((5, 12)), randn((3, 5, 12)), randn((12,))
    assert_matches_float64(step, *operands, key=register(step, *operands, is_dynamic))


LOSSES = {
    "mean": lambda scores, targets: F.cross_entropy(scores, targets, ignore_index=2),
    "sum": lambda scores, targets: F.nll_loss(scores, targets, reduction="sum"),
    "each": lambda scores, targets: F.cross_entropy(scores, targets, reduction="none").sum(),
    "weighted": lambda scores, targets: F.cross_entropy(
        scores, targets, torch.arange(1, 7).to(scores)
    ),
    "smoothed": lambda scores, targets: F.cross_entropy(scores, targets, label_smoothing=0.1),
    "gather": lambda scores, targets: scores.log_softmax(1).gather(1, targets[:, None]).sum(),
    "first dim": lambda scores, targets: scores.t().gather(0, targets[None]).exp().mean(),
}


def with_loss(name):
    def step(h, total, x, targets, weight):
        h = (h @ weight + x).tanh()
        return h, total + LOSSES[name](h, targets)

    states = [*randn((4, 6)), torch.zeros((), requires_grad=True)]
    return step, states, [*randn((3, 4, 6)), torch.arange(12).view(3, 4) % 6], randn((6, 6))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_picks_its_targets_is_fused(name):
    assert_matches_float64(*with_loss(name))


@pytest.mark.parametrize("name", ["mean", "gather"])
@pytest.mark.parametrize("target", [-1, 6, 2**40])
def test_a_target_out_of_range_raises_torchs_error(name, target):
    step, states, rows, constants = with_loss(name)
    key = register(step, states, rows, constants)
    rows[1][2, 1] = target
    assert not obstacles(key)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        scan.call(key, 3, states, rows, constants)


def test_gather_takes_nothing_from_the_places_that_it_passes_over():
    def step(h, x, places):
        return (h + (h + x).gather(1, places),)

    x = torch.tensor([1, math.nan, math.inf, -math.inf]).expand(3, 2, 4)
    assert_matches_float64(step, [torch.ones(2, 4)], [x, torch.zeros(3, 2, 1, dtype=int)], [])


def test_a_scatter_into_new_zeros_gets_a_kernel():
    """Torch 2.11 writes the derivative of `max` so."""

    def step(h, x, places):
        return (h + torch.zeros(2, 4).to(h.dtype).scatter(1, places, x * h[:, :1]),)

    rows = [torch.randn(3, 2, 1), torch.randint(4, (3, 2, 1))]
    assert_matches_float64(step, [torch.ones(2, 4)], rows, [])


def test_a_constant_that_is_built_from_zeros_is_built_once():
    def step(h, x, values):
        matrix = torch.zeros(4, 4).to(h.dtype).index_put((torch.arange(4),) * 2, values)
        return ((h @ matrix + x).tanh(),)

    operands = [torch.ones(2, 4)], [torch.randn(3, 2, 4)], [torch.randn(4)]
    assert_matches_float64(step, *operands, key=(key := register(step, *operands)))
    found = scan.step_of(key)
    assert "index_put" in found.prologue.code and "index_put" not in found.body.code


def test_viterbi_gives_eagers_places():
    def step(scores, emissions, transitions):
        best, places = (scores[:, :, None] + transitions).max(1)
        return best + emissions, places, scores.argmin(1)

    ties = torch.randint(2, (5, 5)).float()
    assert_matches_float64(step, [torch.zeros(3, 5)], [torch.randint(3, (6, 3, 5)).float()], [ties])


def noisy(h, x):
    h = F.dropout(h + x, 0.3) + torch.randn_like(h) * torch.rand(h.shape[0], 1)
    return h.tanh(), h


def test_draws_are_those_of_eager_mode():
    assert_matches_eager(noisy, randn((4, 40)), randn((5, 4, 40)), [])


def test_draws_like_a_permuted_operand_are_those_of_eager_mode():
    def step(h, x):
        mask = torch.native_dropout(x, 0.5, True)[1]
        return (h + F.dropout(x, 0.5) + torch.rand_like(x) + torch.randn_like(x) * mask,)

    rows = torch.randn(5, 4, 3, 2).transpose(1, 3)
    assert_matches_eager(step, randn((2, 3, 4)), [rows.requires_grad_()], [])


def test_draws_for_all_steps_at_once_are_independent_and_have_the_right_rate():
    def step(h, x):
        return h, F.dropout(h, 0.25), torch.bernoulli(h * x)

    operands = [torch.ones(8, 50)], [torch.full((20, 8, 50), 0.1)], []
    key = register(step, *operands, keeps_draws=False)
    _, dropped, sampled = scan.call(key, 20, *operands)
    assert not obstacles(key) and len(dropped.unique(dim=0)) == 20
    assert abs(dropped.eq(0).float().mean() - 0.25) < 0.02 and abs(sampled.mean() - 0.1) < 0.02
