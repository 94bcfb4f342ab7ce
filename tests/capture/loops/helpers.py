"""Run what capture gives with or without the passes, and compare it with eager code."""

import copy
import random

import pytest
import torch
from torch.utils import _pytree as pytree

from fxcast.backend import fxcast
from fxcast.reporting.unrolled import notes_on
from fxcast.runtime.loops import loop


class Captured:
    """A backend that capture takes for fxcast's, and that runs each graph as it comes."""

    def __init__(self):
        self.compiler_fn, self.graphs = fxcast, []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward

    def nodes(self):
        modules = (module for graph in self.graphs for module in graph.modules())
        return [x for m in modules if isinstance(m, torch.fx.GraphModule) for x in m.graph.nodes]

    @property
    def loops(self):
        return sum(node.target is loop for node in self.nodes())

    @property
    def notes(self):
        return list(dict.fromkeys(note for graph in self.graphs for note in notes_on(graph)))


class Lowered(Captured):
    """It also runs the passes. They leave float64 as it is, so results still match closely."""

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return fxcast(graph, inputs, options={"compiler": "eager"})


def _state_of(model):
    return {name: x for name, x in vars(model).items() if not name.startswith("_")}, [
        *model.buffers()
    ]


def observe(call, model, x, has_gradients):
    """Results, the input, the model's state and then gradients, as a tree."""
    torch.manual_seed(1)
    random.seed(1)
    leaf = x.clone().requires_grad_(has_gradients)
    with torch.set_grad_enabled(has_gradients):
        x = leaf.clone()
        seen = (call(model, x), x, _state_of(model))
    leaves = pytree.tree_leaves(seen)
    outputs = [y for y in leaves if isinstance(y, torch.Tensor) and y.requires_grad]
    if not has_gradients:
        return seen
    loss = sum((y * torch.linspace(1, 2, y.numel()).view(y.shape)).sum() for y in outputs)
    sources = [leaf, *model.parameters()]
    return seen, torch.autograd.grad(loss, sources, materialize_grads=True, retain_graph=True)


def assert_same(found, expected):
    (found, structure), (expected, wanted) = map(pytree.tree_flatten, (found, expected))
    assert structure == wanted
    for one, other in zip(found, expected, strict=True):
        if isinstance(other, torch.Tensor):
            torch.testing.assert_close(one, other)
        else:
            assert (type(one), one) == (type(other), other)


def check(function, model, lengths=(5, 9), has_gradients=True, dynamic=True, backend=None):
    """Compare `function(model, x)`, for `x` of [length, 3, 4], with the same in eager code."""
    backend = backend or Captured()
    compiled = torch.compile(function, backend=backend, dynamic=None if dynamic else False)
    model = model.double()
    twin = copy.deepcopy(model)

    def call(model, x):
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled(model, x)

    for length in lengths:
        x = torch.randn(length, 3, 4, dtype=torch.float64)
        expected = observe(function, twin, x, has_gradients)
        assert_same(observe(call, model, x, has_gradients), expected)
    return backend


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 4) / 2)

    def forward(self, x, h):
        return torch.tanh(x + h @ self.weight)


class Spike(torch.autograd.Function):
    """Its gradient is not that of its forward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


def into(table, **expected):
    """Adds a function to a list of parameters, with what is expected of it."""

    def add(function):
        marks = [pytest.mark.slow] * expected.pop("is_slow", False)
        table.append(pytest.param(function, expected, id=function.__name__, marks=marks))
        return function

    return add
