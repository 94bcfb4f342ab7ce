"""The cache keeps a sequence's weights packed for cuDNN. Without a GPU, CPU tensors stand in."""

from unittest import mock

import pytest
import torch
from torch import nn

import fxcast
from fxcast.cells.layer import Layer
from fxcast.formats import flat
from fxcast.ops.routes import cudnn
from fxcast.runtime import cache
from tests.programs import compiled, error, net, traced

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

MODULES = {
    "lstm": lambda: nn.LSTM(16, 24, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(16, 24, proj_size=8),
    "gru": lambda: nn.GRU(16, 17, bias=False),
    "rnn": lambda: nn.RNN(16, 16, 3),
}
each_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(autouse=True)
def empty_cache():
    fxcast.clear_cache()


@pytest.fixture
def flattenings():
    with mock.patch.object(flat, "_flatten", wraps=flat._flatten) as spy:
        yield spy


def model_of(name, device):
    return net(lambda self, x: self.rnn(x)[0], rnn=MODULES[name]()).to(device)


@each_module
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_packs_a_stack_once_for_each_value(name, mode, device, flattenings):
    model, x = model_of(name, device), torch.randn(5, 3, 16, device=device)
    cached, uncached = traced(model), traced(model, weight_cache="off")
    for _ in range(2):
        with mode():
            expected = uncached(x)
            assert error(expected, model(x)) < 5e-3
            flattenings.reset_mock()
            for _ in range(3):
                assert torch.equal(cached(x), expected)
        assert flattenings.call_count == 1
        model.rnn.weight_hh_l0.data.mul_(0.5)
    # The buffer has room for biases, even if the layer has none.
    assert cache.statistics().bytes <= 1.1 * sum(x.nbytes for x in model.rnn.parameters()) / 2


def test_a_changed_bias_is_seen_without_packing_again(device, flattenings):
    model, x = model_of("projected", device), torch.randn(5, 3, 16, device=device)
    function = traced(model)
    with torch.no_grad():
        function(x)
        model.rnn.bias_hh_l0.data[3] += 5
        assert error(function(x), model(x)) < 5e-3
    assert flattenings.call_count == 1


@each_module
def test_many_calls_before_one_backward_share_one_buffer(name, device, flattenings):
    model, inputs = model_of(name, device), torch.randn(10, 5, 3, 16, device=device)
    model.rnn.weight_ih_l0.requires_grad_(False)
    trained = [x for x in model.rnn.parameters() if x.requires_grad]

    def gradients(function):
        flattenings.reset_mock()
        return torch.autograd.grad(sum(function(x).sum() for x in inputs), trained)

    expected = gradients(traced(model, weight_cache="off"))
    torch.testing.assert_close(gradients(traced(model)), expected, rtol=0, atol=0)
    assert flattenings.call_count == 1


def test_layers_that_share_weights_keep_their_own_biases(device):
    model = net(
        lambda self, x: self.first(x)[0] * self.second(x)[0],
        first=nn.GRU(16, 16),
        second=nn.GRU(16, 16),
    ).to(device)
    for name in ("weight_ih_l0", "weight_hh_l0"):
        setattr(model.second, name, getattr(model.first, name))
    x, seen = torch.randn(5, 3, 16, device=device, requires_grad=True), []
    for mode in ("auto", "off"):
        result = traced(model, weight_cache=mode)(x)
        seen.append((result, torch.autograd.grad(result.sum(), x)))
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_user_buffer_is_never_written(device):
    module = nn.GRU(16, 16).to(device, torch.float16)
    before = [x.clone() for x in module.parameters()]
    weights, biases = list(module.parameters())[:2], [torch.ones(48, device=device)] * 2
    x = torch.randn(5, 3, 16, device=device)
    torch.ops.fxcast.gru(x, None, [], weights, biases, weights, 1, 0.0, False, False, False)
    assert all(map(torch.equal, module.parameters(), before))


def test_weights_of_the_wrong_shape_get_the_ops_own_error(device):
    module = traced(model_of("gru", device))
    module.rnn.weight_hh_l0 = nn.Parameter(torch.ones(48, 17, device=device))
    with pytest.raises(RuntimeError, match="expected a weight of shape"):
        module(torch.randn(5, 3, 16, device=device))


def test_biases_that_are_computed_never_share_a_buffer(device):
    weights = list(nn.GRU(16, 16).to(device).parameters())[:2]
    rounded = flat.Flat("gru", 1, True).pack([x.detach() for x in weights], torch.float16)
    bias, x = torch.zeros(48, device=device), torch.zeros(5, 3, 16, device=device)
    layer = Layer("gru", x, None, [x[:1]], rounded, [bias, bias])
    _, first = flat.parameters(layer)
    bias += 1  # As Inductor would fill the same buffer for the next call.
    _, second = flat.parameters(layer)
    assert not first[0].any() and second[0].all()


def test_a_module_that_torch_has_flattened_is_not_copied(device, flattenings):
    module, x = nn.GRU(16, 16).to(device), torch.randn(5, 3, 16, device=device)
    if device == "cpu":
        parameters = list(module.parameters())
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters), parameters)
    cudnn.takes(len(x), x.device, x.dtype)  # Asking torch flattens a layer of its own, once.
    flattenings.reset_mock()
    assert error(compiled(module, blacklist=["gru"])(x)[0], module(x)[0]) < 5e-3
    assert not flattenings.called


def test_a_module_stored_with_a_buffer_for_each_layer_still_runs(device):
    model, x = model_of("rnn", device), torch.randn(5, 3, 16, device=device)
    module = traced(model)
    (fetch,) = module.graph.find_nodes(op="call_function", target=cache.half_copies)
    layers = [("rnn_tanh", 1, True, (first, first + 1)) for first in (0, 2, 4)]
    fetch.target, fetch.args = fxcast.cache.half_copies, (*fetch.args[:3], [None] * 6, layers)
    module.recompile()
    assert error(module(x), model(x)) < 5e-3


def test_a_stack_with_a_weight_that_cannot_be_cached_still_runs(device):
    model, x = model_of("lstm", device), torch.randn(5, 3, 16, device=device)
    module = traced(model)
    weight = model.rnn.weight_hh_l1
    weight.data = weight.data.repeat_interleave(2, 1)[:, ::2]
    with torch.no_grad():
        found = [module(x), module(x)]
    assert cache.statistics()[:2] == (7, 7)
    assert max(error(result.cpu(), model.cpu()(x.cpu())) for result in found) < 5e-3
