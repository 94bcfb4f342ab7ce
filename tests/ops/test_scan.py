import functools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxcast.errors import FxcastWarning
from fxcast.ops import scan
from fxcast.ops.scan.joint import Body
from fxcast.ops.scan.step import Settings
from fxcast.runtime.loops import loop
from fxcast.torch_internals import aten_graphs
from tests.passes.loops import is_one_scan
from tests.programs import functionalized


def step(hidden, count, row, weight, unused):
    hidden = torch.tanh_(hidden @ weight + row.t() * torch.tensor([1.0, 2.0, 3.0]))
    return hidden, count + 1, hidden * row.t(), hidden.argmax()


def operands(length=4):
    options = {"dtype": torch.float64, "requires_grad": True}
    hidden, weight, unused = (torch.randn(*shape, **options) for shape in [(2, 3), (3, 3), (1,)])
    return [hidden, torch.tensor(0)], [torch.randn(length, 3, 2, **options)], [weight, unused]


def register(function=step, options=None):
    states, rows, constants = operands()
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        arguments = list(map(mode.from_tensor, [*states, *rows, *constants]))
        arguments[2] = arguments[2][0]
    real = function(*states, rows[0][0], *constants)[2:]
    outputs = [mode.from_tensor(x.detach()) for x in real]
    body = Body(function, arguments, states=2, rows=1, outputs=outputs)
    return scan.register(body, functools.partial(loop, function), Settings(options))


@pytest.fixture(scope="module")
def key():
    return register()


@pytest.mark.parametrize("length", [1, 70])
def test_it_gives_what_the_plain_loop_gives_at_any_strides(key, length):
    states, rows, constants = operands(length)
    states[0], rows[0] = states[0].t().contiguous().t(), rows[0].mT.contiguous().mT
    actual = scan.scan(key, length, states, rows, constants, [])
    expected = loop(step, length, states, rows, constants)
    torch.testing.assert_close(actual, list(expected), rtol=1e-14, atol=1e-14)
    assert [x.requires_grad for x in actual] == [True, False, True, False]
    assert torch.autograd.grad(actual[0].sum(), constants, allow_unused=True)[1] is None


def test_a_large_output_is_stacked_like_a_small_one():
    def running(total, row):
        return total + row, total * row

    total, rows = torch.zeros(300_000, dtype=torch.float64), torch.randn(3, 300_000).double()
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        fake = mode.from_tensor(total)
    body = Body(running, [fake, fake], states=1, rows=1, outputs=[fake])
    key = scan.register(body, functools.partial(loop, running), Settings(None, generates=False))
    expected = loop(running, 3, [total], [rows], [])
    torch.testing.assert_close(scan.scan(key, 3, [total], [rows], [], []), list(expected))


def test_its_derivatives_match_finite_differences(key):
    (hidden, count), (rows,), (weight, unused) = operands()

    def run(hidden, rows, weight):
        return tuple(scan.scan(key, 4, [hidden, count], [rows], [weight, unused], [])[::2])

    assert torch.autograd.gradcheck(run, (hidden, rows, weight), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, (hidden, rows, weight), fast_mode=True)


@pytest.mark.slow
def test_its_schema_and_fake_agree_with_it(key):
    torch.library.opcheck(scan.scan, (key, 4, *operands(), []))


def test_a_key_stands_for_what_the_step_computes(key):
    def other_constant(hidden, count, row, weight, unused):
        hidden = torch.tanh_(hidden @ weight + row.t() * torch.tensor([1.0, 2.0, 4.0]))
        return hidden, count + 1, hidden * row.t(), hidden.argmax()

    def other_backward(hidden, count, row, weight, unused):
        return step(hidden.detach(), count, row, weight, unused)

    assert register() == key
    assert len({key, register(other_constant), register(other_backward), register(options={})}) == 4


def test_wrong_operands_are_named(key):
    states, rows, constants = operands()
    with pytest.raises(RuntimeError, match="no step has the key 'other'"):
        scan.scan("other", 4, [x.detach() for x in states], [], [], [])
    with pytest.raises(RuntimeError, match="rows"):
        scan.scan(key, 5, states, rows, constants, [])
    with pytest.raises(RuntimeError, match="at least 1"):
        scan.scan(key, 0, states, [rows[0][:0]], constants, [])
    with pytest.raises(RuntimeError, match="the step takes"):
        scan.scan(key, 4, states, [rows[0].float()], constants, [])


@pytest.mark.falls_back
def test_a_step_that_inductor_cannot_compile_runs_op_by_op(monkeypatch):
    def fail(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(aten_graphs, "Compiled", fail)
    arguments = operands()
    with pytest.warns(FxcastWarning, match="the step of a loop.*op by op.*no compiler"):
        actual = scan.scan(register(options={}), 4, *arguments, [])
    torch.testing.assert_close(actual, list(loop(step, 4, *arguments)))


def test_a_conjugate_in_a_step_counts_in_the_first_call_too():
    """AOTAutograd runs that call under a dispatch mode."""

    def conjugating(inputs):
        state = inputs[0]
        for input in inputs:
            state = (0.9 * state + input).conj()
        return state + 0

    inputs = torch.randn(20, 3, dtype=torch.cfloat)
    torch.testing.assert_close(functionalized(conjugating)(inputs), conjugating(inputs))
    assert is_one_scan()
