import re

import pytest
import torch
from torch import nn

import fxcast
from fxcast import pipeline
from fxcast.errors import FxcastWarning
from fxcast.ops import dispatch
from tests.programs import compiled

PASSES = [step.__name__ for step in (*pipeline.PLANNING, *pipeline.REWRITING)]


def transformed():
    return fxcast.transform(torch.fx.symbolic_trace(nn.Sequential(nn.Conv1d(2, 2, 1))))


def test_each_pass_is_logged_with_its_time(messages):
    transformed()
    assert [re.fullmatch(r"(\w+) took [\d.]+ ms", x)[1] for x in messages("pipeline")] == PASSES


@pytest.mark.falls_back
def test_a_fallback_is_logged_with_its_cause(messages, monkeypatch):
    def broken(*args):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(dispatch.implementation("sru", "cpu"), "forward", broken)
    with pytest.warns(FxcastWarning):
        fxcast.nn.SRU(4, 4, num_layers=1)(torch.randn(3, 2, 4))
    [message] = messages("ops.fallback")
    assert re.search("on cpu fell back from C.* to reference: .*no such instruction", message)


def test_a_cache_miss_is_logged_with_its_cause(messages):
    model, x = nn.Linear(16, 8, bias=False), torch.randn(2, 16)
    function = compiled(model)
    with torch.no_grad():
        function(x), function(x)
        assert len(messages("runtime.cache")) == 1
        model.weight.add_(1)
        function(x)
    first, second = messages("runtime.cache")
    assert "[8, 16]" in first and "written" in second and "written" not in first


@pytest.mark.parametrize("value", ["1", "True", " yes ", "ON"])
def test_the_switch_prints_the_graph_after_each_pass(monkeypatch, capsys, value):
    monkeypatch.setenv("FXCAST_PRINT_GRAPHS", value)
    transformed()
    parts = re.split(r"# After (\w+)\n", capsys.readouterr().err)
    graphs = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert list(graphs) == PASSES
    assert "float16" in graphs["insert_casts"] and "float16" not in graphs["plan"]


@pytest.mark.parametrize("value", ["", "0", "false", "Off"])
def test_the_switch_can_be_off(monkeypatch, capsys, value):
    monkeypatch.setenv("FXCAST_PRINT_GRAPHS", value)
    transformed()
    assert capsys.readouterr().err == ""


def test_an_unclear_switch_is_refused(monkeypatch):
    monkeypatch.setenv("FXCAST_PRINT_GRAPHS", "ture")
    with pytest.raises(ValueError, match=r"FXCAST_PRINT_GRAPHS 'ture'\. Did you mean 'true'"):
        transformed()
