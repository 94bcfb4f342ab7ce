"""Each loop has an infinite derivative, but only where eager code's backward never goes."""

import pytest
import torch
import torch.nn.functional as F

import fxcast
from tests.capture.loops.helpers import Cell, Lowered, check, into

LOOPS = []


def zero_at(h, t, *steps):
    """The root of this is finite, and its derivative is not."""
    for step in steps:
        h = h * (t != step)
    return h.square().sum().sqrt()


def roots(cell, x, *steps):
    h, outputs = x[0], []
    for t in range(len(x)):
        h = cell(x[t], h)
        outputs.append(zero_at(h, t, *steps))
    return h, outputs


@into(LOOPS)
def last_state_that_the_caller_drops(cell, x):
    def layer():
        h, outputs = x[0].exp(), []
        for t in range(len(x)):
            outputs.append(h)
            h = (h * (len(x) - 1 - t)).sqrt()
        return torch.stack(outputs), h

    return layer()[0]


@into(LOOPS)
def value_that_is_overwritten(cell, x):
    h = x[0] * 0
    for step in x:
        size = h.square().sum().sqrt()
        h = cell(step, h)
    return size


@into(LOOPS)
def state_that_reaches_the_outputs_two_steps_later(cell, x):
    near, far, outputs = x[0], x[1], []
    for t in range(len(x)):
        outputs.append(near)
        near, far = far.sin(), x[t] * zero_at(x[t], t, len(x) - 1, len(x) - 2)
    return torch.stack(outputs)


@into(LOOPS)
def total_that_nothing_uses(cell, x):
    h, penalty = x[0] * 0, x.new_zeros(())
    for step in x:
        penalty += h.square().sum().sqrt()
        h = cell(step, h)
    penalty = penalty / len(x)
    return h


@into(LOOPS)
def outputs_that_are_detached(cell, x):
    h, outputs = roots(cell, x, 2)
    return h, torch.stack(outputs).mean().detach()


@into(LOOPS)
def first_and_last_outputs_dropped(cell, x):
    return torch.stack(roots(cell, x, 0, 1, len(x) - 1)[1][2:-1])


@into(LOOPS)
def one_output_from_the_start(cell, x):
    return roots(cell, x, 0, 2)[1][1]


@into(LOOPS)
def one_output_from_the_end(cell, x):
    return roots(cell, x, 0, len(x) - 1)[1][-2]


@into(LOOPS)
def reversed_behind_another_item(cell, x):
    outputs = roots(cell, x, len(x) - 1)[1]
    outputs.reverse()
    return torch.stack([x.sum(), *outputs][2:])


@into(LOOPS)
def later_loop_that_skips_an_output(cell, x):
    h, outputs = roots(cell, x, 0)
    for t in range(1, len(x)):
        h = cell(h, h * outputs[t])
    return h


@into(LOOPS)
def entropy_and_a_head_that_leaves_the_step(cell, x):
    h, outputs = x[0] * 0, []
    for step in x:
        chance = (h @ cell.weight).square()
        outputs.append(chance * chance.log())
        h = cell(step, h)
    return torch.stack(outputs[1:])


@into(LOOPS)
def popped_output_of_a_hypotenuse(cell, x):
    h, outputs = x[0] * 0, []
    for step in x:
        outputs.append(torch.hypot(h[0], h[1]))
        h = cell(step, h)
    outputs.pop(0)
    return torch.stack(outputs)


@into(LOOPS)
def dropped_output_that_lies_by_columns(cell, x):
    h, outputs = x[0].t().contiguous().t(), []
    for t in range(len(x)):
        h = (h + x[t]).sin()
        outputs.append((h.square() * (t != 0)).sqrt())
    return torch.stack(outputs[1:])


class _Penalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad + 1


@into(LOOPS)
def backward_that_makes_something_of_zeros(cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(_Penalized.apply(h := cell(step, h)))
    return torch.stack(outputs[2:])


@pytest.mark.parametrize("dynamic", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("function", "expected"), LOOPS)
def test_work_that_gets_no_gradient_in_eager_code_spoils_none(function, expected, dynamic):
    lowered = check(function, Cell(), (17, 6)[: 1 + dynamic], dynamic=dynamic, backend=Lowered())
    assert (len(lowered.graphs), lowered.notes) == (1, []) and lowered.loops


def root_through_a_view(zero, h):
    zero[:, :2].sqrt_()
    return zero


def product_with_a_logarithm_in_place(zero, h):
    zero.log_()
    return h * zero


def quotient_in_place(zero, h):
    h = h.sin()
    h /= zero
    return h


SINGULAR_AT_ZERO = {
    "in place": lambda zero, h: zero.sqrt_(),
    "through a view": root_through_a_view,
    "after a write": lambda zero, h: zero.mul_(2).sqrt(),
    "product with what was written": product_with_a_logarithm_in_place,
    "quotient in place": quotient_in_place,
    "remainders": lambda zero, h: h.remainder(zero) + h.fmod(zero) + h % zero,
    "special": lambda zero, h: torch.polygamma(1, zero) + torch.special.ndtri(zero / 8),
    "products": lambda zero, h: torch.addcmul(h, h, zero.log()) + h.lerp(h.sin(), 1 / zero),
    "norms": lambda zero, h: (
        F.layer_norm(zero, (4,), eps=0)
        + torch.rms_norm(zero, (4,), None, 0.0)
        + F.normalize(zero, eps=0)
        + F.cosine_similarity(zero, h, eps=0)[:, None]
    ),
}


@pytest.mark.parametrize("name", SINGULAR_AT_ZERO)
def test_an_op_that_is_singular_in_the_unused_last_state_spoils_no_gradient(name):
    singular = SINGULAR_AT_ZERO[name]

    def function(cell, x):
        h, outputs = x[0], []
        for t in range(len(x)):
            outputs.append(h)
            h = singular(cell(x[t], h).sigmoid() * (t != len(x) - 1), h).clamp(-2, 2)
        return torch.stack(outputs)

    assert check(function, Cell(), (6,), backend=Lowered()).loops


@pytest.mark.parametrize(
    "write", [lambda h, x: h.div_(x.exp()), lambda h, x: h.mul_(x.exp())], ids=["div", "mul"]
)
def test_a_state_that_is_written_in_place_keeps_its_gradient(write):
    def function(cell, x):
        h, outputs = x[0] * 1, []
        for step in x:
            outputs.append(h * 1)
            h = write(h, step)
        return torch.stack(outputs)

    assert check(function, Cell(), (6,), backend=Lowered()).loops


@pytest.mark.slow
@pytest.mark.generates
def test_the_same_holds_in_half_in_a_generated_kernel():
    cell, x = Cell(), torch.randn(9, 3, 4, requires_grad=True)
    run = torch.compile(first_and_last_outputs_dropped, backend="fxcast", dynamic=True)
    found, expected = (
        torch.autograd.grad(function(cell, x).sum(), [x, cell.weight])
        for function in (run, first_and_last_outputs_dropped)
    )
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)
    (kernel,) = (row.kernel for row in fxcast.report().rows if row.family == "scan")
    assert "generated" in kernel and "Inductor" not in kernel
