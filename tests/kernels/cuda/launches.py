"""Count what a call would launch on a GPU, in eager code and in the code that Inductor writes."""

import contextlib
import re
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxcast.formats import flat

aten = torch.ops.aten

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_BOOKKEEPING = {*_ALLOCATIONS, "empty_permuted", "_unsafe_view", "device", "set_"}
_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def _through_cudnn(kind):
    """`torch.lstm` or its kin as a CUDA build runs them, for input that is not packed."""

    def run(input, state, parameters, has_biases, layers, dropout, train, bidirectional, first):
        hidden, cell = state if kind == "lstm" else (state, None)
        each = len(parameters) // hidden.shape[0]
        *results, _, _ = torch._cudnn_rnn(
            *(input, parameters, each, None, hidden, cell, _MODES[kind], hidden.shape[2], 0),
            *(layers, first, dropout, train, bidirectional, [], None),
        )
        return tuple(results[: 2 + (kind == "lstm")])

    return run


def _cudnn_forward(input, weights, each, flat, hidden, cell, *options):
    assert all(x.is_contiguous() and x.dtype == input.dtype for x in (input, hidden, *weights))
    output = input.new_empty(*input.shape[:2], hidden.shape[2] * (1 + options[7]))
    state = [input.new_empty(0 if x is None else x.shape) for x in (hidden, cell)]
    return output, *state, input.new_empty(9, dtype=torch.uint8), input.new_empty(9)


def _cudnn_backward(input, weights, each, flat, hidden, cell, *rest):
    grads = [None if x is None else torch.empty_like(x) for x in (input, hidden, cell)]
    return *grads, [torch.empty_like(weight) for weight in weights]


_CUDNN = {"_cudnn_rnn": _cudnn_forward, "_cudnn_rnn_backward": _cudnn_backward}


def _layout_on_the_cpu(kind, dtype, device, read=flat._read_layout, **options):
    with _disable_current_modes():
        return read(kind, dtype, torch.device("cpu"), **options)


class Launches(TorchDispatchMode):
    """The name of each op that would run on the device, those inside fxcast's ops included.

    Neither cuDNN nor Triton computes anything here, so the results mean nothing.
    """

    def __init__(self, monkeypatch):
        from fxcast.kernels.cuda import on_chip, per_step, scan

        super().__init__()
        self.names = []
        monkeypatch.setattr(torch.cuda, "device_of", contextlib.nullcontext)
        monkeypatch.setattr(flat, "_read_layout", _layout_on_the_cpu)
        for kind in _MODES:
            monkeypatch.setattr(torch, kind, _through_cudnn(kind))
        for name in ("cell_forward", "cell_backward"):
            monkeypatch.setattr(per_step, name, _Kernel(name, self))
        for name in ("sequence_forward", "sequence_backward"):
            monkeypatch.setattr(on_chip, name, _Kernel(name, self))
        monkeypatch.setattr(scan._Kernel, "_compile", lambda kernel: None)
        monkeypatch.setattr(scan._Kernel, "_launcher", lambda *_: _Kernel("scan", self)[1])

    def take(self):
        names, self.names = self.names, []
        return names

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func._opname, kwargs or {}
        if func.namespace == "fxcast":
            with self:
                return func._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
        if not func.is_view and name not in _BOOKKEEPING:
            self.names.append(name)
        return _CUDNN.get(name, func)(*args, **kwargs)


class _Kernel:
    def __init__(self, name, launches):
        self.name, self.launches = name, launches

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.launches.names.append(self.name)


_H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)
_CALL = re.compile(
    r"(triton)_\w+\.run\(|extern_kernels\.(mm|addmm)|= torch\.ops\.\w+\.(\w+)\.\w+\("
    r"|= prechecked\.(\w+)_cuda\("
)


def generate_without_running(monkeypatch):
    """Have Inductor write its code for an H100 and stop. Yields the list that gets each graph."""
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config, graph, ir, output_code, scheduler

    from tests.kernels.cuda.compiler import Driver

    def generate(lowering):
        source = lowering.codegen()[0].value
        found = _CALL.findall(source[source.index("def call(") :])
        tensors = {name: x for name, x in lowering.graph_inputs.items() if isinstance(x, ir.IRNode)}
        aligned = [
            tensors[name].get_dtype() for name in tensors.keys() - lowering.unaligned_buffers
        ]
        launches = list(map("".join, found))
        graphs.append(SimpleNamespace(launches=launches, aligned=aligned, source=source))
        lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "", None, []
        return SimpleNamespace(call=lambda args: lowering.orig_gm.forward(*args), runner=None)

    graphs = []
    if not torch.cuda.is_available():
        monkeypatch.setattr(triton.runtime.driver, "_active", Driver(90))
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            monkeypatch.setattr(owner, "get_device_properties", lambda *device: _H100)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
        monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(graph.GraphLowering, "compile_to_module", generate)
    for name in ("cudagraph_post_compile", "cudagraph_partition_post_compile"):
        monkeypatch.setattr(output_code, name, lambda *args, **kwargs: None)
    # Folding constants would compute on the device.
    with config.patch(joint_graph_constant_folding=False, force_disable_caches=True):
        yield graphs
