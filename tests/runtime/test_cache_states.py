"""Whatever is done to a model, in whatever order, the cache never shows in its results."""

import contextlib
import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import fxcast
from fxcast.runtime import cache

MODES = st.sampled_from([contextlib.nullcontext, torch.no_grad, torch.inference_mode])
OPTIMIZERS = st.sampled_from([{"foreach": False}, {"foreach": True}, {"fused": True}])
WEIGHTS = st.sampled_from(["cell.weight_ih", "cell.weight_hh", "out.weight", "out.bias"])
INPUT = torch.linspace(-1, 1, 3 * 20).view(3, 20).requires_grad_()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(20, 20), nn.Linear(20, 20)

    def forward(self, x):
        return self.out(self.cell(x)) @ self.out.weight[:6].T


def transformed(weight_cache):
    gm = fxcast.transform(torch.fx.symbolic_trace(Model()), weight_cache=weight_cache)
    return lambda: copy.deepcopy(gm), lambda module: module(INPUT)


def compiled(weight_cache):
    options = {"compiler": "aot_eager", "weight_cache": weight_cache}
    return Model, torch.compile(lambda module: module(INPUT), backend="fxcast", options=options)


class Twins(RuleBasedStateMachine):
    """Two equal models, one cached and one not, that have everything done to both."""

    def __init__(self, cached, uncached):
        super().__init__()
        self.runners = [cached[1], uncached[1]]
        self.models = [cached[0](), uncached[0]()]
        self.models[1].load_state_dict(self.models[0].state_dict())
        self.pending = []

    def change(self, action):
        # Autograd refuses a backward after a tracked write, and is wrong after an untracked one.
        self.pending.clear()
        for model in self.models:
            action(model)

    @rule(mode=MODES)
    def forward(self, mode):
        with mode():
            results = [run(model) for run, model in zip(self.runners, self.models, strict=True)]
        assert torch.equal(*results)
        if results[0].requires_grad:
            self.pending.append(results)

    @precondition(lambda self: self.pending)
    @rule(together=st.booleans())
    def backward(self, together):
        taken = [self.pending.pop() for _ in range(len(self.pending) if together else 1)]
        for results in zip(*taken, strict=True):
            torch.cat(results).square().mean().backward()
        grads = [{name: p.grad for name, p in model.named_parameters()} for model in self.models]
        assert all(grad is not None for grad in grads[0].values())
        torch.testing.assert_close(*grads, rtol=0, atol=0)

    @rule(options=OPTIMIZERS, zero_grad=st.booleans())
    def step(self, options, zero_grad):
        def action(model):
            torch.optim.Adam(model.parameters(), 0.01, **options).step()
            if zero_grad:
                model.zero_grad()

        self.change(action)

    @rule(assign=st.booleans())
    def load_state_dict(self, assign):
        state = Model().state_dict()
        self.change(lambda model: model.load_state_dict(copy.deepcopy(state), assign=assign))

    @rule(name=WEIGHTS)
    def write_through_data(self, name):
        self.change(lambda model: model.get_parameter(name).data.mul_(0.9))

    @rule(name=WEIGHTS)
    def write_through_numpy(self, name):
        self.change(lambda model: model.get_parameter(name).detach().numpy().__imul__(-1))

    @rule(name=WEIGHTS, index=st.integers(0, 11))
    def write_one_element(self, name, index):
        self.change(lambda model: model.get_parameter(name).detach().view(-1)[index].add_(0.5))

    @rule(name=WEIGHTS, index=st.integers(0, 11))
    def rebind(self, name, index):
        def action(model):
            values = model.get_parameter(name).detach().clone()
            values.view(-1)[index] += 0.5
            model.get_parameter(name).data = values

        self.change(action)

    @rule()
    def convert(self):
        self.change(lambda model: model.to(torch.bfloat16).to(torch.float32))

    @rule()
    def deepcopy(self):
        self.pending.clear()
        self.models = copy.deepcopy(self.models)

    @rule()
    def clear_cache(self):
        fxcast.clear_cache()


@pytest.mark.parametrize("route", [transformed, compiled])
def test_results_always_equal_those_without_the_cache(route):
    cached, uncached, hits = route("auto"), route("off"), []

    class Machine(Twins):
        def teardown(self):
            self.forward(torch.no_grad)
            hits.append(cache.statistics().hits)

    run_state_machine_as_test(
        lambda: Machine(cached, uncached),
        settings=settings(max_examples=40, stateful_step_count=40),
    )
    assert any(hits)
