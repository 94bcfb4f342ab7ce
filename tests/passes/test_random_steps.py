"""Seeded random steps against eager: whatever is moved, opened or deferred, the results stay."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from tests.programs import assert_same_program, net


def written(self, a, b):
    result = self.fc(a)
    result[:, :4] += b[:, 4:8]
    return result.tanh_()


def without_grad(self, a, b):
    with torch.no_grad():
        gate = self.fc(a).sigmoid()
    return gate * b


OPS = [
    lambda self, a, b: self.fc(a),
    lambda self, a, b: a @ self.square,
    lambda self, a, b: (self.square @ a.t()).t(),
    lambda self, a, b: F.linear(a[:, None], self.square.t()).squeeze(1) + b,
    lambda self, a, b: torch.addmm(b, a, self.square),
    lambda self, a, b: self.joint(torch.cat([a, b], 1)),
    lambda self, a, b: torch.einsum("bi,oi->bo", a, self.fc.weight),
    lambda self, a, b: self.gru(a, b),
    lambda self, a, b: self.lstm(a, (b, a))[1],
    lambda self, a, b: self.norm(a + b.sin()),
    lambda self, a, b: a.softmax(0) + b.log_softmax(-1) / 4,
    lambda self, a, b: a.sigmoid() * b,
    lambda self, a, b: torch.lerp(a, b.detach(), self.fc.bias.sigmoid()),
    lambda self, a, b: a - b.mean() + b.sum(0) / 4,
    lambda self, a, b: torch.cat(a.split([5, 11], 1)[::-1], -1),
    lambda self, a, b: a.reshape(a.size(0), 4, 4).transpose(1, 2).flatten(1),
    lambda self, a, b: F.glu(torch.stack([a, b], 2), 2)[..., 0],
    lambda self, a, b: F.dropout(a.contiguous(), 0.25),
    lambda self, a, b: self.conv(a.unsqueeze(1)).view_as(a),
    lambda self, a, b: self.fc.bias.expand_as(a) * b[:1],
    lambda self, a, b: torch.zeros_like(a) + a.size(0),
    written,
    without_grad,
]


def random_model(chance):
    """Two states and two rows start the values. Each op adds one, and any can be a result."""
    count = chance.randint(2, 7)
    ops = [(chance.choice(OPS), *(chance.randrange(4 + i) for _ in "ab")) for i in range(count)]
    first, second, output = (chance.randrange(start, 4 + count) for start in (4, 0, 2))

    def forward(self, inputs):
        states, outputs = (inputs[0] / 2, torch.ones_like(inputs[0])), []
        for rows in zip(inputs, inputs.detach().cos(), strict=True):
            values = [*states, *rows]
            for op, a, b in ops:
                values.append(op(self, values[a], values[b]))
            states = values[first].tanh(), values[second] * 0.5
            outputs.append(values[output] * 1)
        return torch.stack(outputs), states[0]

    return net(
        forward,
        square=nn.Parameter(torch.randn(16, 16) / 4),
        joint=nn.Linear(32, 16),
        gru=nn.GRUCell(16, 16),
        lstm=nn.LSTMCell(16, 16),
        norm=nn.LayerNorm(16),
        conv=nn.Conv1d(1, 1, 3, padding=1),
    )


def check(seed, compiler="eager"):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    dtype, tolerance = chance.choice([(torch.float64, 1e-9), (torch.float32, 2e-2)])
    model, is_dynamic = random_model(chance).to(dtype), chance.random() < 0.3
    for parameter in model.parameters():
        parameter.requires_grad_(chance.random() < 0.8)
    input = torch.randn(6, 3, 16, dtype=dtype, requires_grad=chance.random() < 0.5)

    def wrap(model, args):
        options = {"compiler": compiler}
        return torch.compile(model, backend="fxcast", dynamic=is_dynamic, options=options)

    report = assert_same_program(model, (input,), wrap, tolerance)
    assert not [note for note in report.notes if "is no scan" in note]
    return fxcast.report()


@pytest.mark.parametrize(
    "seed", [0, 1, 59, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 10))]
)
def test_a_random_step_gives_eagers_results_and_gradients(seed):
    check(seed)
