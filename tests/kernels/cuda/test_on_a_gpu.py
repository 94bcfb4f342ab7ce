"""The interpreter's comparisons on real hardware, and what only real hardware shows."""

import pytest
import torch
from torch.autograd import DeviceType

import fxcast
from benchmarks import loops
from fxcast.cells import CELLS
from fxcast.kernels.reference.sru import DIFFERENTIABLE
from fxcast.ops import scan
from fxcast.ops.routes import cuda
from fxcast.ops.sru_scan import sru_scan
from tests.kernels.cuda.cases import (
    assert_close,
    compare_layer,
    compare_scan,
    leaves_of,
    make_layer,
    make_scan,
    run_op,
    takes,
    trainable,
)
from tests.kernels.cuda.comparisons import TestLayer, TestScan, compare_on_route  # noqa: F401
from tests.kernels.scan import bodies

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def assert_replay_sees_new_input(run, leaves):
    def step():
        results = run()
        loss = sum(result.float().square().sum() for result in results)
        return [*(result.detach() for result in results), *torch.autograd.grad(loss, leaves)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    leaves[0].detach().normal_()
    graph.replay()
    assert_close(replayed, [tensor.double() for tensor in step()], torch.float16)


@pytest.mark.parametrize("route", cuda.ROUTES)
@pytest.mark.parametrize("options", [{}, {"steps": 1}, {"batch_sizes": [3, 2]}], ids=str)
def test_a_cuda_graph_captures_a_layer(device, route, options):
    layer = make_layer("lstm", device=device, size=32, **options)
    leaves = trainable(layer)
    compare_layer(layer)  # This route takes over where the forced one cannot be captured.
    with cuda.force_route(route):
        compare_layer(layer)
        assert_replay_sees_new_input(lambda: run_op(leaves, layer.weights), leaves.tensors())


def test_a_cuda_graph_captures_the_sru(device):
    scan = make_scan(device=device, steps=9, padding=True)
    leaves = leaves_of(scan[:DIFFERENTIABLE])
    operands = *leaves, *scan[DIFFERENTIABLE:]
    assert_replay_sees_new_input(lambda: sru_scan(*operands, True, False)[:2], leaves)


def test_a_model_trains_under_inductors_cuda_graphs(device):
    model = torch.nn.GRU(16, 32).to(device)
    compiled = torch.compile(model, backend="fxcast", mode="reduce-overhead")
    for _ in range(4):
        input, parameters = torch.randn(5, 3, 16, device=device), list(model.parameters())
        expected = torch.autograd.grad(model(input)[0].sum(), parameters)
        found = torch.autograd.grad(compiled(input)[0].sum(), parameters)
        assert_close(found, expected, torch.float16)


@pytest.mark.parametrize("route", cuda.ROUTES)
def test_a_layer_never_waits_for_the_device(device, route):
    layer = make_layer("gru", device=device, batch_sizes=[3, 2])
    with cuda.force_route(route):
        compare_layer(layer)
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_op(trainable(layer), layer.weights)[0].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("route", cuda.ROUTES)
@pytest.mark.parametrize("kind", [kind for kind in CELLS if kind != "rnn_relu"])
def test_a_long_wide_layer_matches_float64(device, route, kind):
    compare_on_route(route, make_layer(kind, device=device, steps=50, batch=70, size=128))


def test_a_long_wide_scan_matches_float64(device):
    compare_scan(make_scan(device=device, steps=200, batch=33, size=300, directions=2))


def device_kernels(step):
    step(), step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == DeviceType.CUDA]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("layers", [1, 3])
def test_cudnn_launches_no_more_than_under_autocast(device, layers, train):
    """Neither side scales its gradients."""
    lstm, head = torch.nn.LSTM(64, 64, layers).to(device), torch.nn.Linear(64, 8).to(device)
    input = torch.randn(20, 8, 64, device=device)

    def loss(input):
        return head(lstm(input)[0]).float().square().sum()

    def launches(function):
        def step():
            result = function(input)
            if train:
                torch.autograd.grad(result, [*lstm.parameters(), *head.parameters()])

        with torch.set_grad_enabled(train):
            return device_kernels(step)

    ours = launches(torch.compile(loss, backend="fxcast", options={"scale_gradients": False}))
    assert 0 < len(ours) <= len(launches(torch.autocast(device)(loss))), ours


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_cudnn_is_named_just_where_torch_uses_it(device, dtype):
    module = torch.nn.GRU(7, 5).to(device, dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(torch.randn(3, 2, 7).to(device, dtype))
    is_used = any(event.name.endswith(("cudnn_rnn", "miopen_rnn")) for event in profile.events())
    assert takes("cudnn", make_layer("gru", dtype, device)) == is_used


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("route", cuda.ROUTES)
def test_kernels_run_on_the_device_of_their_operands(route):
    compare_on_route(route, make_layer("lstm", device="cuda:1"))
    compare_scan(make_scan(device="cuda:1"))


@pytest.mark.generates
@pytest.mark.parametrize("make", [loops.layer_norm_lstm, loops.selective_scan])
def test_a_cuda_graph_captures_a_generated_scan(device, make):
    workload = make(9, 3, 64, device)
    compiled = torch.compile(workload.model, backend="fxcast", options={"compiler": "eager"})
    assert_replay_sees_new_input(lambda: [compiled(*workload.inputs)], workload.inputs)
    assert "fxcast scan, generated Triton" in {row.kernel for row in fxcast.report().rows}


@pytest.mark.generates
def test_a_generated_scan_trains_under_inductors_cuda_graphs(device):
    model = loops.LayerNormLSTM(32).to(device)
    compiled = torch.compile(model, backend="fxcast", mode="reduce-overhead")
    for _ in range(4):
        input, parameters = torch.randn(9, 3, 32, device=device), list(model.parameters())
        expected = torch.autograd.grad(model(input).square().sum(), parameters)
        found = torch.autograd.grad(compiled(input).square().sum(), parameters)
        assert_close(found, expected, torch.float16)


@pytest.mark.generates
def test_a_generated_scan_reads_a_cpu_scalar_and_never_waits_for_the_device(device):
    def step(h, x, weight, decay):
        return ((decay * h @ weight + x).tanh(),)

    h, x, weight = (torch.randn(x, device=device) / 4 for x in [(3, 8), (5, 3, 8), (8, 8)])
    operands = [h.requires_grad_()], [x], [weight, torch.tensor(0.5)]
    key = bodies.register(step, *operands)
    bodies.assert_matches_float64(step, *operands, key=key)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scan.call(key, 5, *operands)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
