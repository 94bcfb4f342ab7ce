"""Where FX or Inductor would read an operator otherwise than Python does."""

import pytest
import torch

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


def test_floats_that_follow_the_step_are_divided_as_in_python():
    def forward(self, x):
        h, outputs = x[0], []
        for t in range(len(x)):
            h = h / 2 + x[t] * (t * 0.01 // 0.1 + t // -0.1 + 0.9 // (t + 1) + 7.5 // (t + 1))
            outputs.append(h)
        return torch.stack(outputs)

    model, x = net(forward), torch.ones(60, 3)
    torch.testing.assert_close(inductor(model)(x), model(x))
