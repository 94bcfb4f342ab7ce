"""Inductor's code calls the CPU kernels without the dispatcher, and nothing else changes."""

import contextlib

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.flop_counter import FlopCounterMode

import fxcast
from fxcast import ops
from fxcast.errors import FxcastWarning
from fxcast.kernels.cpu import native
from fxcast.ops import dispatch
from fxcast.ops.linear import linear
from fxcast.torch_internals import dispatcher
from tests.kernels.native_support import (
    LAYOUTS,
    assert_accurate,
    laid_out,
)
from tests.programs import error, inductor, net, rows


@pytest.fixture
def calls_skip_the_dispatcher(monkeypatch):
    answers, ask = [], dispatcher.needs_dispatcher
    monkeypatch.setattr(
        "fxcast.torch_internals.dispatcher.needs_dispatcher",
        lambda: answers.append(ask()) or answers[-1],
    )
    # Torch would run each graph's first forward under a dispatch mode.
    with torch._functorch.config.patch(check_custom_op_aliasing=False):
        yield
    assert answers and not any(answers)


def products(inputs, weight, bias):
    rounded = weight.detach().half()
    return [
        linear(x, weight, bias if index % 2 else None, rounded) for index, x in enumerate(inputs)
    ]


def recurrent_model():
    def forward(self, x):
        return self.sru(self.gru(x)[0])[0]

    return net(forward, gru=nn.GRU(16, 8), sru=fxcast.nn.SRU(8, 8, num_layers=1))


def layer_operands():
    weight = torch.randn(9, 20).half().float()
    return weight.requires_grad_(), torch.randn(9, requires_grad=True)


def test_products_of_any_rank_and_layout_match_float64(calls_skip_the_dispatcher):
    weight, bias = layer_operands()
    shapes = [(3, 20), (2, 5, 20), (20,), (0, 20), (2, 1, 3, 20), (40, 20)]
    inputs = [laid_out(torch.randn(x), LAYOUTS[index % 4]) for index, x in enumerate(shapes)]
    leaves = [*(x.requires_grad_() for x in inputs), weight, bias]

    def results(function, *args):
        outputs = function(*args)
        return *outputs, *torch.autograd.grad(sum(x.square().sum() for x in outputs), leaves)

    def exact():
        biases = [None, bias.double()] * 3
        return [
            nn.functional.linear(x.double(), weight.double(), b)
            for x, b in zip(inputs, biases, strict=True)
        ]

    found, codes = run_and_get_code(results, inductor(products), inputs, weight, bias)
    assert len(codes) == 2
    assert all("prechecked.matmul_into(" in code for code in codes)
    for actual, expected in zip(found, results(exact), strict=True):
        assert_accurate(actual, expected.double())


def test_recurrent_ops_serve_every_length(calls_skip_the_dispatcher):
    model = recurrent_model()
    function = torch.compile(model, backend="fxcast", dynamic=True)

    def gradient(function, x):
        return torch.autograd.grad(function(x).sum(), model.gru.weight_hh_l0)[0]

    _, codes = run_and_get_code(gradient, function, torch.randn(5, 3, 16))
    for op in ("rnn_layer_into", "rnn_layer_backward_into", "sru_scan", "sru_scan_backward"):
        assert f"prechecked.{op}(" in "".join(codes)
    x = torch.randn(50, 2, 16)
    assert error(gradient(function, x), gradient(model, x)) < 5e-3
    with pytest.raises(RuntimeError, match="must be equal to input_size"):
        function(torch.randn(5, 3, 15))


def test_observers_still_see_the_ops():
    weight, bias = layer_operands()
    function, x = inductor(products), torch.randn(3, 20)
    function([x], weight, bias)[0].sum().backward()
    expected, weight.grad = weight.grad, None

    with torch.profiler.profile() as profile:
        [result] = function([x], weight, bias)
    assert "fxcast::matmul" in {event.name for event in profile.events()}
    assert_accurate(result, x.double() @ weight.double().t())

    ops.register_flop_counts()
    with FlopCounterMode(display=False) as counter:
        result.sum().backward()
    assert counter.get_total_flops() == 2 * 3 * 20 * 9
    assert torch.equal(weight.grad, expected)


@pytest.mark.parametrize(
    "observer", [contextlib.nullcontext, lambda: torch.device("cpu"), lambda: torch.autocast("cpu")]
)
def test_an_observed_layer_does_not_copy_what_it_saves(observer):
    model, x = net(lambda self, x: self.gru(x)[0], gru=nn.GRU(16, 8)), torch.randn(5, 3, 16)
    function = inductor(model)

    def gradient():
        with observer():
            return torch.autograd.grad(function(x).sum(), model.gru.weight_hh_l0)[0]

    expected = gradient()
    with torch.profiler.profile(record_shapes=True) as profile:
        found = gradient()
    shapes = {event.name: event.input_shapes for event in profile.events()}
    saved = shapes["fxcast::rnn_layer_backward_into"][7]
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert saved[1] == 5 * 3 and saved not in copied
    assert "fxcast::rnn_layer_into" in shapes
    assert torch.equal(found, expected)
    assert error(found, torch.autograd.grad(model(x).sum(), model.gru.weight_hh_l0)[0]) < 2e-2


def test_the_reference_serves_compiled_code_even_under_autocast(monkeypatch):
    weight, bias = layer_operands()
    x = torch.randn(3, 20)
    monkeypatch.setitem(dispatch.DEVICES, "linear", ())
    monkeypatch.setattr(native.library(), "matmul", None)
    function = inductor(products)
    function([x], weight, bias)
    [result] = function([x], weight, bias)
    with torch.autocast("cpu"):
        result.sum().backward()
    assert_accurate(result, x.double() @ weight.double().t())
    assert_accurate(weight.grad, x.double().sum(0).expand(9, 20))


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_lazily_negated_tensor_keeps_its_sign(in_graph, calls_skip_the_dispatcher):
    def forward(self, x):
        x = x.conj().imag if in_graph else x
        return self.cell(self.fc(x), x)

    model, z = net(forward, cell=nn.GRUCell(16, 16)), torch.randn(4, 16, dtype=torch.cfloat)
    function = inductor(model)
    with torch.no_grad():
        for x in [z] if in_graph else [z.imag, z.conj().imag]:
            assert error(function(x), model(x)) < 2e-3


def test_a_lazily_negated_gradient_keeps_its_sign(calls_skip_the_dispatcher):
    model, x = net(lambda self, x: self.cell(x).squeeze(), cell=nn.GRUCell(16, 1)), rows(1)

    def gradient(function):
        loss = (torch.complex(torch.ones(()), function(x)).conj() * (1 + 2j)).real
        return torch.autograd.grad(loss, model.cell.weight_ih)[0]

    assert error(gradient(inductor(model)), gradient(model)) < 5e-3


def test_ops_check_sizes_when_inductor_does_not():
    function = inductor(products, inductor={"size_asserts": False})
    _, [code] = run_and_get_code(function, [torch.randn(3, 20)], torch.randn(9, 20), None)
    assert "fxcast.linear.default(" in code and "prechecked." not in code


@torch.no_grad()
def test_a_parameter_that_dynamo_does_not_guard_still_has_its_size_asserted():
    model, x = net(lambda self, x: self.cell(x, x), cell=nn.GRUCell(16, 16)), rows(3)
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    function = torch.compile(model, backend="fxcast", options=options)
    _, [code] = run_and_get_code(function, x)
    assert "quickened(assert_size_stride)" in code
    model.cell.bias_hh.data = torch.zeros(47)
    with pytest.raises(AssertionError, match="47==48"):
        function(x)


@pytest.mark.parametrize(
    "tensor",
    [
        *(torch.ones(shape) for shape in [(), (6,), (2, 3), (3, 2), (1, 3), (0, 3), (2, 3, 1)]),
        torch.ones(3, 2).t(),
        torch.ones(3).expand(2, 3),
        torch.ones(2, 7)[:1, :3],
        torch.ones(2, 3, dtype=torch.cfloat),
        torch.ones(2, 3, device="meta"),
        torch.ones(2, 3).to_sparse(),
        torch.ones(2, 3).to_mkldnn(),
        None,
    ],
)
def test_the_quick_assert_agrees_with_torchs(tensor):
    def outcome(check, *args):
        try:
            check(tensor, *args)
        except Exception as error:
            return type(error), str(error)

    stock = torch._C._dynamo.guards.assert_size_stride
    layouts = [((), ()), ((2, 3), (3, 1)), ((2, 3), (1, 2)), ((2, 3), (0, 1)), ((1, 3), (3, 1))]
    for args in [*layouts, ((0, 3), (9, 1)), ((2, 3), (3,)), ([2, 3], [3, 1]), ((6,), (2,), "op")]:
        assert outcome(native.quickened(stock), *args) == outcome(stock, *args)


def test_another_backend_calls_the_ops_themselves():
    operands = [torch.randn(3, 20)], torch.randn(9, 20), None
    _, [ours] = run_and_get_code(inductor(products), *operands)
    _, [stock] = run_and_get_code(torch.compile(products), *operands)
    assert "prechecked." in ours and "prechecked" not in stock


@pytest.mark.slow
def test_a_cpp_wrapper_calls_the_ops_themselves():
    model, x = recurrent_model(), torch.randn(5, 3, 16)
    with torch.no_grad():
        assert error(inductor(model, inductor={"cpp_wrapper": True})(x), model(x)) < 5e-3


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@torch.no_grad()
def test_a_step_in_inference_takes_the_cells_own_tensors(
    kind, monkeypatch, calls_skip_the_dispatcher
):
    def forward(self, x, state):
        return self.cell(x, state)

    model, x = net(forward, cell=kind(16, 20)), rows(3)
    state, function = model.cell(rows(3)), inductor(model)
    found, [code] = run_and_get_code(function, x, state)
    assert "prechecked.rnn_step_into(" in code and "reinterpret_tensor(" not in code
    torch.testing.assert_close(found, model(x, state), atol=2e-3, rtol=0)
    monkeypatch.setattr(dispatch, "run", None)
    torch.testing.assert_close(function(x, state), found, atol=0, rtol=0)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("batch", [(), (3,)])
@torch.no_grad()
def test_a_loop_over_a_stock_cell_from_no_state_needs_no_compiler(kind, batch):
    def forward(self, inputs):
        state, outputs = None, []
        for x in inputs:
            state = self.cell(x, state)
            outputs.append(state[0] if kind is nn.LSTMCell else state)
        return torch.stack(outputs)

    model, inputs = net(forward, cell=kind(16, 20)), torch.randn(7, *batch, 16)
    found, [code] = run_and_get_code(inductor(model), inputs)
    assert "rnn_layer_into" in code and "cpp_pybinding" not in code
    assert error(found, model(inputs)) < 2e-3


@pytest.mark.falls_back
@torch.no_grad()
def test_the_reference_takes_over_a_compiled_step(monkeypatch, calls_skip_the_dispatcher):
    model, x = net(lambda self, x: self.cell(x, (x, x)), cell=nn.LSTMCell(16, 16)), rows(3)
    monkeypatch.setattr(native.library(), "rnn_forward", None)
    with pytest.warns(FxcastWarning, match="slower reference route"):
        found = inductor(model)(x)
    torch.testing.assert_close(found, model(x), atol=2e-3, rtol=0)


def test_a_batch_first_input_may_be_refilled_before_backward():
    """As in eager code, which copies it."""
    model, batches = nn.GRU(8, 8, batch_first=True), torch.randn(2, 3, 5, 8)
    buffer, grads = torch.empty(3, 5, 8), []
    for call in (inductor(model), model):
        loss = sum(call(buffer.copy_(batch))[0].square().sum() for batch in batches)
        grads += torch.autograd.grad(loss, model.weight_ih_l0)
    assert error(*grads) < 5e-3
