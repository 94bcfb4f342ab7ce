"""A backward that compiled autograd records from the nodes of an uncompiled graph."""

import pytest
import torch

import fxcast
from tests.marks import slow
from tests.passes.gradients import PROGRAMS
from tests.passes.loops import elman, steps
from tests.programs import compiled, error, rows


@pytest.mark.parametrize("name", ["tied", slow("convolutions"), slow("lstm")])
def test_it_gives_scaled_gradients(name):
    model, x = PROGRAMS[name](), rows()

    def loss():
        return model(x).square().sum() * 1e-12

    expected = torch.autograd.grad(loss(), list(model.parameters()))
    captures = torch._dynamo.utils.counters["compiled_autograd"]["captures"]
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda: loss().backward())()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] > captures
    assert max(map(error, (x.grad for x in model.parameters()), expected)) < 1e-2


@pytest.mark.slow
def test_a_loop_is_still_a_scan():
    model, x = elman(), steps()
    expected = torch.autograd.grad(model(x)[0].square().sum(), list(model.parameters()))
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda: model(x)[0].square().sum().backward())()
    assert any("runs as one scan" in note for note in fxcast.report().notes)
    assert max(map(error, (x.grad for x in model.parameters()), expected)) < 1e-2
