"""The weight cache in training loops: steps by hand, sparse gradients, and casts in a step."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.sgd import sgd
from torch.utils.flop_counter import FlopCounterMode

import fxcast
from fxcast.runtime import cache
from fxcast.runtime.cache import sampling
from tests.runtime.test_cache_models import assert_equal, compiled, each_route, transformed


@pytest.fixture(autouse=True)
def empty_cache():
    fxcast.clear_cache()


def one_hot_layer():
    return nn.Sequential(nn.Linear(1000, 32, bias=False)), torch.eye(1000)


@each_route
@pytest.mark.parametrize("clearing", ["none", "zero", "kept", "functional"])
def test_a_step_by_hand_is_seen_where_every_gradient_is_sparse(route, clearing):
    model, tokens = one_hot_layer()
    function, weight = route(model), model[0].weight
    for token in range(1, 9):
        x = tokens[token][None]
        loss = function(x).sum()
        if clearing == "functional":
            weight.data -= torch.autograd.grad(loss, weight)[0]
        else:
            loss.backward()
            weight.data -= weight.grad
        if clearing == "zero":
            weight.grad.data.zero_()
        elif clearing == "none":
            weight.grad = None
        with torch.set_grad_enabled(token % 2 == 0):
            assert_equal(function(x), model(x).half().float())


def through_data(weight):
    weight.data -= weight.grad


def functional_and_fused(weight):
    rates = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0}
    with torch.no_grad():
        sgd([weight], [weight.grad], [None], fused=True, nesterov=False, maximize=False, **rates)


@each_route
@pytest.mark.parametrize("is_on_host", [True, False])
@pytest.mark.parametrize("step", [through_data, functional_and_fused])
def test_a_frozen_cache_follows_training_with_no_optimizer(route, is_on_host, step, monkeypatch):
    monkeypatch.setattr(sampling, "is_on_host", lambda weight: is_on_host)
    model, tokens = one_hot_layer()
    function = route(model, weight_cache="frozen")
    for _ in range(3):
        output = function(x := tokens[7:8])
        assert_equal(output, model(x).half().float())
        output.sum().backward()
        step(model[0].weight)
        model.zero_grad()
    with torch.no_grad():
        assert_equal(function(x), model(x).half().float())


def test_a_frozen_cache_trains_on_the_copy_of_an_evaluation():
    model, tokens = one_hot_layer()
    function = transformed(model, weight_cache="frozen")
    for _ in range(3):
        with torch.no_grad():
            model[0].weight += 1
            function(tokens[:1])
        function(tokens[:1]).sum().backward()
    assert cache.statistics().misses == 3


def test_an_evaluation_before_the_backward_does_not_hide_the_step():
    model, tokens = one_hot_layer()
    function, x = compiled(model), tokens[1:2]
    loss = function(x).sum()
    with torch.no_grad():
        function(x), function(x)
        loss.backward()
        model[0].weight.data -= model[0].weight.grad
        assert_equal(function(x), model(x).half().float())


def test_the_hook_on_a_weight_goes_with_a_step_or_with_the_cache():
    model, tokens = one_hot_layer()
    for end in (fxcast.clear_cache, torch.optim.SGD(model.parameters()).step):
        transformed(model)(tokens[:1]).sum().backward()
        assert model[0].weight._backward_hooks
        end()
        assert not model[0].weight._backward_hooks


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_step_by_hand_is_seen_beside_a_faint_dense_gradient_and_an_idle_layer(is_transposed):
    model, tokens = one_hot_layer()
    model.append(nn.Linear(32, 16))
    if is_transposed:
        model[0].weight = nn.Parameter(model[0].weight.detach().t().contiguous().t())
    function, reference = compiled(model), transformed(model, weight_cache="off")
    for x in tokens[1:9, None]:
        model.zero_grad()
        loss = function(x).sum() + 1e-12 * model[0].weight.square().sum()
        with torch.no_grad():
            function(x), function(x)
            loss.backward()
            model[0].weight.data -= model[0].weight.grad
            assert_equal(function(x), reference(x))


@torch.no_grad()
def test_a_target_network_is_seen_to_change_where_one_layer_barely_does():
    model, tokens = one_hot_layer()
    model.extend(nn.Linear(32, 32) for _ in range(2))
    function = compiled(model)
    for token in range(1, 9):
        function(x := tokens[token][None])
        model[0].weight.data[:, token] += 1
        for layer in model[1:]:
            layer.weight.data += 0.01
        assert_equal(function(x), transformed(model, weight_cache="off")(x))


def test_a_sample_that_was_moved_serves_warm_calls_and_a_batch_of_gradients_leaves_it():
    model, tokens = one_hot_layer()
    function, weight, x = compiled(model), model[0].weight, tokens[7:8]
    function(x).sum().backward()
    torch.autograd.grad(transformed(model)(x).sum(), weight, torch.ones(3), is_grads_batched=True)
    with torch.no_grad():
        function(x)
        with mock.patch.object(cache, "half_copies", side_effect=AssertionError):
            function(x)
        weight.data -= weight.grad
        assert_equal(function(x), model(x).half().float())
    assert cache.statistics().misses == 2


def by_autograd_grad(function, weight, x):
    weight.grad = sum(torch.autograd.grad(function(x).sum(), weight)[0] for _ in range(4))


def after_input_gradients(function, weight, x):
    for _ in range(3):
        x = x.detach().requires_grad_()
        x = x + torch.autograd.grad(function(x).sum(), x)[0]
    function(x.detach()).sum().backward()


def after_several_forwards(function, weight, x):
    sum(function(x).sum() for _ in range(4)).backward()


@pytest.mark.parametrize("train", [by_autograd_grad, after_input_gradients, after_several_forwards])
def test_a_weight_is_cast_once_a_step_however_its_gradient_is_gathered(train):
    model, tokens = one_hot_layer()
    function, optimizer = transformed(model), torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        train(function, model[0].weight, tokens[1:3])
        held = cache.statistics().bytes
        optimizer.step()
    assert (cache.statistics().misses, held) == (3, 0)


@pytest.mark.parametrize("is_on_host", [True, False])
def test_a_step_by_hand_is_seen_while_an_old_graph_keeps_the_copy(is_on_host, monkeypatch):
    monkeypatch.setattr(sampling, "is_on_host", lambda weight: is_on_host)
    model, tokens = one_hot_layer()
    function, weight = transformed(model), model[0].weight
    for x in tokens[1:9, None]:
        output = function(x.requires_grad_())
        assert_equal(output, model(x).half().float())
        output.sum().backward(retain_graph=True)
        weight.data -= weight.grad
        weight.grad = None
        assert_equal(function(x), model(x).half().float())


def test_a_step_by_hand_is_seen_after_a_zero_gradient_and_under_a_dispatch_mode():
    model, tokens = one_hot_layer()
    function, weight, x = transformed(model), model[0].weight, tokens[7:8]
    with FlopCounterMode(display=False):
        for factor in (1, 0):
            (factor * function(x)).sum().backward()
    weight.data -= weight.grad
    assert_equal(function(x), model(x).half().float())


def test_a_backward_inside_a_compiled_function_compiles_nothing_of_the_cache():
    model, tokens = one_hot_layer()
    step = torch.compile(
        lambda x: model(x).sum().backward(), backend="fxcast", options={"compiler": "eager"}
    )
    step(tokens[7:8])
    assert model[0].weight._backward_hooks
    assert fxcast.report().graphs == 1
