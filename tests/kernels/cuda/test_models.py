"""Whole models on the cuDNN route, against float64. None of this needs Triton."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.ops.routes import stock
from tests.programs import HALVES, compiled, error, functionalized, net, report_of, traced

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def results_and_gradients(function, model, *inputs):
    results = tree_leaves(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(x.shape, generator=generator).to(x) for x in results]
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    found = torch.autograd.grad(results, leaves, grads, materialize_grads=True)
    return [x.detach().to("cpu", copy=True) for x in (*results, *found)]


def assert_matches_float64(function, model, *inputs, dtype=torch.float16):
    exact = copy.deepcopy(model).to("cpu", torch.float64)
    doubles = [x.cpu().double() if x.is_floating_point() else x for x in inputs]
    expected = results_and_gradients(exact, exact, *doubles)
    found = results_and_gradients(function, model, *inputs)
    for index, (tensor, wanted) in enumerate(zip(found, expected, strict=True)):
        assert tensor.dtype == inputs[0].dtype
        assert error(tensor, wanted) < 4 * torch.finfo(dtype).eps, index


checkpointed = functools.partial(checkpoint, use_reentrant=False)


def sequence(device, *shape):
    return torch.randn(shape or (5, 3, 16), device=device, requires_grad=True)


def kernels(wrapped):
    return {row.kernel for row in report_of(wrapped).rows if row.family in ("rnn", "sru")}


@pytest.fixture
def calls():
    with mock.patch.object(stock, "call", wraps=stock.call) as spy:
        yield spy


MODULES = {
    "lstm": lambda: nn.LSTM(16, 24, 3, bidirectional=True),
    "projected": lambda: nn.LSTM(16, 24, 2, proj_size=8, bias=False),
    "gru": lambda: nn.GRU(16, 17, 2, batch_first=True),
    "rnn": lambda: nn.RNN(16, 9, 2, dropout=0.5).eval(),
}


@pytest.mark.parametrize("wrap", [compiled, functionalized, traced])
@pytest.mark.parametrize("name", MODULES)
def test_a_stack_matches_float64_in_one_call(device, name, wrap, calls):
    model = net(lambda self, x: self.rnn(x), rnn=MODULES[name]()).to(device)
    wrapped = wrap(model)
    assert_matches_float64(wrapped, model, sequence(device))
    assert all("cuDNN" in kernel for kernel in kernels(wrapped))
    calls.reset_mock()
    wrapped(sequence(device))[0].sum().backward()
    assert calls.call_count == 1


def packing(self, x, lengths):
    output, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
    return pad_packed_sequence(output, total_length=x.shape[0])[0], state


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_packed_input_matches_float64(device, dtype):
    model = net(packing, rnn=MODULES["lstm"]()).to(device)
    options = {"compiler": "aot_eager", "dtype": dtype}
    wrapped = torch.compile(model, backend="fxcast", options=options, fullgraph=True)
    for lengths in map(torch.tensor, ([2, 5, 3], [4, 1, 1])):
        assert_matches_float64(wrapped, model, sequence(device), lengths, dtype=dtype)


@pytest.mark.parametrize(
    ("saving", "wrap"),
    [
        ("offloaded", compiled),
        ("offloaded", functionalized),
        ("checkpointed", functionalized),
        ("plain", lambda function: functools.partial(checkpointed, compiled(function))),
    ],
)
def test_backward_sees_the_dropout_that_forward_drew(device, saving, wrap):
    """With no biases and no recurrence, the output is linear in each ReLU layer's weights."""
    rnn = nn.RNN(16, 16, 3, "relu", bias=False, dropout=0.5).to(device)
    for name, weight in rnn.named_parameters():
        weight.data.abs_().mul_("ih" in name)

    def forward(x):
        return (checkpointed(rnn, x) if saving == "checkpointed" else rnn(x))[0]

    wrapped, x = wrap(forward), sequence(device).detach().abs()
    first = wrapped(x)
    move = torch.clone if saving == "offloaded" else torch.detach
    with torch.autograd.graph.saved_tensors_hooks(move, move):
        output = wrapped(x)
    grad = torch.rand_like(output)
    (found,) = torch.autograd.grad(output, rnn.weight_ih_l0, grad)
    assert error(first, output) > 0.1
    assert error((found * rnn.weight_ih_l0).sum(), (grad * output).sum()) < 2e-3


def test_results_can_be_written_before_backward(device):
    def forward(self, x):
        output, (hidden, cell) = self.rnn(x)
        return output.mul_(2), hidden.add_(1), cell.neg_()

    model = net(forward, rnn=nn.LSTM(16, 16)).to(device)
    assert_matches_float64(compiled(model), model, sequence(device))


def test_a_second_backward_gives_the_same_gradients(device):
    model = nn.GRU(16, 16, 2).to(device)
    loss = functionalized(model)(sequence(device))[0].square().sum()
    first, second = (
        torch.autograd.grad(loss, model.weight_hh_l0, retain_graph=x) for x in (True, False)
    )
    assert error(*first, *second) < 1e-3


def test_float64_runs_on_cudnn_too(device):
    model, x = nn.GRU(16, 16, 2).to(device, torch.float64), sequence(device).double()
    assert error(compiled(model)(x)[0], model(x)[0]) < 1e-12
    assert [row.kernel for row in fxcast.report().rows if row.op == "gru"] == ["fxcast cuDNN"]


def test_an_input_of_many_sequences_gets_its_gradients_summed_in_float32(device):
    rnn, x = nn.RNN(16, 16).to(device), sequence(device, 2, 1, 16)
    wrapped = compiled(lambda x, uses: sum(rnn(x)[0] for _ in range(uses)), dtype=torch.bfloat16)
    one, many = (torch.autograd.grad(wrapped(x, uses).sum(), x)[0] for uses in (1, 40))
    assert error(many, 40 * one) < 1e-6


def test_a_learned_first_state_and_a_hook_on_the_last_get_their_gradients(device):
    def forward(self, x):
        output, last = self.rnn(x, self.first.expand(1, 3, 16).contiguous())
        last.register_hook(lambda grad: 2 * grad)
        return self.fc(output[-1]), self.fc(last), self.rnn(output, last)[0]

    model = net(forward, rnn=nn.GRU(16, 16), first=nn.Parameter(torch.randn(16))).to(device)
    assert_matches_float64(compiled(model), model, sequence(device))


def test_a_rolled_loop_of_cells_runs_on_cudnn(device):
    def forward(self, x):
        state, outputs = None, []
        for step in x:
            state = self.cell(step, state)
            outputs.append(state[0])
        return self.fc(torch.stack(outputs)), state

    model = net(forward, cell=nn.LSTMCell(16, 16)).to(device)
    assert_matches_float64(functionalized(model), model, sequence(device))
    assert kernels(None) == {"fxcast cuDNN"}
