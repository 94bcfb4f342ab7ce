"""Small models, each of which is hard to diagnose in one way."""

import random

import torch
from torch import nn

from fxcast import Policy

ALL_MATMULS = Policy(whitelist="matmul")
"""Also those that the plan would keep in float32 for their consumers."""


class Broken(nn.Module):
    """Two graphs."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.second(hidden).softmax(-1)


class Cache:
    def __init__(self):
        self.keys = []


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.dropout = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()
        self.register_buffer("total", torch.zeros(8))
        self.register_buffer("latest", torch.zeros(4, 8))
        self.calls, self.history = 0, []

    @torch.compiler.disable
    def drift(self):
        self.fc.weight.data.mul_(1 + random.random())
        self.fc.bias.data = self.fc.bias.data + 1

    def forward(self, x, cache):
        self.drift()
        hidden = self.dropout(self.norm(self.fc(x.mul_(2))))
        self.total = self.total + hidden.detach().sum(0)
        self.latest[:] = hidden
        self.calls += 1
        self.history.append(hidden)
        cache.keys.append(hidden)
        return hidden + self.total


def check_nothing_changes(diagnose):
    """`diagnose(model, args)` leaves no trace on a `Restless` model."""
    model, x, cache = Restless(), torch.randn(4, 8), Cache()
    model.fc.weight.grad = grad = torch.ones(8, 8)

    def observe():
        state = model.state_dict(keep_vars=True)
        tensors = [x, grad, torch.get_rng_state(), *state.values()]
        facts = [(id(t), t.data_ptr(), t.requires_grad) for t in state.values()]
        facts += [model.calls, len(model.history), len(cache.keys), random.getstate()]
        return [t.detach().clone() for t in tensors], facts, [*vars(model)]

    before = observe()
    result = diagnose(model, (x, cache))
    after = observe()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]
    assert model.fc.weight.grad is grad and model.fc.bias.grad is None
    return result


class Scores(nn.Module):
    """The product overflows, though the scaled scores would fit."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        query = self.fc(x * 300)
        scores = query @ query.T
        return (scores / 1e5).softmax(-1) @ x


class Distances(nn.Module):
    """Large terms cancel."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        points = 10 + x / 10
        square = points.square().sum(-1)
        cross = points @ points.T
        return square[:, None] + square - 2 * cross, self.fc(x)


class Factor(nn.Module):
    """Rounding undoes the jitter, and the factorization raises."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        hidden = self.fc(x)
        return torch.linalg.cholesky(hidden @ hidden.T + 1e-4 * torch.eye(len(x)))


class Block(nn.Module):
    def __init__(self, gain, breaks):
        super().__init__()
        self.fc, self.breaks = nn.Linear(16, 16), breaks
        self.fc.weight.data *= gain

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return nn.functional.layer_norm(x + self.fc(x), (16,))


def blocks(breaks=False):
    """Only `2.fc` overflows. With `breaks`, one graph serves every block."""
    return nn.Sequential(*(Block(gain, breaks) for gain in (1, 1, 2e5, 1)))
