"""The route on which Inductor's code reads the rows and writes the stacks itself."""

import functools

import pytest
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxcast.errors import FxcastWarning
from fxcast.ops import scan
from fxcast.ops.scan.compiled import CompiledStep, _aligned
from fxcast.ops.scan.joint import Body
from fxcast.ops.scan.step import Settings
from fxcast.runtime.loops import loop
from fxcast.torch_internals import aten_graphs
from tests.kernels.scan import bodies


def varied(hidden, previous, row, weight):
    """Gives back its arguments, one value twice, a scalar, booleans and a derived size."""
    new = torch.tanh(hidden @ weight + row * previous)
    return new, row, new, new, hidden, row.t(), new.sum(), new > 0, torch.cat([new, row])


def pointwise(hidden, previous, row, weight):
    return hidden + row, previous


def operands(length, batch):
    shapes = (batch, 3), (batch, 3), (length, batch, 3), (3, 3)
    hidden, previous, rows, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes
    )
    return [hidden, previous], [rows], [weight]


def register(function):
    """For any batch."""
    with FakeTensorMode(shape_env=(shapes := ShapeEnv())):
        batch = shapes.create_symintnode(shapes.create_symbol(5, LocalSource("batch")), hint=5)
        states, (rows,), constants = operands(2, batch)
        arguments = [*states, rows[0], *constants]
        outputs = [x.detach() for x in function(*arguments)[2:]]
    body = Body(function, arguments, states=2, rows=1, outputs=outputs)
    return scan.register(body, functools.partial(loop, function), Settings({}, generates=False))


def with_gradients(results, arguments):
    loss = sum(x.sin().sum() for x in results if x.requires_grad)
    return [*results, *torch.autograd.grad(loss, [x for group in arguments for x in group])]


@pytest.mark.slow
def test_one_compilation_each_way_serves_every_length_and_batch(monkeypatch):
    built, compile_step = [], aten_graphs.Compiled
    monkeypatch.setattr(aten_graphs, "Compiled", lambda *x: built.append(1) or compile_step(*x))
    key = register(varied)
    for length, batch in (1, 4), (2, 2), (3, 7), (40, 4):
        arguments = operands(length, batch)
        actual = with_gradients(scan.scan(key, length, *arguments, []), arguments)
        expected = with_gradients(loop(varied, length, *arguments), arguments)
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    assert len(built) == 2


def test_sizes_that_disagree_are_refused_before_any_code_reads_them():
    states, _, constants = operands(4, 6)
    with pytest.raises(RuntimeError, match="must match the size"):
        scan.scan(register(pointwise), 4, states, operands(4, 2)[1], constants, [])


@pytest.mark.slow
@pytest.mark.falls_back
def test_code_that_holds_for_one_step_alone_is_not_used(monkeypatch):
    step = CompiledStep._step
    monkeypatch.setattr(CompiledStep, "_step", lambda self, t, *rest: step(self, int(t), *rest))
    arguments = operands(5, 4)
    with torch.no_grad(), pytest.warns(FxcastWarning, match="only some of the steps"):
        actual = scan.scan(register(pointwise), 5, *arguments, [])
    torch.testing.assert_close(actual, list(loop(pointwise, 5, *arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 6, 48])
def test_random_steps_match_float64(seed):
    """Inductor's fusion of outer loops gets 6 wrong on torch 2.13, and 48 on 2.11."""
    function, *groups = bodies.random_case(seed)
    key = bodies.register(function, *groups, is_dynamic=seed % 2, inductor={}, generates=False)
    bodies.assert_matches_float64(function, *groups, key=key)


@pytest.mark.parametrize(
    "window",
    [lambda row: row.as_strided((3,), (1,)), lambda row: row.clone().as_strided((3,), (1,), 0)],
)
def test_as_strided_reads_the_row_of_its_own_step(window):
    def function(hidden, previous, row, weight):
        return hidden + window(row), previous

    arguments = operands(4, 5)
    with torch.no_grad():
        actual = scan.scan(register(function), 4, *arguments, [])
    torch.testing.assert_close(actual, list(loop(function, 4, *arguments)))


def test_only_rows_that_a_gpu_would_copy_at_each_step_are_copied_once():
    rows, on_cpu = torch.empty(6, 3, device="meta"), torch.empty(6, 3)[1:]
    assert _aligned(rows) is rows and _aligned(on_cpu) is on_cpu
    assert _aligned(rows[1:]).storage_offset() == 0
