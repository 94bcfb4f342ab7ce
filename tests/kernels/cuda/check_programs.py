"""Whole programs under Inductor, against float64. They need a GPU or Triton's interpreter."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.diagnose.selfcheck import checks_for, run_checks, workers_for
from fxcast.ops import fallback, routes
from fxcast.ops.routes import cuda, tuning
from tests.kernels.cuda.cases import compare_layer, make_layer
from tests.kernels.cuda.test_models import (
    MODULES,
    assert_matches_float64,
    kernels,
    packing,
    sequence,
)
from tests.programs import HALVES, compiled, error, functionalized, inductor, net

EXAMPLES = Path(__file__).parents[3] / "examples"


class TestCudnn:
    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    def test_a_stack_trains_and_infers(self, device, dtype):
        model = net(lambda self, x: self.rnn(self.fc(x)), rnn=MODULES["gru"]()).to(device)
        wrapped, x = inductor(model, dtype=dtype), sequence(device)
        assert_matches_float64(wrapped, model, x, dtype=dtype)
        with torch.no_grad():
            assert error(wrapped(x)[0], model(x)[0]) < 4 * torch.finfo(dtype).eps


def decode(self, x):
    state = None
    for _ in range(3):
        results = self.cell(x, state)
        state = results[1] if isinstance(self.cell, nn.RNNBase) else results
        x = self.fc(results[0] if isinstance(results, tuple) else results)
    return x, state


CELLS = {
    "stack": lambda: nn.LSTM(16, 12, 2, bidirectional=True, proj_size=8),
    "lstm": lambda: nn.LSTMCell(16, 16),
    "gru": lambda: nn.GRUCell(16, 16, bias=False),
}


class TestCellsAndSru:
    @pytest.mark.parametrize(
        ("wrap", "kernel"), [(compiled, "Triton per-step"), (inductor, "cuBLAS and Inductor")]
    )
    @pytest.mark.parametrize("name", CELLS)
    def test_a_decoder_matches_float64(self, device, name, wrap, kernel):
        model = net(decode, cell=CELLS[name]()).to(device)
        x = sequence(device, 1, 3, 16) if name == "stack" else sequence(device, 3, 16)
        assert_matches_float64(wrap(model), model, x)
        assert kernels(None) == {f"fxcast {kernel}"}

    @pytest.mark.parametrize("dtype", HALVES, ids=str)
    def test_an_sru_matches_float64(self, device, dtype):
        model = fxcast.nn.SRU(16, 12, 2, bidirectional=True).to(device)
        assert_matches_float64(inductor(model, dtype=dtype), model, sequence(device), dtype=dtype)
        assert kernels(None) == {"fxcast Triton"}


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_an_enabled_model_matches_float64(device, stance):
    model = net(lambda self, x: self.rnn(self.fc(x)), rnn=MODULES["gru"]()).to(device)
    fxcast.enable(model, compiler="aot_eager")
    with torch.compiler.set_stance(stance):
        assert_matches_float64(model, model, sequence(device))
    assert kernels(None) == {"fxcast cuDNN"}


class TestFaults:
    @pytest.mark.parametrize("stored_in", [torch.float32, torch.bfloat16], ids=str)
    def test_a_checkpointed_layer_can_feed_an_lstm(self, device, stored_in):
        """Backward recomputes the LSTM's input, so Inductor reuses its memory in forward."""

        def forward(self, x):
            hidden = self.rnn(checkpoint(lambda x: self.fc(x).tanh(), x, use_reentrant=False))[0]
            return self.head(self.head(hidden).sin()).float().sin().to(x.dtype)

        model = net(forward, rnn=nn.LSTM(16, 16), head=nn.Linear(16, 16)).to(device, stored_in)
        wrapped, x = inductor(model, dtype=torch.bfloat16), sequence(device).to(stored_in)
        assert_matches_float64(wrapped, model, x, dtype=torch.bfloat16)

    @pytest.mark.parametrize("fullgraph", [False, True])
    def test_cuda_graphs_see_new_lengths(self, device, fullgraph):
        model = net(packing, rnn=nn.GRU(16, 16, 2)).to(device)
        wrapped = torch.compile(
            model, backend="fxcast", mode="reduce-overhead", fullgraph=fullgraph
        )
        # Equal sums and maxima, so that no size of a tensor tells them apart.
        batches = [torch.tensor(lengths) for lengths in ([5, 4, 1], [5, 3, 2]) * 3]
        for lengths in batches:
            assert_matches_float64(wrapped, model, sequence(device), lengths)
        with torch.no_grad():
            for lengths in batches:
                x = sequence(device).detach()
                assert error(wrapped(x, lengths)[0], model(x, lengths)[0]) < 4e-3

    @pytest.mark.parametrize("route", cuda.ROUTES)
    def test_a_length_that_depends_on_data_can_be_one(self, device, route):
        model = net(lambda self, x, keep: self.rnn(x[keep.to(x.device)]), rnn=nn.GRU(16, 16)).to(
            device
        )
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            wrapped = functionalized(model)
            for count in (3, 1):
                with cuda.force_route(route):
                    assert_matches_float64(
                        wrapped, model, sequence(device), torch.arange(5) < count
                    )
        assert fxcast.report().graphs == 1 and kernels(None)

    @pytest.mark.parametrize("route", cuda.ROUTES)
    def test_running_out_of_memory_changes_nothing(self, device, route, monkeypatch):
        layer = make_layer("lstm", device=device)
        option = cuda.ROUTES[route]
        greedy = routes.Route("greedy", lambda *args: layer.input.new_empty(2**50))
        with cuda.force_route(route):
            with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="memory"):
                patch.setitem(cuda.ROUTES, route, option._replace(route=greedy))
                compare_layer(layer)
            compare_layer(layer)
        assert not fallback.failures

    @pytest.mark.parametrize("mode", [None, "max-autotune"])
    def test_routes_are_timed_on_the_device(self, device, mode, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", mode is None)
        model = nn.GRU(16, 16).to(device)
        wrapped = torch.compile(model, backend="fxcast", mode=mode)
        for _ in range(4):
            assert_matches_float64(wrapped, model, sequence(device))
        (winner,) = tuning.winners.values()
        assert kernels(None) == {f"fxcast {winner.name}"}


def test_the_self_check_passes_on_every_route(device):
    where = torch.zeros(0, device=device).device
    checks = [check for check in checks_for(where) if check.op != "linear"]
    outcomes = list(run_checks(checks, workers_for(where)))
    assert [outcome for outcome in outcomes if outcome.causes or not outcome.matches] == []
    assert {outcome.kernel for outcome in outcomes} >= {"Triton", "cuDNN", "Triton per-step"}


@pytest.mark.parametrize("model", ["sru", "lstm", "gru-cell"])
def test_the_language_model_learns_as_in_float32(device, model, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # The example sets it.
    main = runpy.run_path(str(EXAMPLES / "language_model.py"))["main"]
    if device == "cpu":
        main.__globals__.update(LENGTH=4, BATCH=4, SIZE=16)
    main(["--model", model, "--steps", "8" if device == "cpu" else "300"])
    output = capsys.readouterr().out
    with capsys.disabled():
        print(output)
    mixed, baseline = map(float, re.findall(r"^\w+ float\d+ +(\S+) +\S+$", output, re.MULTILINE))
    assert mixed == pytest.approx(baseline, rel=0.02) and (device == "cpu" or mixed < 2)
    assert kernels(None) and "fxcast reference" not in kernels(None)
    assert model == "sru" or tuning.winners
