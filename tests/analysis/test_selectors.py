"""Rules and pins as people write them, and as they are after the model has changed."""

import warnings

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from tests.programs import EVERY_TRACER, compiled, dtypes, net, report_of, rows, traced


def enabled(model, args=(), **options):
    return fxcast.enable(model, compiler="eager", **options)


def run(model, wrap, **options):
    wrapped = wrap(model, [rows()], **options)
    wrapped(rows())
    return report_of(wrapped)


def forward(self, x):
    return self.other(self.fc(x))


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer

    def forward(self, x):
        return self.base_layer(x)


@pytest.mark.parametrize("wrap", EVERY_TRACER)
@pytest.mark.parametrize("name", ["torch.nn.Linear", "nn.Linear", "Linear"])
def test_a_class_is_found_by_its_public_name(name, wrap):
    model = net(lambda self, x: self.conv(self.fc(x)), conv=nn.Conv1d(4, 4, 1))
    report = run(model, wrap, float_modules=name)
    assert dtypes(report, "linear") + dtypes(report, "conv1d") == ["float32", "float16"]


@pytest.mark.parametrize(
    "fields", [{"float_modules": ["de\u0301*"]}, {"pins": [("de\u0301codeur", "linear")]}]
)
def test_an_accent_may_be_stored_apart_from_its_letter(fields):
    model = net(lambda self, x: self.décodeur(self.fc(x)), décodeur=nn.Linear(16, 16))
    assert dtypes(run(model, compiled, **fields), "linear") == ["float16", "float32"]


def test_the_name_of_a_module_goes_before_that_of_a_class():
    model = net(lambda self, x: self.Linear(self.fc(x)), Linear=nn.Linear(16, 16))
    assert dtypes(run(model, compiled, float_modules="Linear"), "linear") == ["float16", "float32"]


@pytest.mark.parametrize("wrap", [*EVERY_TRACER, enabled])
@pytest.mark.parametrize("code", ["", "return self.other(self.fc(x))"])
def test_a_pin_covers_a_layer_that_a_wrapper_has_moved(code, wrap):
    model = Adapter(net(forward, other=Adapter(nn.Linear(16, 16))))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        report = run(model, wrap, pins=[("other", "linear", code)])
    assert dtypes(report, "linear") == ["float16", "float32"]


@pytest.mark.parametrize("wrap", [traced, compiled, enabled])
@pytest.mark.parametrize(
    "fields",
    [
        {"float_modules": "fc, other"},
        {"half_modules": "other.Linear"},
        {"half_modules": nn.Conv2d},
        {"pins": [("gone", "linear")]},
        {"pins": [("fc", "conv1d")]},
        {"pins": [("", "matmul", "scores = q @ k")]},
    ],
)
def test_what_matches_nothing_warns_once(fields, wrap):
    with pytest.warns(FxcastWarning, match="matches nothing") as caught:
        run(net(forward, other=nn.Linear(16, 16)), wrap, **fields)
    assert len(caught) == 1


@pytest.mark.parametrize("wrap", [compiled, enabled])
def test_a_pin_for_a_later_graph_does_not_warn(wrap):
    def forward(self, x):
        x = self.fc(x)
        torch._dynamo.graph_break()
        return self.other(x) @ x.t()

    pins = [("other", "linear"), ("", "matmul"), ("unused", "linear")]
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        run(net(forward, other=nn.Linear(16, 16), unused=nn.Linear(1, 1)), wrap, pins=pins)


def test_a_bare_recurrent_modules_pin_names_no_line_of_fxcast():
    model = nn.GRU(16, 16)
    with pytest.warns(FxcastWarning, match="pin every product"):
        (pin,) = fxcast.calibrate(model, [1e6 * rows()]).pins
    assert pin[:3] == ("", "gru", "")
    stored = pin._replace(code="return getattr(torch.ops.fxcast, kind)(")
    assert dtypes(run(model, compiled, pins=[stored]), "gru") == ["float32"]
