"""Weights in bfloat16 pairs, which every build multiplies, with or without the instruction."""

import contextlib
import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxcast
from fxcast.cells import CELLS
from fxcast.formats import Pairs, unpack
from fxcast.formats.pairs import is_paired
from fxcast.kernels.cpu import native
from fxcast.ops import dispatch
from tests.formats.test_panels import ROWS, check_linear, layouts, sides
from tests.kernels.native_support import (
    assert_accurate,
    kernel_threads,
    laid_out,
    random_tensor,
    thread_counts,
)
from tests.kernels.test_rnn import MODULES, check_against_float64, random_state, run_fxcast
from tests.programs import compiled, error, functionalized, inductor, net, traced

BFLOAT16 = torch.bfloat16
EPS = torch.finfo(BFLOAT16).eps
# Odd and even, on either side of a vector of pairs and of a block of them.
SIZES = st.sampled_from((1, 2, 3, 8, 15, 16, 17, 32, 33, 34, 100, 257, 530))

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def pack(matrix, side=0, gates=1, layout=None):
    packed = Pairs(side, gates).cut(matrix, BFLOAT16)
    return laid_out(packed, layout) if layout else packed


def packer(module, layout=None):
    return lambda weight: pack(weight, 0, max(1, len(weight) // module.hidden_size), layout)


def rounded(tensor):
    return tensor.detach().to(BFLOAT16).double()


@settings(max_examples=40)
@given(st.data(), SIZES, SIZES, sides, thread_counts)
def test_pairs_hold_exactly_the_rounded_values(data, rows, columns, side, threads):
    matrix = random_tensor(data, (rows, columns))
    with kernel_threads(threads):
        packed = pack(matrix, side)
    expected, whole = matrix.to(BFLOAT16), packed.flatten(2).flatten(0, 1)
    assert torch.equal(whole[:rows, :columns], expected)
    assert whole.count_nonzero() == expected.count_nonzero()
    assert torch.equal(unpack(packed, matrix.shape), expected)
    with mock.patch.dict(dispatch.DEVICES, pack_weight=()):
        assert torch.equal(pack(matrix, side), packed)


@settings(max_examples=60)
@given(st.data(), ROWS, SIZES, SIZES, sides, layouts, thread_counts)
def test_linear_matches_float64(data, rows, depth, columns, side, layout, threads):
    weight, input = (
        rounded(torch.randn(columns, depth)),
        random_tensor(data, (rows, depth), BFLOAT16),
    )
    with kernel_threads(threads):
        check_linear(input, weight.float(), pack(weight.float(), side, layout=layout))


@settings(max_examples=100)
@given(st.data(), ROWS, SIZES, SIZES, thread_counts)
def test_a_product_in_pairs_matches_float64(data, rows, depth, columns, threads):
    left, right = (random_tensor(data, shape) for shape in ((rows, depth), (depth, columns)))
    left.copy_(rounded(left)), right.copy_(rounded(right))
    with kernel_threads(threads):
        native.library().matmul_in_pairs(left, right, None, result := torch.empty(rows, columns))
    assert_accurate(result, left.double() @ right.double())


@pytest.mark.parametrize(("rows", "columns"), [(80, 20), (20, 80), (33, 2)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_deep_product_rounds_both_operands_as_in_float64(rows, columns, threads):
    left, right = torch.randn(1001, rows).t(), torch.randn(1001, columns)
    with kernel_threads(threads):
        native.library().matmul_in_pairs(left, right, None, result := torch.empty(rows, columns))
    assert_accurate(result, rounded(left) @ rounded(right))


@pytest.mark.parametrize("batch", [1, 70])
@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn_tanh"])
def test_the_gradients_of_biases_are_summed_unrounded_as_in_float64(kind, batch):
    module, input = MODULES[kind](21, 83).bfloat16().float(), rounded(torch.randn(1, batch, 21))
    exact, grad = copy.deepcopy(module).double(), torch.randn(1, batch, 83)
    run_fxcast(module, input.float(), None, [], round=packer(module))[0].backward(grad)
    exact(input)[0].backward(grad.double())
    assert_accurate(module.bias_ih_l0.grad, exact.bias_ih_l0.grad)
    assert_accurate(module.bias_hh_l0.grad, exact.bias_hh_l0.grad)


@pytest.mark.parametrize("depth", [32, 34, 100])
@pytest.mark.parametrize("rows", [1, 2, 7, 50])
def test_a_plain_weight_is_read_as_pairs_and_matches_float64(rows, depth):
    left, weight = torch.randn(rows, depth), laid_out(torch.randn(21, depth).bfloat16(), "padded")
    native.library().matmul_in_pairs(left, weight.t(), None, result := torch.empty(rows, 21))
    assert_accurate(result, rounded(left) @ weight.double().t())


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("kind", MODULES)
def test_only_what_is_multiplied_is_rounded_as_in_float64(kind, batch):
    module, input = MODULES[kind](21, 83).requires_grad_(False), torch.randn(9, batch, 21)
    state = random_state(module, batch)
    output = run_fxcast(module, input, None, state, round=packer(module))[0]
    weight_ih, weight_hh, bias_ih, bias_hh = module.parameters()
    exact = [part[0].double() for part in state]
    # From the kernel's own hidden state, since float64's could round the other way.
    for step, before, after in zip(input, [state[0][0], *output], output, strict=False):
        from_input = F.linear(rounded(step), rounded(weight_ih), bias_ih.double())
        from_hidden = F.linear(rounded(before), rounded(weight_hh), bias_hh.double())
        exact = CELLS[kind].step(from_input, from_hidden, exact)
        assert_accurate(after, exact[0])


def assert_within_a_rounding(actual, expected):
    difference, scale = (actual - expected).detach(), expected.detach().square().mean().sqrt()
    assert difference.square().mean().sqrt() <= EPS * scale
    assert difference.abs().max() <= EPS * (4 * scale + expected.abs().max())


# One rounding can switch a ReLU's gradient on or off.
@settings(max_examples=50)
@given(st.data(), st.sampled_from(("lstm", "gru", "rnn_tanh")), layouts, thread_counts)
def test_layer_matches_float64(data, kind, layout, threads):
    size = data.draw(st.sampled_from((16, 17, 50, 131)))
    options = {name: data.draw(st.booleans()) for name in ("bias", "bidirectional")}
    if kind == "lstm":
        options["proj_size"] = data.draw(st.sampled_from((0, size // 2)))
    module = MODULES[kind](data.draw(st.sampled_from((5, 16, 41))), size, **options)
    steps, batch = data.draw(st.sampled_from(((1, 1), (1, 4), (3, 2), (41, 1), (5, 26))))
    input, state = torch.randn(steps, batch, module.input_size), random_state(module, batch)
    batch_sizes = torch.linspace(batch, 1, steps).long() if data.draw(st.booleans()) else None
    if batch_sizes is not None:
        input = input.flatten(0, 1)[: batch_sizes.sum()]
    options = {"arrange": packer(module, layout), "check": assert_within_a_rounding}
    with kernel_threads(threads):
        check_against_float64(module, input, batch_sizes, state, BFLOAT16, **options)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("size", range(25, 42))
def test_gates_that_end_anywhere_in_a_panel_match_float64(kind, size):
    module, input = MODULES[kind](33, size), torch.randn(5, 7, 33)
    options = {"arrange": packer(module), "check": assert_within_a_rounding}
    with kernel_threads(1):
        check_against_float64(module, input, None, random_state(module, 7), BFLOAT16, **options)


@pytest.mark.parametrize("steps", [4, 9, 12])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_nan_and_infinity_behave_as_in_torch(value, steps):
    module, input = nn.GRU(5, 19).bfloat16().float(), torch.randn(steps, 3, 5)
    input[2, 1, 4] = value  # Its pair is the padding.

    def observe(output):
        return output, *torch.autograd.grad(output.sum(), [input, *module.parameters()])

    found = observe(run_fxcast(module, input.requires_grad_(), None, [], round=packer(module))[0])
    for ours, torchs in zip(found, observe(module(input)[0]), strict=True):
        assert torch.equal(ours.isfinite(), torchs.isfinite())
        assert error(ours.nan_to_num(0, 0, 0), torchs.nan_to_num(0, 0, 0)) < EPS


def test_the_op_passes_opcheck_and_takes_only_bfloat16():
    op = torch.ops.fxcast.pack_pairs.default
    torch.library.opcheck(op, (torch.randn(5, 20), BFLOAT16, 4))
    with pytest.raises(RuntimeError, match="only bfloat16"):
        op(torch.randn(5, 20), torch.float16, 4)


@contextlib.contextmanager
def dot_products():
    """The choices that are made on a CPU with the instruction, and the calls that follow."""
    library, calls = native.library(), types.SimpleNamespace()
    with contextlib.ExitStack() as stack:
        for name in ("multiplies_pairs", "has_half_arithmetic"):
            stack.enter_context(mock.patch.object(native, name, lambda dtype: dtype == BFLOAT16))
        for name in ("matmul", "matmul_in_pairs", "rnn_forward"):
            spy = mock.patch.object(library, name, wraps=getattr(library, name))
            setattr(calls, name, stack.enter_context(spy))
        yield calls


def with_gradients(leaves, output):
    return output, *torch.autograd.grad(output.square().sum(), leaves)


def streaming_model():
    def forward(self, x):
        return self.after(self.gru(x)[0])

    return net(forward, gru=nn.GRU(7, 19), after=nn.Linear(19, 40))


@pytest.mark.parametrize(
    "wrap", [traced, compiled, functionalized, pytest.param(inductor, marks=pytest.mark.slow)]
)
def test_a_layer_gets_pairs_forward_and_backward(wrap):
    model, x = streaming_model(), torch.randn(4, 2, 7, requires_grad=True)
    leaves = [x, *model.gru.parameters(), *model.after.parameters()]
    gradients = functools.partial(torch.autograd.grad, inputs=leaves)
    with dot_products() as kernels:
        output = wrap(model, (x,), dtype=BFLOAT16)(x)
        found = output, *gradients(output.square().sum())
    expected = model(x), *gradients(model(x).square().sum())
    assert max(map(error, found, expected)) < 2 * EPS
    assert all(map(is_paired, kernels.rnn_forward.call_args.args[-1]))
    assert kernels.matmul_in_pairs.call_count == 3


@pytest.mark.parametrize("rows", [1, 9, 300])
def test_a_linear_layer_gets_pairs(rows):
    model, x = nn.Sequential(nn.Linear(40, 24)), torch.randn(rows, 40)
    with dot_products() as kernels, torch.no_grad():
        assert error(compiled(model, dtype=BFLOAT16)(x), model(x)) < EPS
    assert is_paired(kernels.matmul.call_args.args[1])
    assert fxcast.report().rows[0].kernel.startswith("fxcast")


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("depth", "is_in_pairs"),
    [((0, 20), True), ((6, 41), True), ((38, 41), True), ((0, 21), False), ((3, 41), False)],
)
def test_a_block_of_a_weight_is_read_in_pairs_unless_it_cuts_one(depth, is_in_pairs, is_transposed):
    def forward(self, x):
        weight = self.weight.t() if is_transposed else self.weight
        return F.linear(x, weight[16:, depth[0] : depth[1]])

    weight = torch.full((50, 41), torch.nan)
    weight[16:, slice(*depth)].normal_()
    model = net(forward, weight=nn.Parameter(weight.t().contiguous() if is_transposed else weight))
    x = torch.randn(5, depth[1] - depth[0], requires_grad=True)
    observe = functools.partial(with_gradients, [x, model.weight])
    with dot_products() as kernels:
        found = observe(compiled(model, dtype=BFLOAT16)(x))
    assert max(map(error, found, observe(model(x)))) < 2 * EPS
    assert is_paired(kernels.matmul.call_args_list[0].args[1]) == is_in_pairs


@settings(max_examples=60)
@given(st.data(), ROWS, SIZES, SIZES, sides, thread_counts)
def test_pairs_leave_a_float32_operand_unrounded(data, rows, depth, columns, side, threads):
    left, right = random_tensor(data, (rows, depth)), rounded(torch.randn(depth, columns))
    left, result = left.float(), torch.empty(rows, columns)
    with kernel_threads(threads):
        native.library().matmul(left, pack(right.float(), side), None, result)
    assert_accurate(result, left.double() @ right)


@pytest.mark.parametrize("wrap", [compiled, pytest.param(inductor, marks=pytest.mark.slow)])
def test_a_bias_of_one_value_is_added_to_every_output(wrap):
    def forward(self, x):
        return F.linear(x, self.fc.weight, self.bias) + torch.addmm(self.bias, x, self.fc.weight)

    model, x = net(forward, bias=nn.Parameter(torch.randn(1))), torch.randn(5, 16)
    observe = functools.partial(with_gradients, [model.bias, model.fc.weight])
    with dot_products() as kernels:
        found = observe(wrap(model, dtype=BFLOAT16)(x))
    assert max(map(error, found, observe(model(x)))) < 2 * EPS
    assert kernels.matmul.call_count >= 2


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_frozen_layer_with_no_inputs_gives_its_bias():
    model, x = nn.Sequential(nn.Linear(0, 40)), torch.empty(3, 0)
    nn.init.normal_(model[0].bias)
    with dot_products(), torch.no_grad():
        found = compiled(fxcast.freeze(model, (x,), dtype=BFLOAT16))(x)
    assert error(found, model[0].bias.expand(3, 40)) < EPS


def test_a_plain_rnn_may_share_its_weight_with_products_on_the_other_side():
    def forward(self, x):
        weight = self.rnn.weight_hh_l0
        return self.rnn(x)[0] @ weight + x @ weight

    model, x = net(forward, rnn=nn.RNN(37, 37)), torch.randn(9, 3, 37, requires_grad=True)
    observe = functools.partial(with_gradients, [x, *model.rnn.parameters()])
    with dot_products():
        found = observe(compiled(model, dtype=BFLOAT16)(x))
    assert max(map(error, found, observe(model(x)))) < 2 * EPS


@pytest.mark.parametrize(
    ("queries", "trains", "is_half"), [(512, False, False), (511, True, False), (512, True, True)]
)
def test_inductor_attends_in_float32_where_that_is_faster(queries, trains, is_half):
    query = torch.randn(1, 1, queries, 8, requires_grad=trains)

    def attend(query):
        return F.scaled_dot_product_attention(query, query, query)

    with dot_products(), mock.patch("fxcast.compilers._inductor", lambda _, module, __: module):
        found = torch.compile(attend, backend="fxcast", options={"dtype": BFLOAT16})(query)
    assert torch.equal(found, attend(query)) != is_half
    assert error(found, attend(query)) < EPS


def test_a_module_with_pairs_runs_on_a_cpu_without_the_instruction():
    model, x = streaming_model(), torch.randn(4, 2, 7)
    with dot_products():
        saved = pickle.dumps(traced(model, dtype=BFLOAT16))
    with mock.patch.object(native, "multiplies_pairs", lambda dtype: False):
        assert b"pairs" in saved and error(pickle.loads(saved)(x), model(x)) < EPS
