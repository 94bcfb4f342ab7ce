"""The race between routes, on a clock that the tests set. Routes here need no Triton."""

import collections

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from fxcast.kernels.cuda import hardware
from fxcast.ops import fallback
from fxcast.ops.routes import Route, cuda, layerwise, tuning
from tests.kernels.cuda.cases import compare_layer, make_layer, run_op, trainable
from tests.programs import error


class Routes:
    """cuDNN, and the reference under the names of the Triton routes. Each notes its calls."""

    def __init__(self, monkeypatch):
        self.seconds = {"cuDNN": 2.0, "Triton on-chip": 1.0, "Triton per-step": 9.0}
        self.calls, self.timed, self.spoil = [], collections.Counter(), {}
        monkeypatch.setattr(tuning, "seconds", self.time)
        for key, (route, accepts) in cuda.ROUTES.items():
            inner = route if key == "cudnn" else layerwise.REFERENCE
            watched = Route(route.name, self.watched(route.name, inner.forward))
            monkeypatch.setitem(cuda.ROUTES, key, cuda._Option(watched, accepts))

    def watched(self, name, forward):
        def run(stack, train):
            self.calls.append(name)
            return self.spoil.get(name, lambda *x: x)(*forward(stack, train))

        return run

    def time(self, trial, route, device):
        self.timed[route.name] += 1
        return self.seconds[route.name]

    def taken(self, layer, train=False):
        run_op(trainable(layer) if train else layer, layer.weights)
        return self.calls[-1]


@pytest.fixture
def routes(monkeypatch, device):
    monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware(True, 227 * 1024))
    return Routes(monkeypatch)


@pytest.fixture
def layer(device):
    return make_layer("gru", device=device, steps=4, layers=2)


@pytest.fixture
def benchmark_flag(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


timing = pytest.mark.usefixtures("benchmark_flag")


def test_nothing_is_timed_unless_asked(routes, layer):
    assert routes.taken(layer) == "cuDNN" and not routes.timed


@timing
@pytest.mark.parametrize("winner", ["cuDNN", "Triton on-chip", "Triton per-step"])
def test_the_fastest_route_is_kept(routes, layer, winner):
    routes.seconds[winner] = 0.5
    compare_layer(layer)
    assert routes.taken(layer) == routes.taken(layer, train=True) == winner


@timing
def test_each_class_of_shape_is_timed_once(routes, device):
    def is_timed(train=False, **options):
        routes.timed.clear()
        routes.taken(make_layer("gru", device=device, **{"steps": 8, **options}), train)
        return bool(routes.timed)

    assert is_timed() and not is_timed() and not is_timed(steps=15, batch=3)
    others = [{"steps": 16}, {"batch": 4}, {"size": 6}, {"train": True}, {"directions": 2}]
    assert all(is_timed(**options) for options in others)


@timing
def test_timing_draws_no_random_number_and_changes_no_operand(routes, layer):
    before = [torch.get_rng_state(), *(tensor.clone() for tensor in layer.tensors())]
    routes.taken(layer, train=True)
    assert routes.timed and all(map(torch.equal, [torch.get_rng_state(), *layer.tensors()], before))


def wrong_results(factor):
    return lambda results, tape: ([results[0] * factor, *results[1:]], tape)


def wrong_gradients(results, tape):
    def run(*args):
        gradients = tape(*args)
        gradients.weights[-1].mul_(1.05)
        return gradients

    return results, run


def out_of_memory(results, tape):
    raise torch.OutOfMemoryError


@timing
@pytest.mark.parametrize(
    "spoil", [wrong_results(1.05), wrong_results(torch.nan), wrong_gradients, out_of_memory]
)
def test_a_fast_route_loses_if_it_disagrees_or_does_not_fit(routes, layer, spoil):
    routes.spoil["Triton on-chip"] = spoil
    assert routes.taken(layer, train=True) == "cuDNN"


@timing
def test_running_out_of_memory_on_cudnn_decides_nothing(routes, layer):
    routes.spoil["cuDNN"] = out_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        routes.taken(layer)
    routes.spoil.clear()
    assert routes.taken(layer) == "Triton on-chip"


@timing
def test_a_batch_with_nan_decides_nothing(routes, layer):
    assert routes.taken(layer._replace(input=layer.input * torch.nan)) == "cuDNN"
    assert routes.taken(layer) == "Triton on-chip"


@timing
@pytest.mark.parametrize("flag", ["cudnn", "torch"])
def test_deterministic_mode_neither_times_nor_uses_a_winner(routes, layer, flag, monkeypatch):
    assert routes.taken(layer) == "Triton on-chip"
    routes.timed.clear()
    if flag == "cudnn":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    else:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert routes.taken(layer) == routes.taken(layer, train=True) == "cuDNN" and not routes.timed


@timing
def test_a_capture_times_nothing_and_uses_an_earlier_winner(routes, layer, monkeypatch):
    routes.taken(layer)
    routes.timed.clear()
    monkeypatch.setattr(hardware, "is_capturing", lambda: True)
    assert routes.taken(layer) == "Triton on-chip"
    assert routes.taken(layer, train=True) == "cuDNN" and not routes.timed


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"mode": "max-autotune"}, "fxcast Triton on-chip"),
        ({"options": {"inductor": {"max_autotune": True}}}, "fxcast Triton on-chip"),
        ({"mode": "reduce-overhead"}, "fxcast cuDNN"),
    ],
)
def test_max_autotune_times_its_own_model(routes, device, layer, options, kernel, monkeypatch):
    monkeypatch.setattr("fxcast.compilers._inductor", lambda inductor, module, inputs: module)
    model, x = nn.GRU(16, 16).to(device), torch.randn(5, 3, 16, device=device)
    assert error(torch.compile(model, backend="fxcast", **options)(x)[0], model(x)[0]) < 5e-3
    assert [row.kernel for row in fxcast.report().rows if row.family] == [kernel]
    assert routes.taken(layer) == "cuDNN"


def broken(results, tape):
    raise RuntimeError("no such kernel")


def broken_backward(results, tape):
    return results, lambda *args: broken(results, tape)


@pytest.mark.falls_back
class TestFailures:
    @pytest.mark.parametrize("spoil", [broken, broken_backward])
    def test_the_next_route_takes_over_for_like_calls_alone(self, routes, layer, device, spoil):
        routes.spoil["cuDNN"] = spoil
        with pytest.warns(FxcastWarning, match="Triton on-chip route.*no such kernel"):
            compare_layer(layer)
        routes.spoil.clear()
        assert routes.taken(layer, train=True) == "Triton on-chip"
        for kind, options in [("lstm", {}), ("gru", {"size": 6}), ("gru", {"steps": 9})]:
            other = make_layer(kind, device=device, **{"steps": 4, "layers": 2, **options})
            assert routes.taken(other, train=True) == "cuDNN"

    def test_the_reference_follows_the_last_route(self, routes, layer):
        routes.spoil = dict.fromkeys(routes.seconds, broken)
        with pytest.warns(FxcastWarning, match="reference route"):
            compare_layer(layer)

    @timing
    def test_a_route_that_fails_its_trial_is_left_out(self, routes, layer):
        routes.spoil["Triton on-chip"] = broken
        with pytest.warns(FxcastWarning, match="no such kernel"):
            assert routes.taken(layer) == "cuDNN"
        assert [failure.route for failure in fallback.failures.values()] == ["Triton on-chip"]


@timing
def test_the_report_names_each_route_that_serves_a_layer(routes, device):
    module = torch.compile(
        nn.GRU(16, 16).to(device), backend="fxcast", options={"compiler": "eager"}
    )
    for batch, seconds in ((2, 1.0), (40, 5.0)):
        routes.seconds["Triton on-chip"] = seconds
        with torch.no_grad():
            module(torch.randn(5, batch, 16, device=device))
    kernels = {row.kernel for row in fxcast.report().rows if row.op == "gru"}
    assert kernels == {"fxcast Triton on-chip or cuDNN"}
