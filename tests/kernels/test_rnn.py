import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from fxcast.cells.call import split_parameters
from fxcast.ops.recurrent import OPS
from fxcast.ops.rnn_layer import rnn_layer, rnn_layer_backward
from tests.kernels.native_support import (
    as_double,
    assert_accurate,
    dtypes,
    kernel_threads,
    laid_out,
    layouts,
    random_tensor,
    thread_counts,
)

MODULES = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
CELL_MODULES = {
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "rnn_tanh": nn.RNNCell,
    "rnn_relu": functools.partial(nn.RNNCell, nonlinearity="relu"),
}
kinds = st.sampled_from(list(MODULES))
sizes = st.sampled_from((1, 3, 8, 15, 16, 17, 33, 70, 130))
each_kind = pytest.mark.parametrize("kind", MODULES)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def state_shapes(module, batch):
    leading = (module.num_layers * (1 + module.bidirectional), batch)
    hidden = (*leading, module.proj_size or module.hidden_size)
    return [hidden, (*leading, module.hidden_size)] if module.mode == "LSTM" else [hidden]


def random_state(module, batch, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for shape in state_shapes(module, batch)]


def run_torch(module, input, batch_sizes, state):
    input = input if batch_sizes is None else PackedSequence(input, batch_sizes)
    output, last = module(input, tuple(state) if len(state) == 2 else next(iter(state), None))
    output = output if batch_sizes is None else output.data
    return (output, *last) if module.mode == "LSTM" else (output, last)


def run_fxcast(module, input, batch_sizes, state, parameters=None, round=torch.Tensor.detach):
    shape = (module.num_layers, module.bidirectional)
    weights, biases = split_parameters(parameters or list(module.parameters()), module.bias, *shape)
    operands = (input, batch_sizes, state, weights, biases, [round(weight) for weight in weights])
    op = OPS[module.mode.lower()]
    return op(*operands, module.num_layers, 0.0, False, module.bidirectional, module.batch_first)


def check_against_float64(
    module,
    input,
    batch_sizes,
    state,
    dtype,
    layout="contiguous",
    arrange=None,
    check=assert_accurate,
):
    module.to(dtype).float()
    exact = copy.deepcopy(module).double()
    leaves = [tensor.requires_grad_() for tensor in (input, *state)]
    doubles = [as_double(leaf) for leaf in leaves]
    expected = run_torch(exact, doubles[0], batch_sizes, doubles[1:])

    def round(weight):
        rounded = weight.detach().to(dtype)
        return arrange(rounded) if arrange else laid_out(rounded, layout)

    results = run_fxcast(module, input, batch_sizes, state, round=round)
    with torch.no_grad():
        inferred = run_fxcast(module, input, batch_sizes, state, round=round)
    torch.testing.assert_close(inferred, results)
    grads = [laid_out(torch.randn_like(result), layout) for result in results]
    found = torch.autograd.grad(results, [*leaves, *module.parameters()], grads)
    wanted = torch.autograd.grad(expected, [*doubles, *exact.parameters()], grads)
    for pair in zip((*results, *found), (*expected, *wanted), strict=True):
        check(*pair)


@settings(max_examples=120)
@given(st.data(), kinds, sizes, sizes, dtypes, dtypes, layouts, thread_counts)
def test_layer_matches_float64(data, kind, input_size, size, dtype, state_dtype, layout, threads):
    options = {name: data.draw(st.booleans()) for name in ("bias", "bidirectional")}
    if kind == "lstm" and data.draw(st.booleans()):
        options["proj_size"] = data.draw(st.integers(0, size - 1))
    module = MODULES[kind](input_size, size, **options)
    steps, batch = data.draw(st.integers(1, 7)), data.draw(st.sampled_from((1, 2, 3, 5, 9, 26)))
    shape, batch_sizes = (steps, batch, input_size), None
    if data.draw(st.booleans()):
        later = [data.draw(st.integers(1, batch)) for _ in range(steps - 1)]
        batch_sizes = torch.tensor([batch, *sorted(later, reverse=True)])
        shape = (int(batch_sizes.sum()), input_size)
    input = random_tensor(data, shape)
    state = [random_tensor(data, shape, state_dtype) for shape in state_shapes(module, batch)]
    with kernel_threads(threads):
        check_against_float64(module, input, batch_sizes, state, dtype, layout)


@pytest.mark.parametrize(
    ("kind", "options", "steps", "batch", "threads"),
    [
        ("lstm", {"hidden_size": 150}, 110, 1, 2),
        ("lstm", {"hidden_size": 150, "proj_size": 20}, 6, 5, 3),
        ("lstm", {"hidden_size": 150}, 25, 5, 2),
        ("lstm", {"hidden_size": 260, "proj_size": 70, "bidirectional": True}, 60, 1, 3),
        ("gru", {"hidden_size": 130, "bidirectional": True}, 9, 3, 4),
        ("gru", {"hidden_size": 20}, 3, 270, 2),
        ("gru", {"hidden_size": 40, "bidirectional": True}, 3, 150, 6),
        ("rnn_tanh", {"hidden_size": 300}, 4, 50, 4),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_work_shared_between_threads_matches_float64(kind, options, steps, batch, threads, packed):
    module, input = MODULES[kind](19, **options), torch.randn(steps, batch, 19)
    batch_sizes = torch.linspace(batch, 1, steps).long() if packed else None
    if packed:
        input = input.flatten(0, 1)[: batch_sizes.sum()]
    with kernel_threads(threads):
        check_against_float64(module, input, batch_sizes, random_state(module, batch), torch.half)


@each_kind
@pytest.mark.parametrize("shape", [(3, 5, 6), (5, 6), (0, 5, 6)])
def test_stacked_batch_first_layers_match_float64(kind, shape):
    module = MODULES[kind](6, 9, num_layers=2, bidirectional=True, batch_first=True)
    check_against_float64(module, torch.randn(shape), None, [], torch.bfloat16)


@each_kind
@pytest.mark.parametrize("leading", [(), (1,), (7,), (0,)])
@pytest.mark.parametrize("bias", [False, True])
def test_loop_of_cells_matches_float64(kind, leading, bias):
    module = CELL_MODULES[kind](11, 21, bias=bias).half().float()
    exact = copy.deepcopy(module).double()
    weights, biases = split_parameters(list(module.parameters()), bias, 1, False)
    rounded = [weight.detach().half() for weight in weights]
    state, expected = [], None
    for input in torch.randn(3, *leading, 11):
        state = OPS[f"{kind}_cell"](input, state, weights, biases, rounded)
        state, expected = state if kind == "lstm" else [state], exact(input.double(), expected)
    expected = expected if kind == "lstm" else [expected]
    found = torch.autograd.grad(state[0].sum(), list(module.parameters()))
    wanted = torch.autograd.grad(expected[0].sum(), list(exact.parameters()))
    for pair in zip((*state, *found), (*expected, *wanted), strict=True):
        assert_accurate(*pair)


@pytest.mark.parametrize("wanted", [0, 1, 2, 4])
def test_a_gradient_does_not_depend_on_which_others_are_needed(wanted):
    module = nn.GRU(5, 7)
    leaves = [torch.randn(4, 2, 5), *random_state(module, 2), *module.parameters()]

    def gradient(needed):
        own = [leaf.detach().requires_grad_(index in needed) for index, leaf in enumerate(leaves)]
        output, _ = run_fxcast(module, own[0], None, own[1:2], own[2:])
        return torch.autograd.grad(output.sum(), own[wanted])[0]

    assert torch.equal(gradient([wanted]), gradient(range(len(leaves))))


def test_a_bias_gradient_of_many_like_rows_does_not_drift():
    module, rows = nn.RNN(1, 1), 1_000_000
    output, _ = run_fxcast(module, torch.zeros(1, rows, 1), None, [])
    (found,) = torch.autograd.grad(output.mean(), module.bias_hh_l0)
    bias = (module.bias_ih_l0 + module.bias_hh_l0).detach().double()
    torch.testing.assert_close(found.double(), 1 - bias.tanh() ** 2, rtol=1e-5, atol=0)


def test_backward_can_be_repeated():
    input = torch.randn(4, 2, 5, requires_grad=True)
    loss = run_fxcast(nn.LSTM(5, 7), input, None, [])[0].sum()
    first, second = (torch.autograd.grad(loss, input, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def activation(kind, values, weight_ih):
    weights = [weight_ih, torch.zeros_like(weight_ih)]
    state = [torch.ones(len(values), 1)]
    return OPS[f"{kind}_cell"](values[:, None], state, weights, [], weights)[:, 0]


def test_activations_keep_their_relative_accuracy():
    values = torch.cat([torch.logspace(-30, 1.9, 5000), torch.linspace(0, 12, 5000)])
    values = torch.cat([values, -values])
    close = functools.partial(torch.testing.assert_close, rtol=4e-7, atol=0, check_dtype=False)
    close(activation("rnn_tanh", values, torch.ones(1, 1)), values.double().tanh())
    close(activation("gru", values, torch.tensor([[0.0], [1], [0]])), values.double().sigmoid())


def test_tanh_never_leaves_its_range():
    # One step beyond it makes NaN of `atanh`, or of the log of its slope.
    values = torch.linspace(-11, 11, 100_000)
    assert activation("rnn_tanh", values, torch.ones(1, 1)).abs().max() == 1


@each_kind
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_nan_and_infinity_behave_as_in_torch(kind, value):
    module, input = MODULES[kind](5, 19), torch.randn(4, 3, 5)
    input[2, 1, 3] = value
    double = as_double(input)
    results = run_fxcast(module, input.requires_grad_(), None, [])
    expected = run_torch(copy.deepcopy(module).double(), double, None, [])
    found = torch.autograd.grad(results[0].sum(), input)
    wanted = torch.autograd.grad(expected[0].sum(), double)
    wanted = [tensor.float() for tensor in (*expected, *wanted)]
    torch.testing.assert_close([*results, *found], wanted, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_half_state_is_float32_between_steps():
    # Each step adds 1, which float16 stops doing at 2048.
    ones = [torch.ones(1, 1, dtype=torch.half)] * 2
    input, state = torch.ones(3000, 1, 1).half(), [torch.zeros(1, 1, 1).half()]
    assert rnn_layer("rnn_relu", input, None, state, ones, [], ones, False)[1].item() == 3000


def layer_operands(kind="lstm", **options):
    module = MODULES[kind](5, 4, **options)
    parameters = [parameter.detach() for parameter in module.parameters()]
    weights, biases = split_parameters(parameters, True, 1, module.bidirectional)
    return {
        "kind": kind,
        "input": torch.randn(3, 2, 5),
        "batch_sizes": None,
        "state": random_state(module, 2),
        "weights": weights,
        "biases": biases,
        "rounded": [weight.half() for weight in weights],
        "train": False,
    }


def test_inference_keeps_nothing_for_backward():
    assert rnn_layer(*layer_operands().values())[-1].numel() == 0


def backward_operands(operands):
    *results, saved = rnn_layer(*operands.values())
    names = ("kind", "input", "batch_sizes", "state", "rounded", "biases")
    grads = [torch.ones_like(result) for result in results]
    return (*(operands[name] for name in names), saved, grads, True, True)


def test_backward_recomputes_what_forward_did_not_save():
    operands = layer_operands()
    recomputed = rnn_layer_backward(*backward_operands(operands))
    expected = rnn_layer_backward(*backward_operands(operands | {"train": True}))
    torch.testing.assert_close(recomputed, expected, rtol=0, atol=0)


def test_layer_ops_pass_opcheck():
    operands = layer_operands(bidirectional=True, proj_size=3) | {"train": True}
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(rnn_layer, tuple(operands.values()), test_utils=checks)
    torch.library.opcheck(rnn_layer_backward, backward_operands(operands), test_utils=checks)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_cell_and_sequence_ops_pass_opcheck(kind):
    _, input, _, state, weights, biases, rounded, _ = layer_operands(kind).values()
    parameters = ([weight.requires_grad_() for weight in weights], biases, rounded)
    options = (1, 0.0, True, False, False)
    torch.library.opcheck(OPS[kind], (input, None, state, *parameters, *options))
    torch.library.opcheck(OPS[f"{kind}_cell"], (input[0], [part[0] for part in state], *parameters))


@each_kind
def test_first_and_second_derivatives_are_right(kind):
    options = {"proj_size": 2} if kind == "lstm" else {}
    module = MODULES[kind](2, 3, bidirectional=True, dtype=torch.float64, **options)
    state = random_state(module, 2, torch.float64)
    leaves = [as_double(tensor) for tensor in (torch.randn(3, 2), *state, *module.parameters())]

    def run(input, *rest):
        own = (rest[: len(state)], rest[len(state) :])
        return run_fxcast(module, input, torch.tensor([2, 1]), *own)

    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)


def test_function_transforms_match_torch():
    module, inputs = nn.GRU(3, 4), torch.randn(2, 5, 2, 3)

    def ours(input):
        return run_fxcast(module, input, None, [])[0]

    def transformed(function):
        return (
            torch.func.grad(lambda input: function(input).square().sum())(inputs[0]),
            torch.func.jvp(function, (inputs[0],), (inputs[1],)),
        )

    torch.testing.assert_close(transformed(ours), transformed(lambda input: module(input)[0]))
    expected = torch.stack([module(input)[0] for input in inputs])
    torch.testing.assert_close(torch.func.vmap(ours)(inputs), expected)


def packed(*batch_sizes, dtype=torch.int64):
    return {"input": torch.ones(5, 5), "batch_sizes": torch.tensor(batch_sizes, dtype=dtype)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(3, 2, 6)}, "Expected 5, got 6"),
        ({"input": torch.ones(0, 2, 5)}, "sequence length to be larger than 0"),
        ({"input": torch.ones(3, 7, 5)}, "hidden state of shape"),
        ({"input": torch.ones(2, 5)}, "must have 3 dimensions"),
        ({"input": torch.ones(3, 2, 5, dtype=torch.int32)}, "got torch.int32"),
        ({"input": torch.ones(3, 2, 5, dtype=torch.float64)}, "same dtype"),
        ({"input": torch.ones(3, 2, 5, device="meta")}, "same device"),
        ({"state": [torch.ones(1, 2, 4)]}, "expected 2 state tensors"),
        ({"state": [torch.ones(1, 2, 4), torch.ones(1, 2, 3)]}, "cell state of shape"),
        ({"biases": [torch.ones(16)]}, "do not make a layer"),
        ({"biases": [torch.ones(16), torch.ones(15)]}, "a bias of shape"),
        ({"rounded": [torch.ones(16, 5), torch.ones(16, 3)]}, "rounded weight of shape"),
        (packed(2, 2, 2), "add up to the 5 rows"),
        (packed(2, 3), "never increase"),
        (packed(3, 2), "Expected hidden size"),
        (packed(2, 2, 1, dtype=torch.int32), "1-D int64"),
    ],
)
def test_bad_operands_are_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        rnn_layer(*(layer_operands() | change).values())


def test_the_op_for_a_step_is_a_layer_of_one_step():
    cell, x = torch.nn.LSTMCell(5, 7), torch.randn(3, 5, requires_grad=True)
    state = [torch.randn(3, 7) for _ in range(2)]
    weights, biases = [cell.weight_ih, cell.weight_hh], [cell.bias_ih, cell.bias_hh]
    operands = "lstm", x, state, weights, biases, [weight.detach() for weight in weights]
    found, expected = torch.ops.fxcast.rnn_step(*operands), cell(x, state)
    torch.testing.assert_close(found, list(expected))
    torch.testing.assert_close(
        *(torch.autograd.grad(h.sum(), [x, *weights]) for h, _ in (found, expected))
    )
    torch.library.opcheck(
        torch.ops.fxcast.rnn_step, operands, test_utils=("test_schema", "test_faketensor")
    )
