"""Models to freeze, and references for them."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast.runtime.frozen import FrozenWeight


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """`freeze` runs the collector, which need not walk all of torch each time."""
    compiled(mlp())(torch.ones(24))
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def matrices(model):
    return {name for name, x in model.named_parameters() if x.dim() > 1}


def compiled(model, compiler="eager", dynamic=None, **options):
    options["compiler"] = compiler
    return torch.compile(model, backend="fxcast", dynamic=dynamic, options=options)


def frozen_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, FrozenWeight)}


def with_rounded(model, names, dtype=torch.float16):
    """A plain copy of a model, with the values that freezing those weights should leave."""
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    for name in names:
        weight = reference.get_parameter(name)
        weight.copy_(weight.to(dtype))
    return reference


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def mlp():
    return nn.Sequential(nn.Linear(24, 40), nn.LayerNorm(40), nn.ReLU(), nn.Linear(40, 20))


class Tied(nn.Module):
    def __init__(self, words=50, width=24):
        super().__init__()
        self.embed, self.mix = nn.Embedding(words, width), nn.Linear(width, width)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, words):
        rows = self.embed(words)
        return self.head(rows + self.mix(rows).tanh())


class Paths(nn.Module):
    """Every path but the first reads the weight in some other way."""

    def __init__(self):
        super().__init__()
        self.layer, self.other = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, input, path="linear"):
        weight = self.layer.weight
        if path == "transposed":
            return input @ weight
        if path == "sliced":
            return F.linear(input, weight[3:20]) + F.linear(input, weight[16:])[:, :1]
        if path == "float":
            return input * weight.norm(dim=0) + weight[5] + weight.new_ones(())
        if path == "lookup":
            return F.embedding(input.argmax(-1), weight)
        if path == "break":
            view = weight.t()[:, 4:]
            torch._dynamo.graph_break()
            return input @ view
        return self.other(input) if path == "other" else self.layer(input)


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.inner = nn.Linear(24, 32), nn.Linear(32, 32)
        self.cell = nn.GRUCell(32, 32)

    def forward(self, input):
        hidden, outputs = input.new_zeros(input.shape[1], 32), []
        for step in input:
            hidden = self.cell((self.entry(step) + self.inner(hidden)).tanh(), hidden)
            outputs.append(hidden)
        return torch.stack(outputs)


class Attention(nn.Module):
    """It slices one weight for the queries, and for the keys and values."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2)

    def forward(self, input):
        memory = input[:2] + 1
        return self.attention(input, memory, memory)[0]


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, input):
        return torch.utils.checkpoint.checkpoint(self.inner, input, use_reentrant=False)
