"""Where FX or Inductor would read an operator otherwise than Python does."""

import pickle

import pytest
import torch

import fxcast
from tests.programs import compiled, inductor, net


def steps_towards_zero(self, x):
    h = torch.zeros_like(x[0])
    for t, step in enumerate(x):
        h = h + step * (-1) ** (h > 0).long() + (-0.5) ** (step * t)
    return h + (-2) ** x[0]


@pytest.mark.parametrize("wrap", [compiled, inductor])
def test_a_negative_base_stays_negative(wrap):
    model = net(steps_towards_zero)
    call = wrap(model)
    for length in (20, 21, 22):
        x = torch.full((length, 3), 2.0)
        torch.testing.assert_close(call(x), model(x))


def test_a_negative_base_stays_negative_in_a_pickle():
    def signed(n):
        return (-2) ** n + (-3) ** n.shape[0]

    module, n = fxcast.transform(torch.fx.symbolic_trace(signed)), torch.tensor([2.0, 3.0])
    for _ in range(2):
        module = pickle.loads(pickle.dumps(module))
        torch.testing.assert_close(module(n), signed(n))


def exported_for_any_size(model):
    shapes = [{0: torch.export.Dim.AUTO}]
    return fxcast.export(model, (torch.ones(4, 2),), dynamic_shapes=shapes).module()


@pytest.mark.parametrize("wrap", [compiled, inductor, exported_for_any_size])
def test_a_negative_base_to_the_power_of_a_size_alternates(wrap):
    model = net(lambda self, x: x * (-1) ** x.size(0) + pow(-2, x.size(0) + 1))
    call = wrap(model)
    for size in range(4, 8):
        assert torch.equal(call(x := torch.ones(size, 2)), model(x))


def test_floats_that_follow_the_step_are_divided_as_in_python():
    def forward(self, x):
        h, outputs = x[0], []
        for t in range(len(x)):
            h = h / 2 + x[t] * (t * 0.01 // 0.1 + t // -0.1 + 0.9 // (t + 1) + 7.5 // (t + 1))
            outputs.append(h)
        return torch.stack(outputs)

    model, x = net(forward), torch.ones(60, 3)
    torch.testing.assert_close(inductor(model)(x), model(x))
