"""The cache keeps a sequence's weights packed for cuDNN. Without a GPU, CPU tensors stand in."""

from unittest import mock

import pytest
import torch
from torch import nn

import fxcast
from fxcast import cache
from fxcast.kernels.cuda import flat
from tests.kernels.cuda.cases import forbid_fallback, use_cuda_code_on_the_cpu
from tests.programs import error, net, traced

pytestmark = [
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
    # torch gives this warning when it does not recognise the flat buffer.
    pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk"),
]

MODULES = {
    "lstm": lambda: nn.LSTM(16, 24, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(16, 24, proj_size=8),
    "gru": lambda: nn.GRU(16, 17, bias=False),
    "rnn": lambda: nn.RNN(16, 16, 3),
}
each_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(autouse=True)
def device(monkeypatch):
    fxcast.clear_cache()
    if torch.cuda.is_available():
        forbid_fallback(monkeypatch)
        return "cuda"
    use_cuda_code_on_the_cpu(monkeypatch)
    monkeypatch.setattr(cache, "_is_on_host", lambda weight: False)
    monkeypatch.setattr("fxcast.passes.pack_weights._choose", lambda *args: None)
    return "cpu"


@pytest.fixture
def flattenings():
    with mock.patch.object(flat, "_flatten", wraps=flat._flatten) as spy:
        yield spy


def model_of(name, device):
    return net(lambda self, x: self.rnn(x)[0], rnn=MODULES[name]()).to(device)


@each_module
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_packs_a_layer_once_for_each_value(name, mode, device, flattenings):
    model, x = model_of(name, device), torch.randn(5, 3, 16, device=device)
    cached, uncached = traced(model), traced(model, weight_cache="off")
    for expected_flattenings in (model.rnn.num_layers, 1):
        with mode():
            expected = uncached(x)
            assert error(expected, model(x)) < 5e-3
            flattenings.reset_mock()
            for _ in range(3):
                assert torch.equal(cached(x), expected)
        assert flattenings.call_count == expected_flattenings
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
    assert flattenings.call_count == model.rnn.num_layers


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
