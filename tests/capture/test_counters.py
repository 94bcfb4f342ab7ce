"""An int that a module changes takes one more graph, and not one for each value."""

import copy

import pytest
import torch
from torch import nn

import fxcast
from tests.programs import compiled, error, net, rows


def reads_a_table(self, x):
    start, self.count = self.count, self.count + len(x)
    return self.fc(x + torch.arange(200.0)[start : self.count, None] / 200)


def warms_up(self, x):
    self.count += 1
    return self.fc(x) * min(1, self.count / 100)


def decays(self, x):
    self.count -= 1
    return self.fc(x) * 1.1**self.count


def counts_after_a_break(self, x):
    x = self.fc(x) * self.count
    torch._dynamo.graph_break()
    self.count += 1
    return x


def steps_from_its_position(self, x):
    hidden, outputs = x[0], []
    for step in range(20):
        hidden = (self.fc(hidden) + (self.count + step) / 300).tanh()
        outputs.append(hidden)
    self.count += 20
    return torch.stack(outputs)


@pytest.mark.parametrize("wrap", [compiled, fxcast.enable])
@pytest.mark.parametrize(
    "forward", [reads_a_table, warms_up, decays, counts_after_a_break, steps_from_its_position]
)
def test_a_count_of_calls_is_right_in_two_graphs(wrap, forward):
    model = net(forward)
    model.count = 2
    reference = copy.deepcopy(model)
    wrapped = wrap(model, compiler="aot_eager")
    for _ in range(12):
        x = rows()
        assert error(wrapped(x), reference(x)) < 2e-3
        assert type(model.count) is int and model.count == reference.count
    assert fxcast.report().graphs == 2


def test_a_trainer_may_set_it():
    model, x = net(lambda self, x: self.fc(x) * self.epoch), rows()
    wrapped = compiled(model)
    for model.epoch in range(1, 12):
        assert error(wrapped(x), model(x)) < 2e-3
    assert fxcast.report().graphs == 2


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def test_one_that_only_differs_between_modules_stays_constant():
    for factor in (2, 3, 4):
        compiled(Scaled(factor))(rows())
    assert fxcast.report().graphs == 3


def test_other_backends_keep_it_constant():
    graphs, model = [], Scaled(2)
    wrapped = torch.compile(model, backend=lambda gm, _: graphs.append(gm) or gm)
    for model.factor in (2, 3, 4):
        wrapped(rows())
    assert len(graphs) == 3
