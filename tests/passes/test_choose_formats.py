"""One packed copy of a weight serves the CPU kernels, in every graph and at every size."""

import contextlib
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxcast
from fxcast.kernels.cpu import native
from fxcast.runtime import cache
from tests.kernels.native_support import half_arithmetic
from tests.marks import slow
from tests.programs import (
    assert_same_program,
    compiled,
    error,
    exported,
    functionalized,
    inductor,
    net,
    traced,
)


@pytest.fixture(autouse=True)
def kernels():
    """The calls into the C++ library, on a CPU without half arithmetic."""
    fxcast.clear_cache()
    library = native.library()
    with half_arithmetic(False), contextlib.ExitStack() as stack:
        for name in ("pack", "matmul", "rnn_forward", "rnn_backward"):
            stack.enter_context(mock.patch.object(library, name, wraps=getattr(library, name)))
        yield library


def weights_read(kernels):
    """The half tensors that the kernels have been given as weights."""
    products = [call.args[1] for call in kernels.matmul.call_args_list]
    layers = kernels.rnn_forward.call_args_list + kernels.rnn_backward.call_args_list
    return [x for x in products if x.dim() == 4] + [x for call in layers for x in call.args[-1]]


def storages(tensors):
    return {tensor.untyped_storage() for tensor in tensors}


def with_weight(forward, shape=(48, 32)):
    return net(lambda self, x: forward(x, self.w), w=nn.Parameter(torch.randn(shape) / 6))


def assert_cache_does_not_show(model, x, route=traced):
    seen = []
    for mode in ("auto", "off"):
        result = route(model, weight_cache=mode)(x)
        leaves = [x, *model.parameters()]
        seen.append((result, torch.autograd.grad(result.sum(), leaves, materialize_grads=True)))
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert error(seen[0][0], model(x)) < 5e-3


def speller():
    """All sizes are whole panels, so its copies take exactly half the bytes of its weights."""
    return net(
        lambda self, x: self.out(self.lstm(x)[0]) @ self.w,
        lstm=nn.LSTM(16, 32, bias=False, bidirectional=True),
        out=nn.Linear(64, 48, bias=False),
        w=nn.Parameter(torch.randn(48, 16) / 7),
    )


def matrices(model):
    return [x for name, x in model.named_parameters() if not name.startswith("fc.")]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_packed_copy_serves_every_graph_and_size(mode, kernels):
    model = speller()
    functions = [route(model) for route in (traced, functionalized, inductor)]
    inputs = [torch.randn(steps, 2, 16) for steps in (2, 3, 200)]
    with mode():
        for warm in (False, True):
            # Compiling packs its examples too, so only the second round is counted.
            if warm:
                fxcast.clear_cache()
                for spy in (kernels.pack, kernels.matmul, kernels.rnn_forward):
                    spy.reset_mock()
            for function in functions:
                for x in inputs:
                    assert error(function(x), model(x)) < 5e-3
    assert kernels.pack.call_count == cache.statistics().misses == len(matrices(model)) == 6
    assert len(weights_read(kernels)) == 6 * len(functions) * len(inputs)
    assert storages(weights_read(kernels)) == storages(
        x.args[-1] for x in kernels.pack.call_args_list
    )
    assert cache.statistics().bytes == sum(x.nbytes for x in matrices(model)) // 2


@pytest.mark.parametrize("route", [traced, functionalized])
def test_training_packs_once_a_step_for_forward_and_backward(route, kernels):
    model, x = speller(), torch.randn(30, 2, 16, requires_grad=True)
    function, optimizer = route(model), torch.optim.SGD(model.parameters(), 1e-3, fused=True)
    function(x)
    for _ in range(2):
        optimizer.step()
        for spy in (kernels.pack, kernels.matmul, kernels.rnn_forward, kernels.rnn_backward):
            spy.reset_mock()
        sum(function(x).sum() for _ in range(5)).backward()
        made = storages(call.args[-1] for call in kernels.pack.call_args_list)
        assert len(made) == 6 and storages(weights_read(kernels)) == made


PACKED = {
    "linear": lambda x, w: F.linear(x, w),
    "transposed": lambda x, w: x @ w.t() + x @ w.T + x @ w.detach().transpose(0, 1).contiguous(),
    "both ways": lambda x, w: F.linear(x, w) @ w @ w.mT,
    "thirds": lambda x, w: F.linear(x, w.chunk(3)[1]) + F.linear(x, w[32:]),
    "ragged end": lambda x, w: F.linear(x, w[16:37]),
    "columns": lambda x, w: F.linear(x[:, :7], w[:, 3:10]),
    "stacked": lambda x, w: F.linear(x, w.view(3, 16, 32)[2]),
    "input by output": lambda x, w: x @ w[5:37, 16:],
}
PLAIN = {
    "inside a panel": lambda x, w: F.linear(x, w[8:]),
    "every other row": lambda x, w: F.linear(x, w[::2]),
    "reshaped": lambda x, w: x @ w.view(32, 48),
    "copied": lambda x, w: F.linear(x, w.t().reshape(48, 32)),
    "also an input": lambda x, w: F.linear(F.linear(x, w), F.linear(w, w)),
    "also convolved": lambda x, w: F.linear(x, w) + F.conv1d(x[..., None], w[..., None])[..., 0],
    "a row": lambda x, w: F.linear(x, w) + (x @ w[0])[:, None],
}


@pytest.mark.parametrize("wrap", [compiled, traced, slow(exported)])
@pytest.mark.parametrize("name", PACKED | PLAIN)
def test_a_weight_is_packed_if_every_use_reads_a_block_of_it(name, wrap, kernels):
    model, x = with_weight((PACKED | PLAIN)[name]), torch.randn(4, 32, requires_grad=True)
    assert_same_program(model, (x,), wrap)
    assert bool(weights_read(kernels)) == (name in PACKED)
    assert_cache_does_not_show(model, x, lambda model, **fields: wrap(model, (x,), **fields))
    fxcast.clear_cache()
    with torch.no_grad():
        wrap(model, (x,))(x)
    assert cache.statistics().bytes == model.w.nbytes // 2


@pytest.mark.parametrize("weight_cache", ["auto", "off"])
def test_inductor_trains_through_windows(weight_cache, kernels):
    model = with_weight(lambda x, w: (F.linear(x, w[16:37]) @ w[16:37]) @ w[:, :32].t())
    x = torch.randn(4, 32, requires_grad=True)
    assert_same_program(model, (x,), inductor, weight_cache=weight_cache)
    assert len(weights_read(kernels)) == 6


spans = st.tuples(st.sampled_from((0, 0, 16, 32, 5)), st.sampled_from((1, 9, 16, 17, 40)))


@settings(max_examples=60)
@given(st.lists(st.tuples(spans, spans, st.booleans()), min_size=1, max_size=3), st.booleans())
def test_any_blocks_give_the_same_results_with_and_without_the_cache(blocks, is_column_major):
    def forward(x, w):
        results = []
        for (row, rows), (column, columns), is_transposed in blocks:
            block = w[row : row + rows, column : column + columns]
            results.append(x[:, :columns] @ block.t() if is_transposed else x[:, :rows] @ block)
        return torch.cat(results, 1)

    model = with_weight(forward, (75, 80))
    if is_column_major:
        model.w.data = model.w.data.t().contiguous().t()
    assert_cache_does_not_show(model, torch.randn(5, 40, requires_grad=True))


@pytest.mark.parametrize("wrap", [compiled, traced, slow(exported)])
@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes")
def test_cells_and_sequences_of_any_size_share_their_panels(wrap, kernels):
    def forward(self, x):
        x = self.lstm(x)[0]
        return self.gru(x)[0] + self.cell(x[0])

    lstm = nn.LSTM(7, 21, 2, proj_size=17, bidirectional=True)
    model = net(forward, lstm=lstm, gru=nn.GRU(34, 19), cell=nn.GRUCell(34, 19))
    model.cell.weight_hh = model.gru.weight_hh_l0
    x = torch.randn(3, 2, 7, requires_grad=True)
    assert_same_program(model, (x,), wrap)
    assert {weight.dim() for weight in weights_read(kernels)} == {4}
    assert len(storages(weights_read(kernels))) == 4 * 3 + 3
    assert_cache_does_not_show(model, x, lambda model, **fields: wrap(model, (x,), **fields))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.linear(self.cell(x), self.cell.weight_hh),
        lambda self, x: torch.gru_cell(x, x, self.w[:60], self.w[:60]),
    ],
    ids=["also linear", "sliced"],
)
def test_gates_are_not_padded_where_another_use_would_misread_them(forward, kernels):
    model = net(forward, cell=nn.GRUCell(20, 20), w=nn.Parameter(torch.randn(80, 20) / 5))
    assert_same_program(model, (torch.randn(3, 20),))
    assert kernels.rnn_forward.call_args.args[-1][1].dim() == 2


def test_cross_attention_reads_its_three_projections_from_one_copy(kernels):
    model = net(
        lambda self, x: self.attend(x, x + 1, x + 2)[0], attend=nn.MultiheadAttention(32, 2)
    )
    with torch.no_grad():
        compiled(model)(torch.randn(5, 2, 32))
    assert len(weights_read(kernels)) == 4 and len(storages(weights_read(kernels))) == 2


def test_a_weight_that_would_be_mostly_padding_is_not_packed():
    model = with_weight(F.linear, (2, 32))
    with torch.no_grad():
        traced(model)(torch.randn(4, 32))
    assert cache.statistics().bytes == model.w.nbytes // 2


def test_torchs_own_half_kernels_get_no_panels(kernels):
    with half_arithmetic(True), torch.no_grad():
        traced(speller())(torch.randn(2, 2, 16))
    assert kernels.pack.call_count == 4 and not kernels.matmul.called


def test_a_module_can_move_to_a_cpu_with_half_arithmetic():
    model, x = with_weight(PACKED["both ways"]), torch.randn(4, 32)
    saved = pickle.dumps(traced(model))
    with half_arithmetic(True):
        assert error(pickle.loads(saved)(x), model(x)) < 5e-3


@pytest.mark.parametrize("name", ["linear", "thirds", "input by output"])
def test_a_module_still_works_in_another_dtype_or_with_another_weight(name):
    model, x = with_weight(lambda x, w: PACKED[name](x, w[-48:])), torch.randn(4, 32)
    module = pickle.loads(pickle.dumps(traced(model)))
    torch.testing.assert_close(module.double()(x.double()), model.double()(x.double()))
    module.w = model.w = nn.Parameter(torch.randn(53, 32))
    assert error(module(x), model(x)) < 5e-3


def test_offloaded_panels_give_the_same_gradients():
    model, x = speller(), torch.randn(3, 2, 16, requires_grad=True)
    function = traced(model)
    (expected,) = torch.autograd.grad(function(x).sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        (found,) = torch.autograd.grad(function(x).sum(), x)
    assert error(found, expected) < 1e-3
