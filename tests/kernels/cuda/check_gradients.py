"""The gradient scale on CUDA's routes. It needs a GPU or Triton's interpreter."""

import pytest
import torch
from torch import nn

import fxcast
from fxcast.ops.routes import cuda
from tests.kernels.cuda.check_programs import CELLS, decode
from tests.kernels.cuda.test_models import MODULES, kernels, packing
from tests.passes.gradients import PROGRAMS, worst_error
from tests.programs import compiled, error, functionalized, inductor, net, rows, traced

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def stacked(self, x):
    output, state = self.rnn(self.fc(x))
    return output, state[-1] * 1e-2


@pytest.mark.parametrize("wrap", [compiled, traced, inductor])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_cudnn(device, name, wrap):
    model, x = net(stacked, rnn=MODULES[name]()).to(device), torch.randn(5, 3, 16).to(device)
    assert worst_error(model, [x], wrap) < 1e-2
    assert worst_error(model, [x], compiled, [1e-15], scale_gradients=False) == 1
    assert kernels(None) == {"fxcast cuDNN"}


@pytest.mark.parametrize("route", cuda.ROUTES)
def test_packed_input_on_each_route(device, route):
    model = net(lambda self, x, lengths: packing(self, x, lengths)[0], rnn=nn.GRU(16, 16, 2))
    args = torch.randn(5, 3, 16).to(device), torch.tensor([2, 5, 3])
    with cuda.force_route(route):
        assert worst_error(model.to(device), args, functionalized) < 1e-2


@pytest.mark.parametrize("wrap", [compiled, inductor])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_decoder(device, name, wrap):
    model = net(lambda self, x: decode(self, x)[0], cell=CELLS[name]()).to(device)
    assert worst_error(model, [rows().to(device)], wrap) < 1e-2


def test_an_sru(device):
    model = net(stacked, rnn=fxcast.nn.SRU(16, 16, 2)).to(device)
    assert worst_error(model, [torch.randn(5, 3, 16).to(device)], functionalized) < 1e-2


@needs_a_gpu
@pytest.mark.parametrize("wrap", [compiled, inductor])
@pytest.mark.parametrize("name", ["residual", "two heads", "attention", "convolutions"])
def test_torchs_own_kernels(device, name, wrap):
    assert worst_error(PROGRAMS[name]().to(device), [rows().to(device)], wrap) < 1e-2


@needs_a_gpu
def test_cudnn_sums_many_rows_of_one_sign(device):
    model, x = nn.GRU(2, 2).to(device), 1 + torch.rand(100, 3000, 2, device=device)
    found = (
        torch.autograd.grad(function(x)[0].sum(), model.weight_ih_l0)[0]
        for function in (compiled(model), model)
    )
    assert error(*found) < 1e-2


@needs_a_gpu
@pytest.mark.parametrize("name", ["residual", "convolutions", "lstm"])
def test_a_cuda_graph_picks_a_new_scale_at_each_replay(device, name):
    """Capture fails if anything waits for the device."""
    model, x = PROGRAMS[name]().to(device), rows().to(device)
    wrapped, size = functionalized(model), torch.ones((), device=device)

    def gradient(function):
        return torch.autograd.grad(function(x).square().sum() * size, model.fc.weight)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradient(wrapped)
    with torch.cuda.graph(graph, stream=stream):
        replayed = gradient(wrapped)
    for value in (1e-15, 1e9):
        size.fill_(value)
        graph.replay()
        assert error(replayed, gradient(model)) < 1e-2
