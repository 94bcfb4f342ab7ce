"""Launches for fake CUDA tensors, against those of the same program under autocast."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.ops.routes.cuda import force_route
from tests.kernels.cuda.launches import Launches
from tests.passes.loops import looping
from tests.passes.test_flex_attention import attending, biased, blended, masked
from tests.programs import compiled, net

pytestmark = [
    pytest.mark.usefixtures("fake_cuda"),
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
]


@pytest.fixture
def launches(monkeypatch):
    return Launches(monkeypatch)


def random(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def operands_of(module):
    parameters = list(module.parameters())
    weights, biases = ([x for x in parameters if x.dim() == rank] for rank in (2, 1))
    return weights, biases, [weight.detach().half() for weight in weights]


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize(("layers", "bidirectional"), [(1, False), (4, True)])
def test_the_op_is_one_cudnn_call_and_copies_only_parameters(
    launches, layers, bidirectional, retain
):
    lstm = nn.LSTM(8, 8, layers, bidirectional=bidirectional, device="cuda")
    input, state = random(5, 3, 8).half(), [random(layers * (1 + bidirectional), 3, 8).half()] * 2
    weights, biases, rounded = operands_of(lstm)
    with launches:
        *results, _ = torch.ops.fxcast.rnn_stack(
            "lstm", input.requires_grad_(), None, state, weights, biases, layers, rounded, False
        )
        # The first copy is of the weights, which no cache holds here.
        assert launches.take() == ["_foreach_copy_", "_foreach_copy_", "_cudnn_rnn"]
        grads = [torch.empty_like(result) for result in results]
        torch.autograd.grad(results, [input, *lstm.parameters()], grads, retain_graph=retain)
    # As it does under autocast, torch clones the reserve space if another backward may need it.
    assert launches.take() == [*["clone"] * retain, "_cudnn_rnn_backward", "_foreach_copy_"]


@pytest.mark.parametrize(("module", "second_bias"), [(nn.LSTM, "copy_"), (nn.GRU, "sum")])
def test_the_on_chip_route_copies_no_state(launches, module, second_bias):
    rnn, input = module(8, 8, device="cuda"), random(5, 3, 8).half().requires_grad_()
    state = [random(1, 3, 8).half()] * (2 if module is nn.LSTM else 1)
    weights, biases, rounded = operands_of(rnn)
    with force_route("on_chip"), launches:
        *results, _ = torch.ops.fxcast.rnn_stack(
            rnn.mode.lower(), input, None, state, weights, biases, 1, rounded, False
        )
        assert launches.take() == ["mm", "sequence_forward"]
        grads = [torch.empty_like(result) for result in results]
        torch.autograd.grad(results, [input, *rnn.parameters()], grads)
    assert launches.take() == ["sequence_backward", "mm", "copy_", "mm", "mm", "sum", second_bias]


def tagger(self, x):
    output, (hidden, _) = self.lstm(x)
    return self.fc(output.flatten(0, 1)), hidden.detach()


@pytest.mark.parametrize("batch_first", [False, True])
def test_inductor_copies_no_activation_that_autocast_would_not(graphs, batch_first):
    with torch.device("cuda"):
        model = net(tagger, lstm=nn.LSTM(16, 16, 3, batch_first=batch_first))
    model.fc.bias = None
    unscaled = torch.compile(model, backend="fxcast", options={"scale_gradients": False})
    unscaled(random(5, 3, 16))[0].sum().backward()
    forward, backward = (graph.launches for graph in graphs)
    # Before: the input's cast, and zeros. After: the widening of what is returned.
    transposing = ["triton"] * batch_first  # A product copies a transposed operand.
    assert sorted(forward) == sorted(["rnn_stack", "mm", *["triton"] * 4, *transposing])
    # The gradient's cast, a widening and zeros for the last state. cuDNN transposes as we do.
    pointwise = ["triton"] * 4 + transposing * 2
    assert sorted(backward) == sorted(["mm", "mm", "rnn_stack_backward", *pointwise])


def test_inductors_code_calls_the_kernels_without_the_dispatcher(graphs):
    lstm = nn.LSTM(16, 16, device="cuda")
    torch.compile(lstm, backend="fxcast")(random(5, 3, 16))[0].sum().backward()
    assert "= prechecked.rnn_stack_cuda(" in graphs[0].source
    assert "= prechecked.rnn_stack_backward_cuda(" in graphs[1].source


def test_scaling_a_stacks_gradients_takes_no_launch_for_each_layer(graphs):
    for layers in (2, 4):
        with torch.device("cuda"):
            model = net(tagger, lstm=nn.LSTM(16, 16, layers))
        torch.compile(model, backend="fxcast", dynamic=False)(random(5, 3, 16))[0].sum().backward()
    shallow, deep = (graph.launches for graph in graphs[1::2])
    assert "rnn_stack_backward" in deep and len(deep) == len(shallow)


def test_inductor_assumes_no_alignment_of_a_weight_in_the_flat_buffer(graphs):
    torch.compile(nn.GRU(7, 9, 2, device="cuda"), backend="fxcast")(random(5, 3, 7))
    assert set(graphs[0].aligned) == {torch.float32}


class Decoder(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(16, 16, device="cuda")

    def forward(self, input, state, steps):
        for _ in range(steps):
            results = self.cell(input, state)
            state = results[1] if isinstance(self.cell, nn.RNNBase) else results
            input = results[0] if isinstance(results, tuple) else results
        return input, state


def first_state(cell, dtype=torch.float32):
    shape = (1, 4, 16) if issubclass(cell, nn.RNNBase) else (4, 16)
    input, *state = (random(*shape, dtype=dtype) for _ in range(3))
    return input, tuple(state) if cell in (nn.LSTMCell, nn.LSTM) else state[0]


def under_autocast(launches, operands, steps):
    """ATen's launches for an LSTM cell, once autocast has cached its weights."""
    decoder = Decoder(nn.LSTMCell)
    with torch.no_grad(), torch.autocast("cuda"), launches:
        decoder(*operands, 1)
        launches.take()
        decoder(*operands, steps)
    return launches.take()


def test_aten_takes_three_launches_a_step_and_one_for_each_cast(launches):
    step = ["mm", "mm", "_thnn_fused_lstm_cell"]
    assert under_autocast(launches, first_state(nn.LSTMCell, torch.float16), 2) == step * 2
    assert len(under_autocast(launches, first_state(nn.LSTMCell), 1)) == 6


@pytest.mark.parametrize(
    ("cell", "train"),
    [(nn.LSTMCell, True), (nn.GRUCell, False), (nn.RNNCell, False), (nn.LSTM, False)],
)
def test_under_inductor_a_step_takes_three_launches(graphs, cell, train):
    with torch.set_grad_enabled(train):
        torch.compile(Decoder(cell), backend="fxcast")(*first_state(cell), 3)
    first_casts, step = ["triton"] * 2, ["mm", "mm", "triton"]
    assert sorted(graphs[0].launches) == sorted(first_casts + step * 3)
    assert {row.kernel for row in fxcast.report().rows if row.family} == {
        "fxcast cuBLAS and Inductor"
    }


@pytest.mark.parametrize("train", [False, True])
def test_without_a_compiler_a_step_adds_one_launch_for_its_casts(launches, train):
    operands = operands_of(nn.LSTMCell(16, 16, device="cuda"))
    input, state = first_state(nn.LSTMCell)
    with torch.set_grad_enabled(train), launches:
        torch.ops.fxcast.lstm_cell(input, state, *operands)
    assert launches.take() == ["_foreach_copy_", "mm", "mm", "cell_forward"]


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_without_biases_is_compiled(graphs, cell):
    module = cell(16, 16, bias=False, device="cuda")
    with torch.no_grad():
        torch.compile(module, backend="fxcast", fullgraph=True)(*first_state(cell))
    assert graphs[0].launches.count("mm") == 2


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_a_step_compiles_under_a_function_transform(graphs, transform):
    cell = nn.RNNCell(16, 16, device="cuda").requires_grad_(False)
    function = transform(lambda x: cell(x).sum())
    result = torch.compile(function, backend="fxcast", fullgraph=True)(random(4, 16))
    assert result.shape == ((4, 16) if transform is torch.func.grad else (4,)) and graphs


def noisy_step(self, h, x):
    h = F.dropout(self.norm(self.fc(h) + x), 0.1) * self.on_cpu + F.logsigmoid(h)
    return h, h


def noisy():
    model = looping(noisy_step, norm=nn.RMSNorm(16))
    model.on_cpu = torch.tensor(0.5, device="cpu")
    return model


@pytest.mark.generates
@pytest.mark.parametrize(
    ("build", "dtype", "each_step"),
    [
        (noisy, torch.float16, ["mm", "scan"]),
        (lambda: looping(lambda self, h, x: ((h + x).tanh(), h)), torch.bfloat16, []),
    ],
    ids=["products", "none"],
)
def test_a_step_of_a_scan_launches_its_products_and_one_kernel(launches, build, dtype, each_step):
    def counting(module, examples):
        def run(*args):
            with launches:
                return module.forward(*args)

        return run

    with torch.device("cuda"):
        model = build()
    options = {"compiler": counting, "dtype": dtype}
    compiled = torch.compile(model, backend="fxcast", options=options, dynamic=True)
    found = []
    for length in (5, 6):
        model.zero_grad()
        loss = compiled(random(length, 3, 16).requires_grad_())[0].sum()
        forward = launches.take()
        with launches:
            loss.backward()
        found.append([Counter(forward), Counter(launches.take())])
    for short, long in zip(*found, strict=True):
        assert short["scan"] == (6 if each_step else 1)
        more = long - short
        del more["native_dropout"]  # Without Inductor the masks are drawn as eager mode draws them.
        assert sorted(more.elements()) == each_step


@pytest.mark.parametrize(("rows", "outputs"), [(512, 1), (1, 32)])
def test_no_unscaled_gradient_of_a_thin_product_is_float16(graphs, rows, outputs):
    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(16, 48), nn.LayerNorm(48), nn.Linear(48, outputs))
    options = {"inductor": {"coordinate_descent_tuning": True}}
    torch.compile(model, backend="fxcast", options=options)(random(rows, 16)).sum().backward()
    # Inductor quotes each kernel's nodes. A product with a scale, or its inverse, reads an `exp2`.
    dtypes = re.findall(r'%mul_\d+ : Tensor "(\w+)\[.*exp2', graphs[1].source)
    assert set(dtypes) == {"f32"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_the_logits_is_never_stored_in_float32(graphs, dynamic):
    with torch.device("cuda"):
        model = net(lambda self, x, y: F.cross_entropy(self.head(x), y), head=nn.Linear(16, 4096))
    given = random(512, 16).requires_grad_(), random(512, dtype=torch.int64)
    torch.compile(model, backend="fxcast", dynamic=dynamic)(*given).backward()
    logits = r"empty_strided_cuda\(\((?:512|s\d+), 4096\), .*torch\.(\w+)"
    assert "float16" in re.findall(logits, graphs[0].source)
    assert "float32" not in re.findall(logits, graphs[1].source)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_transposed_input_takes_one_product(graphs, dynamic):
    with torch.device("cuda"):
        model = net(lambda self, x: self.fc(x.transpose(0, 1)))
    output = torch.compile(model, backend="fxcast", dynamic=dynamic)(random(2, 40, 16))
    assert output.is_contiguous() and "bmm" not in graphs[0].source
    assert graphs[0].launches == ["triton", "addmm", "triton"]


@pytest.mark.parametrize("in_body", [False, True])
@torch.no_grad()
def test_a_transposed_input_may_be_mapped(in_body):
    def forward(self, x):
        def layer(each):
            return self.fc(each.transpose(0, 1))

        def recomputed(each):
            return checkpoint(layer, each, use_reentrant=False)

        return torch.vmap(recomputed if in_body else layer)(x)

    with torch.device("cuda"):
        model = net(forward)
    assert compiled(model)(random(3, 5, 40, 16)).shape[:3] == (3, 40, 5)
    assert fxcast.report().half_flops_share == 1


@pytest.mark.parametrize("score_mod", [biased, blended, masked])
def test_flex_attention_gets_half_operands_both_ways(graphs, score_mod):
    with torch.device("cuda"):
        model = attending(score_mod)
    torch.compile(model, backend="fxcast", fullgraph=True)(random(2, 256, 8)).sum().backward()
    assert [re.findall(r"'arg_V': '\*(\w+)'", x.source) for x in graphs] == [["fp16"]] * 2
