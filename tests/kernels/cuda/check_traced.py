"""Compile whole models for fake CUDA tensors, forward and backward. Nothing is computed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

import fxcast
from fxcast.kernels.cuda.layer import product
from tests.passes.loops import elman

pytestmark = pytest.mark.usefixtures("fake_cuda")


class Partitioner:
    """Splits forward from backward as Inductor does, and keeps the graphs."""

    def __init__(self):
        self.graphs = []
        self.backend = aot_autograd(
            fw_compiler=self.keep, partition_fn=min_cut_rematerialization_partition
        )

    def keep(self, graph, example_inputs):
        self.graphs.append(graph)
        return make_boxed_func(graph.forward)

    def ops(self):
        targets = [str(node.target) for graph in self.graphs for node in graph.graph.nodes]
        return [target.split(".")[1] for target in targets if target.startswith("fxcast.")]


class Feedback(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 8)

    def forward(self, input):
        first = self.cell(input[0])
        return self.cell(first[0], first)


@pytest.mark.parametrize(
    ("build", "dtype", "op", "kernel"),
    [
        (lambda: nn.LSTM(8, 6, 2, proj_size=4), torch.float16, "rnn_stack", "cuDNN"),
        (lambda: nn.GRU(8, 6, bidirectional=True), torch.bfloat16, "rnn_stack", "cuDNN"),
        (Feedback, torch.float16, "rnn_stack", "Triton per-step"),
        (lambda: fxcast.nn.SRU(8, 6, 2), torch.bfloat16, "sru_scan", "Triton"),
    ],
    ids=["lstm", "gru", "cells", "sru"],
)
def test_one_graph_trains_a_recurrent_model_at_any_length(build, dtype, op, kernel):
    with torch.device("cuda"):
        model = build()
    partitioner = Partitioner()
    options = {"compiler": partitioner.backend, "dtype": dtype}
    compiled = torch.compile(model, backend="fxcast", options=options, fullgraph=True)
    for steps in (5, 9):
        input = torch.randn(steps, 3, 8, device="cuda")
        torch._dynamo.maybe_mark_dynamic(input, 0)
        output = compiled(input)[0]
        output.sum().backward()
    assert len(partitioner.graphs) == 2
    assert {op, f"{op}_backward"} <= set(partitioner.ops())
    assert f"fxcast {kernel}" in {row.kernel for row in fxcast.report().rows}
    for tensor in (output, *(parameter.grad for parameter in model.parameters())):
        assert tensor.is_cuda and tensor.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_handwritten_loop_trains_as_two_scans_of_half_products(dtype):
    with torch.device("cuda"):
        model = elman()
    partitioner = Partitioner()
    options = {"compiler": partitioner.backend, "dtype": dtype}
    compiled = torch.compile(model, backend="fxcast", options=options, dynamic=True)
    for steps in (5, 9):
        compiled(torch.randn(steps, 3, 16, device="cuda"))[0].sum().backward()
    assert len(partitioner.graphs) == 2 and partitioner.ops() == ["scan", "scan"]
    nodes = [node for graph in partitioner.graphs for node in graph.graph.nodes]
    products = [node for node in nodes if "mm" in str(node.target)]
    # The input's product, and the gradients of the two weights.
    assert [node.args[-2].meta["val"].dtype for node in products] == [dtype] * 3
    assert all(x.grad.is_cuda and x.grad.dtype == torch.float32 for x in model.parameters())


def test_just_the_ops_that_read_lengths_are_kept_out_of_cuda_graphs():
    def forward(input, data, batch_sizes):
        state = input.new_zeros(1, 3, 8)
        output, state = gru(input, state)
        return output, torch.gru(
            data, batch_sizes, state, gru._flat_weights, True, 1, 0.0, True, False
        )[0]

    gru, partitioner = nn.GRU(8, 8, device="cuda"), Partitioner()
    options = {"compiler": partitioner.backend}
    compiled = torch.compile(forward, backend="fxcast", options=options, fullgraph=True)
    input, data = torch.randn(5, 3, 8, device="cuda"), torch.randn(7, 8, device="cuda")
    sum(x.sum() for x in compiled(input, data, torch.empty(4, dtype=torch.int64))).backward()
    nodes = [node for graph in partitioner.graphs for node in graph.graph.nodes]
    ours = {node.target for node in nodes if str(node.target).startswith("fxcast.")}
    unsafe = {op for op in ours if torch.Tag.cudagraph_unsafe in op.tags}
    assert {op._opname for op in ours - unsafe} == {"rnn_stack", "rnn_stack_backward"}
    assert {op._opname for op in unsafe} == {"packed_rnn_stack", "packed_rnn_stack_backward"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_products_on_cuda_are_float32(dtype):
    left, right = (torch.empty(shape, dtype=dtype, device="cuda") for shape in [(2, 3), (3, 4)])
    assert product(left, right).dtype == torch.float32


class Block(nn.Module):
    def __init__(self, width=64, heads=4):
        super().__init__()
        self.heads = heads
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.norms[0](x)
        query, key, value = (
            project(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in list(self.projections)[:3]
        )
        weights = (query @ key.transpose(2, 3) * query.shape[3] ** -0.5).softmax(-1)
        attended = (F.dropout(weights, 0.1) @ value).transpose(1, 2).flatten(2)
        x = x + self.projections[3](attended)
        return x + self.contract(F.gelu(self.expand(self.norms[1](x))))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = convolution(inputs, outputs, 3), convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if inputs == outputs else convolution(inputs, outputs, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += self.shortcut(x)
        return self.relu(out)


def convolution(inputs, outputs, size):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def transformer():
    return nn.Sequential(Block(), Block(), nn.LayerNorm(64)), torch.randn(8, 32, 64)


def resnet():
    stem = convolution(3, 16, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    blocks = Residual(16, 16), Residual(16, 32), Residual(32, 32)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, *blocks, *head), torch.randn(8, 3, 32, 32)


def saved_bytes(model, input):
    storages = set()

    def pack(tensor):
        storages.add(tensor.untyped_storage())
        return tensor.detach()

    model(input)  # Compile first, so that only the model's own tensors are counted.
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = model(input)
    output.sum().backward()
    storages -= {parameter.untyped_storage() for parameter in model.parameters()}
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.parametrize("partitioned", [False, True], ids=["eager", "partitioned"])
@pytest.mark.parametrize("build", [transformer, resnet])
def test_backward_needs_no_more_memory_than_under_autocast(build, partitioned):
    with torch.device("cuda"):
        model, input = build()
    compiler = Partitioner().backend if partitioned else "eager"
    with torch.autocast("cuda"):
        autocast = saved_bytes(torch.compile(model, backend=compiler), input)
    compiled = torch.compile(model, backend="fxcast", options={"compiler": compiler})
    assert 0 < saved_bytes(compiled, input) <= 1.05 * autocast
