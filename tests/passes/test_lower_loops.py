import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.ops.scan import joint, registry
from fxcast.runtime import half, scales
from tests.passes.loops import (
    Recorder,
    assert_close,
    elman,
    elman_step,
    gradients,
    is_one_scan,
    looping,
    steps,
)
from tests.programs import (
    assert_same_program,
    compiled,
    error,
    functionalized,
    inductor,
    net,
)


def with_dropout(self, h, x):
    h = (F.dropout(self.fc(x) + self.fc(h), 0.5) + torch.randn_like(h)).tanh()
    return h, h


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_graph_trains_at_any_length_and_batch(compiler):
    model = elman()
    call = torch.compile(model, backend="fxcast", dynamic=True, options={"compiler": compiler})
    for length, batch in ((5, 3), (40, 3), (4, 70)):
        input = torch.randn(batch, length, 16).transpose(0, 1)
        assert_close(gradients(model, call, input), gradients(model, model, input))
    assert is_one_scan()
    how = "Inductor" if compiler == "inductor" else "op by op"
    assert f"fxcast scan, {how}" in {row.kernel for row in fxcast.report().rows}


def test_a_scan_of_two_steps_takes_no_graph_of_its_own():
    model = elman()
    call = torch.compile(model, backend="fxcast", dynamic=True, options={"compiler": "aot_eager"})
    for input in (steps(5), steps(2)):
        assert_close(gradients(model, call, input), gradients(model, model, input))
    assert is_one_scan()


def test_weights_come_from_the_cache_once_for_the_whole_loop():
    model = elman().requires_grad_(False)
    call = compiled(model)
    call(steps())
    model.recur.weight.mul_(2)
    before = fxcast.report()
    outputs = [call(input := steps()) for _ in range(3)]
    after = fxcast.report()
    assert after.cache_misses - before.cache_misses == 1
    assert after.cache_hits - before.cache_hits == 3 * after.cached_weights - 1
    assert 1e-5 < error(outputs[-1][0], model(input)[0]) < 5e-3


class Results(TorchDispatchMode):
    """The shapes that ops give, inside scans too."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.fxcast.matmul.default, torch.ops.aten.mm.default):
            self.shapes.append((*args[0].shape, *result.shape[1:], result.dtype))
        return result


def test_a_weights_gradient_is_one_product_in_float32():
    def step(self, h, x):
        h = (h @ self.down).tanh() @ self.up + x
        return h, h

    weights = {"down": torch.randn(16, 32) / 8, "up": torch.randn(32, 16) / 8}
    model = looping(step, **{name: nn.Parameter(x) for name, x in weights.items()})
    assert_same_program(model, (steps(7),))
    loss = compiled(model)(steps(7))[0].sum()
    with Results() as results:
        loss.backward()
    assert sorted(results.shapes) == [(16, 21, 32, torch.float32), (32, 21, 16, torch.float32)]


@pytest.mark.slow
def test_a_gradient_that_is_summed_over_many_steps_keeps_growing():
    def step(self, h, x):
        return h + self.fc(x + h * 0), h

    model = looping(step)
    compiled(model)(torch.ones(3000, 1, 16))[1].sum().backward()
    for parameter in model.parameters():
        assert torch.equal(parameter.grad, torch.full_like(parameter, 3000))
    assert is_one_scan()


@pytest.mark.parametrize("rounds_gradients", [False, True])
@pytest.mark.parametrize("factor", [0.25, 4.0])
def test_gradients_stay_accurate_as_they_shrink_or_grow(factor, rounds_gradients, monkeypatch):
    def step(self, h, x):
        h = self.recur(h) + self.fc(F.silu(self.fc(x)))
        return h * (h.detach() * 0 + 1) - h.detach(), h

    if rounds_gradients:  # As on a GPU.
        for name in ("is_emulated", "prefers_kernel"):
            monkeypatch.setattr(scales, name, lambda *args: False)
    model, input = looping(step, recur=nn.Linear(16, 16, bias=False)), steps(30)
    nn.init.orthogonal_(model.recur.weight, gain=factor)
    actual, expected = (
        gradients(model, call, input, lambda _, last: last.sum())[0]
        for call in (compiled(model), model)
    )
    sizes = expected.flatten(1).norm(dim=1)
    assert sizes.max() / sizes.min() > 1e15
    assert_close(actual, expected, 1e-2)
    assert is_one_scan()


@pytest.mark.filterwarnings("error:Error detected")
def test_a_loop_is_a_scan_under_anomaly_detection():
    model, input = elman(), steps()
    with torch.autograd.set_detect_anomaly(True):
        call = functionalized(model)
        assert_close(gradients(model, call, input), gradients(model, model, input))
        assert is_one_scan() and torch.is_anomaly_check_nan_enabled()
        assert "runs as one scan" in str(fxcast.report())


def test_a_float64_loop_is_a_scan_without_casts():
    def forward(self, inputs):
        state, outputs = (inputs[0], inputs[1]), [inputs[2]]
        for _ in range(6):
            state = self.cell(outputs[-1], state)
            outputs.append(self.fc(state[0]))
        return torch.stack(outputs)

    model = net(forward, cell=nn.LSTMCell(16, 16)).double()
    report = assert_same_program(model, (steps(dtype=torch.float64),), tolerance=1e-12)
    assert is_one_scan() and report.casts_inserted == 0


def test_backward_sees_the_draws_that_forward_made_and_each_call_makes_its_own():
    inner = looping(with_dropout)
    model = net(lambda self, x: self.inner(x)[0] - self.inner(x)[0] * 2, inner=inner)
    report = assert_same_program(model, (steps(requires_grad=True),), functionalized)
    assert report.lowered_ops["loop"] == 2


@pytest.mark.parametrize("wrap", [functionalized, pytest.param(inductor, marks=pytest.mark.slow)])
def test_a_checkpoint_draws_the_same_again(wrap):
    def step(self, h, x):
        h = h + F.dropout(x * self.gain, 0.5) * (h * 0 + 1)
        return h, h

    inner = looping(step, gain=nn.Parameter(torch.ones(3, 16)))
    model = net(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner)
    last = wrap(model)(torch.ones(20, 3, 16))[1]
    last.sum().backward()
    assert torch.equal(inner.gain.grad, last) and last.std() > 1
    assert is_one_scan()


def test_second_derivatives_go_through_a_scan_with_the_same_draws():
    def penalties(call):
        torch.manual_seed(1)
        first = gradients(model, call, input, create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), list(model.parameters()))

    model, input = looping(with_dropout).double(), steps(dtype=torch.float64)
    assert_close(penalties(compiled(model)), penalties(model), 1e-10)
    assert is_one_scan()


@pytest.mark.parametrize("where", ["around the call", "in the model"])
def test_autocast_decides_inside_the_step(where):
    def step(self, h, x):
        gates = self.fc(x) + self.fc(h)
        return gates.tanh().float(), gates

    def forward(self, input):
        with region() if where == "in the model" else contextlib.nullcontext():
            return self.inner(input)

    def run(call):
        with region() if where == "around the call" else contextlib.nullcontext():
            output = call(input)[0]
        return output, *torch.autograd.grad(output.sum(), list(model.inner.parameters()))

    def region():
        return torch.autocast("cpu", torch.bfloat16)

    model, input = net(forward, inner=looping(step)), steps()
    actual, expected = run(functionalized(model)), run(model)
    assert actual[0].dtype == torch.bfloat16 and torch.equal(actual[0], expected[0])
    assert_close(actual, expected, 2e-2)
    assert is_one_scan() and fxcast.report().casts_inserted == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_scan_runs_without_gradients(mode):
    model, input = elman(), steps()
    with mode():
        assert_close(functionalized(model)(input), model(input))
    assert is_one_scan()


def test_only_the_results_that_depend_on_a_parameter_require_grad():
    def forward(self, inputs):
        count, late, h = inputs[0] * 0, inputs[0] * 0, inputs[0] * 0
        for x in inputs:
            count, late, h = count + x, late + h, (self.fc(h) + x).tanh()
        return count, late

    assert_same_program(net(forward), (steps(),))
    assert is_one_scan()


def test_an_operand_may_be_written_after_the_loop():
    def forward(self, inputs):
        rows, voltage = inputs * 2, self.voltage
        for row in rows:
            voltage = (voltage / 2 + row + self.fc.bias).tanh()
        self.voltage.copy_(voltage.detach())
        return voltage + rows.add_(1).sum(0)

    model = net(forward, voltage=torch.randn(3, 16))
    assert_same_program(model, (steps(requires_grad=True),), tolerance=1e-6)
    assert is_one_scan()


def test_the_rows_may_come_from_inference_mode():
    def forward(self, inputs):
        voltage = self.fc.bias.expand_as(inputs[0])
        for row in inputs:
            voltage = (voltage / 2 + row).tanh()
        return voltage

    with torch.inference_mode():
        inputs = steps()
    model = net(forward)
    compiled = torch.compile(model, backend="fxcast", options={"compiler": "eager"})
    found, expected = (
        torch.autograd.grad(run(inputs).sum(), model.fc.bias) for run in (compiled, model)
    )
    torch.testing.assert_close(found, expected)
    assert is_one_scan()


def test_a_float_that_changes_between_calls_is_not_stale():
    model = looping(lambda self, h, x: (F.leaky_relu(h + x, self.slope), h))
    call = torch.compile(model, backend="fxcast", dynamic=True, options={"compiler": "eager"})
    for model.slope in (0.25, 0.75):
        assert_close(call(input := steps()), model(input), 0)
    assert fxcast.report().lowered_ops["loop"] == 1


@pytest.mark.slow
def test_a_loop_inside_a_loop_is_a_scan_inside_a_scan():
    def step(self, h, x):
        for row in x.expand(9, -1, -1):
            h = elman_step(self, h, row)[0]
        return h, h

    report = assert_same_program(looping(step, recur=nn.Linear(16, 16)), (steps(),))
    assert report.lowered_ops["loop"] == 2 and report.cached_weights >= 2


def test_without_kernels_the_graph_holds_no_op_of_ours():
    recorder = Recorder()
    report = assert_same_program(elman(), (steps(),), compiler=recorder, kernels=False)
    graphs = [x for x in recorder.graphs[0].modules() if isinstance(x, torch.fx.GraphModule)]
    assert not recorder.scans() and not any("ops.fxcast" in graph.code for graph in graphs)
    assert not any(node.target is half.linear for x in graphs for node in x.graph.nodes)
    assert report.half_flops_share == 1
    assert any("is no scan: kernels=False" in note for note in report.notes)


def test_a_step_that_cannot_be_traced_stays_a_python_loop(monkeypatch):
    def refuse(body):
        raise ValueError("no\nluck")

    monkeypatch.setattr(joint, "trace", refuse)
    report = assert_same_program(elman(), (steps(requires_grad=True),), functionalized)
    (note,) = (note for note in report.notes if "loop" in note)
    assert "loops.py" in note and "could not be traced (ValueError: no)" in note
    assert "loop" not in report.lowered_ops


@pytest.mark.slow
def test_the_disk_cache_tells_steps_apart_and_needs_no_step_of_an_earlier_process(monkeypatch):
    def cache_hits(slope):
        torch._dynamo.reset()
        monkeypatch.setattr(registry, "_entries", {})
        model, input = looping(lambda self, h, x: (F.leaky_relu(h + x, slope), h)), steps()
        model.requires_grad_(False)
        before = counters["aot_autograd"]["autograd_cache_hit"]
        grads = [
            torch.autograd.grad(f(input.requires_grad_())[0].sum(), input)
            for f in (inductor(model), model)
        ]
        assert_close(*grads, 1e-6)
        assert is_one_scan()
        return counters["aot_autograd"]["autograd_cache_hit"] - before

    assert [cache_hits(slope) for slope in (0.25, 0.5, 0.25)][-1] == 1


def looks_up_its_own_output(self, h, x):
    return (h := self.fc(self.table(h.argmax(-1)) + x)), h


def gathers_sparsely(self, h, x):
    return (h := self.fc(self.table.weight.gather(0, (h > 0).long(), sparse_grad=True) + x)), h


@pytest.mark.parametrize("step", [looks_up_its_own_output, gathers_sparsely])
def test_a_sparse_gradient_stays_sparse(step):
    model, x = looping(step, table=nn.Embedding(16, 16, sparse=True)), steps()
    runs = functionalized(model, blacklist=["linear"]), model
    found, expected = (torch.autograd.grad(run(x)[0].sum(), model.table.weight)[0] for run in runs)
    assert found.is_sparse
    torch.testing.assert_close(found.to_dense(), expected.to_dense())


@pytest.mark.slow
def test_under_inductor_it_is_dense_with_a_warning():
    model = looping(looks_up_its_own_output, table=nn.Embedding(16, 16, sparse=True))
    with pytest.warns(UserWarning, match="dense gradient"):
        inductor(model)(steps())[0].sum().backward()
    assert not model.table.weight.grad.is_sparse
