"""The choice of route, and the cuDNN route on CPU tensors. None of this needs Triton."""

import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils.checkpoint import checkpoint

from fxcast.kernels.cuda import hardware
from fxcast.kernels.reference.rnn import run_layer
from fxcast.ops import library
from fxcast.ops.rnn_layer import rnn_layer
from fxcast.ops.routes import cuda, cudnn, stock
from fxcast.ops.routes.recording import Recording
from tests.kernels.cuda.cases import assert_close, make_layer, run_op, takes, trainable
from tests.kernels.cuda.stand_ins import use_cuda_code_on_the_cpu

T4 = hardware.Hardware(False, 64 * 1024)
RTX_4090 = hardware.Hardware(True, 99 * 1024)
H100 = hardware.Hardware(True, 227 * 1024)


@pytest.mark.parametrize(
    ("gpu", "has_cudnn", "kind", "options", "expected"),
    [
        (H100, True, "lstm", {}, "cuDNN"),
        (H100, True, "gru", {"dtype": torch.bfloat16, "batch_sizes": [2, 1]}, "cuDNN"),
        (H100, True, "lstm", {"projection": 2}, "cuDNN"),
        (H100, True, "lstm", {"steps": 1}, "Triton per-step"),
        (H100, True, "gru", {"steps": 65536}, "Triton on-chip"),
        (H100, False, "lstm", {"size": 128}, "Triton on-chip"),
        (H100, False, "lstm", {"size": 129}, "Triton per-step"),
        (H100, False, "lstm", {"projection": 2}, "Triton per-step"),
        (H100, False, "lstm", {"dtype": torch.float32}, "Triton per-step"),
        (RTX_4090, False, "lstm", {"size": 128}, "Triton per-step"),
        (RTX_4090, False, "rnn_tanh", {"size": 128}, "Triton on-chip"),
        (T4, True, "lstm", {}, "cuDNN"),
        (T4, False, "lstm", {"dtype": torch.bfloat16}, "Triton per-step"),
    ],
)
def test_route_follows_shape_and_hardware(monkeypatch, gpu, has_cudnn, kind, options, expected):
    monkeypatch.setattr(hardware, "of", lambda device: gpu)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)
    assert cuda.describe(make_layer(kind, **options)) == expected


@pytest.mark.parametrize("recorded", [None, "CudnnRnnBackward0", "MiopenRnnBackward0"])
def test_cudnn_is_named_only_if_torch_hands_the_layer_to_it(monkeypatch, recorded):
    """On a CPU torch loops over the steps, as on a GPU whose cuDNN has no bfloat16."""
    monkeypatch.setattr(hardware, "is_present", lambda device: True)
    monkeypatch.setattr(hardware, "of", lambda device: H100)
    monkeypatch.setattr(cudnn, "_runs", cudnn._runs.__wrapped__)
    if recorded:
        output = SimpleNamespace(grad_fn=SimpleNamespace(name=lambda: recorded))
        monkeypatch.setattr(torch, "rnn_tanh", lambda *args: (output, None))
    layer = make_layer("lstm", torch.bfloat16)
    with FakeTensorMode(), torch.inference_mode():
        assert cuda.describe(layer) == ("cuDNN" if recorded else "Triton on-chip")


def test_a_forced_route_takes_only_the_layers_that_it_accepts():
    with cuda.force_route("on_chip"):
        assert takes("on_chip", make_layer("gru"))
        assert takes("cudnn", make_layer("gru", size=200))
    assert takes("cudnn", make_layer("gru"))


def test_an_unknown_route_names_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'on_chip'"), cuda.force_route("onchip"):
        pass


@pytest.mark.parametrize("route", cuda.ROUTES)
@pytest.mark.parametrize("steps", [1, 3])
def test_symbolic_sizes_get_no_guards(route, steps):
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)

    def symbolic(tensor):
        context = StatelessSymbolicContext([DimDynamic.DYNAMIC] * tensor.dim())
        return mode.from_tensor(tensor, symbolic_context=context)

    layer = make_layer("lstm", steps=steps)
    fake = layer.with_tensors([symbolic(tensor) for tensor in layer.tensors()])
    with mode, cuda.force_route(route):
        cuda.describe(fake)
    assert not shapes.guards


def test_tracing_does_not_import_triton():
    # Fake tensors would not do here, because torch itself imports Triton with them.
    program = """
import sys
sys.modules["triton"] = None
from fxcast.kernels.cuda import sru
from fxcast.ops.routes import cuda as rnn
from tests.kernels.cuda.cases import make_layer
for steps in (1, 3):
    layer = make_layer("lstm", device="meta", steps=steps)
    rnn.describe(layer), rnn.describe(), sru.describe()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class TestCudnnRoute:
    @pytest.fixture(autouse=True)
    def recordings(self, monkeypatch):
        """A weak reference into each graph that is recorded."""
        use_cuda_code_on_the_cpu(monkeypatch)
        self.layer, self.recorded = make_layer("lstm", directions=2), []
        self.leaves = trainable(self.layer)

        def record(*args):
            recording = Recording(*args)
            self.recorded.append(weakref.ref(recording._leaves[0]))
            return recording

        monkeypatch.setattr(stock, "Recording", record)
        gc.disable()
        yield
        gc.enable()

    def loss(self):
        return run_op(self.leaves, self.layer.weights)[0].sum()

    def check_gradients(self, loss, **options):
        exact = trainable(self.layer)
        expected = torch.autograd.grad(run_layer(exact)[0].sum(), exact.tensors())
        found = torch.autograd.grad(loss, self.leaves.tensors(), **options)
        assert_close(found, expected, torch.float16)

    def test_one_graph_serves_every_backward_and_dies_with_the_last(self):
        loss = self.loss()
        self.check_gradients(loss, retain_graph=True)
        assert self.recorded[0]() is not None
        self.check_gradients(loss)
        assert [graph() for graph in self.recorded] == [None]

    def test_graph_dies_with_a_loss_that_is_dropped(self):
        self.loss()
        assert [graph() for graph in self.recorded] == [None]

    def test_inference_records_nothing(self):
        with torch.inference_mode():
            found = run_op(self.layer, self.layer.weights)
        assert_close(found, run_layer(self.layer), torch.float16)
        assert not self.recorded

    def test_offloading_frees_the_graph_and_backward_recomputes_it(self):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            loss = self.loss()
        assert self.recorded[0]() is None
        self.check_gradients(loss)
        assert len(self.recorded) == 2

    def test_checkpointing_runs_forward_only_twice(self):
        self.check_gradients(checkpoint(self.loss, use_reentrant=False))
        assert len(self.recorded) == 2

    def test_no_graph_outlives_a_call_inside_inductors_cuda_graphs(self, monkeypatch):
        monkeypatch.setattr(
            "fxcast.torch_internals.inductor.in_inductor_cuda_graph", lambda device: True
        )
        loss = self.loss()
        assert not self.recorded
        self.check_gradients(loss)

    def test_a_captured_backward_reads_no_graph_from_outside(self, monkeypatch):
        loss = self.loss()
        monkeypatch.setattr(
            "fxcast.torch_internals.inductor.in_inductor_cuda_graph", lambda device: True
        )
        self.check_gradients(loss)
        assert [graph() for graph in self.recorded] == [None, None]

    @pytest.mark.parametrize(
        "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
    )
    def test_compiled_backward_finds_the_graph(self, compiler):
        def loss(layer, rounded):
            return torch.ops.fxcast.rnn_stack(*layer, rounded, False)[0]

        output = torch.compile(loss, backend=compiler)(self.leaves, self.layer.weights)
        self.check_gradients(output.sum())
        assert [graph() for graph in self.recorded] == [None]

    def test_a_stored_graph_may_still_call_the_op_for_one_layer(self):
        output = rnn_layer(*self.leaves[:6], self.layer.weights, False)[0]
        assert_close([output], run_layer(self.layer)[:1], torch.float16)
        self.check_gradients(output.sum())

    @pytest.mark.parametrize("batch_sizes", [None, [2, 1]])
    def test_the_ops_pass_torchs_checks(self, batch_sizes):
        layer = make_layer("lstm", layers=2, batch_sizes=batch_sizes, state_dtype=torch.float16)
        op = torch.ops.fxcast.packed_rnn_stack if batch_sizes else torch.ops.fxcast.rnn_stack
        checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(op, (*trainable(layer), layer.weights, False), test_utils=checks)

    def test_a_stack_has_first_and_second_derivatives(self):
        doubles = dict.fromkeys(("dtype", "input_dtype", "state_dtype"), torch.float64)
        layer = make_layer("gru", size=2, steps=2, batch=1, layers=2, **doubles)

        def run(*tensors):
            stack = layer.with_tensors(tensors)
            return tuple(run_op(stack, [weight.detach() for weight in stack.weights]))

        leaves = [tensor.requires_grad_() for tensor in layer.tensors()]
        assert torch.autograd.gradcheck(run, leaves, fast_mode=True)
        assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)

    @pytest.mark.parametrize("bias", [True, False])
    def test_torch_gets_half_parameters_in_one_buffer(self, monkeypatch, bias):
        def lstm(input, state, parameters, *rest, original=torch.lstm):
            seen.extend(parameters)
            return original(input, state, parameters, *rest)

        seen, layer = [], make_layer("lstm", directions=2, projection=2, bias=bias, strided=True)
        monkeypatch.setattr(torch, "lstm", lstm)
        run_op(layer, layer.weights)
        assert len(seen) == len(layer.weights) + len(layer.biases)
        assert len({parameter.untyped_storage() for parameter in seen}) == 1
        assert all(x.dtype == torch.float16 and x.is_contiguous() for x in seen)


def test_every_other_op_that_takes_lengths_is_kept_out_of_cuda_graphs():
    takes_lengths = {
        op
        for op in library.primitives
        if {"batch_sizes", "lengths"} & {argument.name for argument in op._schema.arguments}
    }
    safe = {op._opname for op in takes_lengths if torch.Tag.cudagraph_unsafe not in op.tags}
    assert safe == {"rnn_stack", "rnn_stack_backward"} and len(takes_lengths) == 8


def test_the_op_that_a_cuda_graph_may_hold_refuses_lengths():
    layer = make_layer("gru", batch_sizes=[2, 1])
    with pytest.raises(RuntimeError, match="packed_rnn_stack"):
        torch.ops.fxcast.rnn_stack(*layer, layer.weights, False)


@pytest.mark.filterwarnings("ignore:.*([Aa]nomaly|Error detected)")
def test_a_nan_that_anomaly_mode_finds_is_not_the_routes_fault(device):
    layer = make_layer("gru", device=device)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="returned nan"):
        output = run_op(trainable(layer), layer.weights)[0]
        output.backward(torch.full_like(output, torch.nan))
