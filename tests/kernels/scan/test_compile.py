"""Generated kernels as `torch.compile` gives them: the report, the build and its cache."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import fxcast
from benchmarks import loops
from fxcast.errors import FxcastWarning
from fxcast.kernels.cpu import native, scan_source
from tests.passes.loops import elman, looping, steps
from tests.programs import assert_same_program

pytestmark = pytest.mark.generates


def compiled(model, args=None, **options):
    return torch.compile(model, backend="fxcast", options={"compiler": "eager", **options})


def decay(self, h, x):
    return h / 2 + x, h


def kernels():
    return {row.kernel for row in fxcast.report().rows if row.family == "scan"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (loops.layer_norm_lstm, torch.float16),
        (loops.lstm_with_resets, torch.bfloat16),
        (loops.selective_scan, torch.float16),
        (loops.spiking, torch.float16),
    ],
)
def test_a_handwritten_loop_trains_as_one_kernel(make, dtype):
    workload = make(6, 3, 24, "cpu")
    tolerance = 5e-3 if dtype == torch.float16 else 4e-2
    assert_same_program(
        workload.model, workload.inputs, lambda x, _: compiled(x, dtype=dtype), tolerance
    )
    assert kernels() == {f"fxcast scan, generated {native.describe()}"}


def fed_back(self, h, x):
    h = self.cell(x * x[:, :1] + h, h)
    return h, h.mean(1)


def fed_back_through_layers(self, h, x):
    output, _ = self.cell((x + h)[None], (h[:, :8].expand(2, -1, -1), h.expand(2, -1, -1)))
    return output[0].repeat(1, 2), h


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("step", "make", "dtype", "tolerance"),
    [
        (fed_back, lambda: nn.GRUCell(16, 16), torch.float16, 3e-3),
        pytest.param(
            fed_back_through_layers,
            lambda: nn.LSTM(16, 16, 2, proj_size=8),
            torch.bfloat16,
            2e-2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_cell_that_is_stored_in_half_trains_as_one_kernel(step, make, dtype, tolerance):
    model, input = looping(step, cell=make()).to(dtype), steps(dtype=dtype)
    exact = copy.deepcopy(model).double()

    def results(call, owner, input):
        outputs, last = call(input)
        return outputs, *torch.autograd.grad(outputs.sum() + last.sum(), [*owner.cell.parameters()])

    found, wanted = results(compiled(model), model, input), results(exact, exact, input.double())
    assert kernels() == {f"fxcast scan, generated {native.describe()}"}
    for got, want in zip(found, wanted, strict=True):
        assert got.dtype == dtype and (got - want).norm() < tolerance * want.norm()


def test_gradients_are_scaled_for_each_row():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    model = looping(
        lambda self, h, x: ((self.a(self.b(h + x).relu())).tanh(), h), a=first, b=second
    )
    input, weights = steps(requires_grad=True), torch.tensor([1e-12, 1.0, 1e6])[:, None]
    got, want = (
        torch.autograd.grad((call(input)[1] * weights).sum(), input)[0][-1]
        for call in (compiled(model), model)
    )
    assert kernels() == {f"fxcast scan, generated {native.describe()}"}
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 5e-3


@torch.no_grad()
def test_a_mask_from_lengths_keeps_its_kernel_under_a_dispatch_mode():
    """AOTAutograd makes the first call of each graph under one."""
    cell, input, lengths = nn.Linear(16, 16), torch.randn(6, 3, 16), torch.tensor([6, 1, 4])

    def masked(input, lengths):
        h = torch.zeros_like(input[0])
        for t in range(len(input)):
            h = torch.where((t < lengths)[:, None], cell(h + input[t]).tanh(), h)
        return h

    found = compiled(masked, compiler="aot_eager")(input, lengths)
    torch.testing.assert_close(found, masked(input, lengths), atol=5e-3, rtol=0)
    assert kernels() == {f"fxcast scan, generated {native.describe()}"}


@torch.no_grad()
def test_the_source_is_logged_and_has_none_of_the_models_names(messages):
    name = 'odd */ "name"\n#error'
    model = looping(
        lambda self, h, x: (getattr(self, name)(h + x).tanh(), h), **{name: nn.Linear(16, 16)}
    )
    compiled(model)(steps())
    (message,) = messages("kernels.cpu.scan")
    source = Path(message.partition(" is in ")[2]).read_text()
    assert "tanh(" in source and "odd" not in source


@torch.no_grad()
def test_the_report_names_the_op_that_prevents_a_kernel():
    compiled(looping(lambda self, h, x: (self.fc(h + x).cumsum(1).tanh(), h)))(steps())
    assert (
        "Its step is not fused into one kernel, because it has aten::cumsum."
        in fxcast.report().notes[0]
    )
    assert kernels() == {"fxcast scan, op by op"}


@torch.no_grad()
def test_without_a_compiler_the_step_runs_op_by_op():
    model, input = elman(), steps()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        torch.testing.assert_close(compiled(model)(input), model(input), atol=5e-3, rtol=0)
    assert "because there is no C++ compiler" in fxcast.report().notes[0]


@pytest.mark.falls_back
@torch.no_grad()
def test_a_failed_build_warns_and_leaves_the_step_to_the_next_route(monkeypatch):
    monkeypatch.setattr(scan_source, "source", lambda program: "#error broken\n")
    model, input = elman(), steps()
    with pytest.warns(FxcastWarning, match="the step of a loop.*op by op"):
        torch.testing.assert_close(compiled(model)(input), model(input), atol=5e-3, rtol=0)
    assert kernels() == {"fxcast op by op"}


@pytest.mark.falls_back
@torch.no_grad()
def test_the_report_lays_a_failure_on_its_own_loop(monkeypatch):
    broken, sound = (compiled(looping(x)) for x in (lambda self, h, x: (h - x, h), decay))
    with monkeypatch.context() as patch, pytest.warns(FxcastWarning, match="op by op"):
        patch.setattr(scan_source, "source", lambda program: "#error broken\n")
        broken(steps())
    sound(steps())
    assert kernels() == {"fxcast op by op", f"fxcast scan, generated {native.describe()}"}
    torch.compiler.reset()
    sound(steps())
    assert not any("fell back" in note for note in fxcast.report().notes)


@pytest.mark.slow
def test_processes_share_one_build(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    script = """
        import torch
        from tests.kernels.scan.bodies import assert_matches_float64

        operands = [torch.randn(2, 3)], [torch.randn(4, 2, 3)], []
        assert_matches_float64(lambda h, x: ((h + x).tanh(),), *operands)
    """
    environment = {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for count in (2, 1):
        command, root = [sys.executable, "-c", textwrap.dedent(script)], Path(__file__).parents[3]
        runs = [
            subprocess.Popen(command, cwd=root, env=os.environ | environment) for _ in range(count)
        ]
        assert [run.wait(300) for run in runs] == [0] * count
    assert (tmp_path / "calls").read_text().count("fno-math-errno -I") == 1
