"""Compile the kernels through the ops' own launches, and read the machine code."""

import functools

import pytest
import torch
import torch.nn.functional as F
import triton

from fxcast.cells import CELLS
from fxcast.kernels.cuda import hardware
from fxcast.kernels.cuda import scan as cuda_scan
from fxcast.kernels.reference.sru import DIFFERENTIABLE
from fxcast.kernels.scan import pointwise
from fxcast.kernels.scan.program import Access, Apply, Buffer, Nest, Program, Role, Stage, Store
from fxcast.ops import scan
from fxcast.ops.routes import cuda
from fxcast.ops.sru_scan import sru_scan
from tests.kernels.cuda.cases import (
    leaves_of,
    make_layer,
    make_scan,
    run_op,
    takes,
    trainable,
)
from tests.kernels.cuda.compiler import SHARED_MEMORY, TENSOR_CORES, Driver
from tests.kernels.cuda.stand_ins import use_cuda_code_on_the_cpu
from tests.kernels.scan import bodies
from tests.marks import slow

PACKED = {"batch_sizes": [3, 2], "directions": 2}
BFLOAT16 = {"dtype": torch.bfloat16}
EVERY_SRU_OPTION = dict.fromkeys(["step_weights", "scale", "dropout", "padding", "tanh"], True)


def cases(quick, sweep):
    return quick + [slow(*case) for case in sweep if case not in quick]


@pytest.fixture
def launched(monkeypatch, architecture):
    use_cuda_code_on_the_cpu(monkeypatch)
    gpu = hardware.Hardware(architecture >= 80, SHARED_MEMORY[architecture])
    monkeypatch.setattr(hardware, "of", lambda device: gpu)
    driver = Driver(architecture)
    triton.runtime.driver.set_active(driver)
    return driver.launched


def backward(results):
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])


def launch_layer(route, layer, train=True):
    with cuda.force_route(route):
        assert takes(route, layer)
        if train:
            backward(run_op(trainable(layer), layer.weights))
        else:
            run_op(layer, layer.weights)


def assert_fits(launched, architecture, names):
    assert {binary.name for binary in launched} == set(names)
    for binary in launched:
        assert binary.spilled_bytes == 0, binary.name
        assert binary.shared_memory <= SHARED_MEMORY[architecture], binary.name


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    cases(
        [(100, "gru", {"steps": 1, "size": 1})],
        [
            (75, "lstm", {"projection": 3, **PACKED}),
            *((architecture, "lstm", {"size": 256}) for architecture in (75, 80, 90, 100)),
            (75, "gru", {"bias": False, **BFLOAT16}),
            (80, "rnn_tanh", {"dtype": torch.float32}),
            (90, "rnn_relu", {"state_dtype": torch.float16}),
        ],
    ),
    ids=str,
)
def test_cell_kernels_do_not_spill(launched, architecture, kind, options):
    launch_layer("per_step", make_layer(kind, **options))
    assert_fits(launched, architecture, ["cell_forward", "cell_backward"])


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    cases(
        [(90, "lstm", {"size": 128}), (80, "gru", {"size": 100, **PACKED, **BFLOAT16})],
        [
            *((architecture, "lstm", {"size": 128}) for architecture in (80, 100)),
            *((architecture, "lstm", {"size": 127, **PACKED}) for architecture in (80, 90, 100)),
            *((architecture, "gru", {"size": 128, **BFLOAT16}) for architecture in (90, 100)),
            (86, "lstm", {"size": 64, **BFLOAT16}),
            (86, "rnn_tanh", {"size": 128, **PACKED}),
            (90, "rnn_relu", {"size": 1, "batch": 1, "bias": False}),
            (100, "gru", {"size": 20, "state_dtype": torch.float16}),
        ],
    ),
    ids=str,
)
def test_on_chip_kernels_fit_and_use_tensor_cores(launched, architecture, kind, options):
    layer = make_layer(kind, **options)
    launch_layer("on_chip", layer)
    assert_fits(launched, architecture, ["sequence_forward", "sequence_backward"])
    for binary in launched:
        assert any(x.opcode.startswith(TENSOR_CORES) for x in binary.loop()), binary.name
        assert binary.shared_memory <= cuda.shared_memory_on_chip(layer), binary.name
        # A packed layer also loads where two steps start and end, which it needs at once.
        allowed = 0 if layer.batch_sizes is None else 4
        assert len(binary.stalled_loads(TENSOR_CORES)) <= allowed < len(binary.loads())


@pytest.mark.parametrize(
    ("architecture", "options"),
    cases(
        [(80, {"size": 64})],
        [
            *((architecture, {"size": 64}) for architecture in (75, 90, 100)),
            (75, {"size": 1, "batch": 1, "steps": 1, "skip": None, **BFLOAT16}),
            (90, {"size": 23, "directions": 2, "strided": True, **EVERY_SRU_OPTION}),
            (100, {"size": 64, "skip": "gate", "dtype": torch.float32, **EVERY_SRU_OPTION}),
        ],
    ),
    ids=str,
)
def test_sru_kernels_load_ahead_and_do_not_spill(launched, architecture, options):
    scan = make_scan(**options)
    operands = *leaves_of(scan[:DIFFERENTIABLE]), *scan[DIFFERENTIABLE:]
    backward(sru_scan(*operands, True, False)[:2])
    assert_fits(launched, architecture, ["scan_forward", "scan_backward"])
    for binary in launched:
        # The assembler may move a few values to their next registers early.
        assert len(binary.stalled_loads("STG")) < len(binary.loads()) / 4, binary.name


@pytest.mark.parametrize("architecture", [slow(90)])
def test_kernels_compile_for_inference(launched, architecture):
    for route in ("on_chip", "per_step"):
        for kind in CELLS:
            launch_layer(route, make_layer(kind, size=128), train=False)
    sru_scan(*make_scan(), False, False)
    assert_fits(launched, architecture, ["sequence_forward", "cell_forward", "scan_forward"])


@pytest.mark.parametrize("architecture", [90])
def test_other_lengths_and_batches_compile_nothing_new(launched, architecture):
    for steps, batch in [(2, 1), (16, 16), (3, 17)]:
        launch_layer("on_chip", make_layer("lstm", size=128, steps=steps, batch=batch))
    assert len({id(binary) for binary in launched}) == 2


def gated(hidden, gate, candidate):
    hidden = gate * hidden + candidate
    return hidden, hidden


def normed(hidden, cell, input, weight, scale):
    gates = input + F.layer_norm(hidden @ weight, scale.shape, scale)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def selective(state, x, b, a):
    state = (x[..., None] * a).exp() * state + b[:, None]
    return state, (state * b[:, None]).sum(-1)


def launch_scan(step, *shapes, key=None, dtype=torch.float32, **options):
    groups = [[torch.ones(x, dtype=dtype, requires_grad=True) for x in group] for group in shapes]
    key = key or bodies.register(step, *groups, **options)
    bodies.with_gradients(functools.partial(scan.call, key), *groups)
    return key


@pytest.mark.generates
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    cases([(90, torch.float16)], [(75, torch.bfloat16)]),
    ids=str,
)
def test_a_scan_with_no_product_is_one_kernel_that_loads_ahead(launched, architecture, dtype):
    key = None
    for steps, batch in [(2, 3), (1, 16), (17, 5)]:
        shapes = [(batch, 24)], [(steps, batch, 24)] * 2, []
        key = launch_scan(gated, *shapes, key=key, dtype=dtype, is_dynamic=True)
    assert len(launched) == 6 and len({id(binary) for binary in launched}) == 2
    assert_fits(launched, architecture, ["scan"])
    for binary in launched:
        assert len(binary.stalled_loads("STG")) < len(binary.loads()) / 4
        # The state stays in registers, and each product is rounded before it is added.
        assert not any(x.opcode.startswith(("BAR", "FFMA")) for x in binary.loop())


@pytest.mark.generates
@pytest.mark.parametrize(
    ("architecture", "step", "shapes"),
    cases(
        [(90, normed, ([(2, 512)] * 2, [(3, 2, 2048)], [(512, 2048), (2048,)]))],
        [
            (80, normed, ([(2, 650)] * 2, [(3, 2, 2600)], [(650, 2600), (2600,)])),
            (100, selective, ([(2, 64, 16)], [(3, 2, 64), (3, 2, 16)], [(64, 16)])),
        ],
    ),
    ids=lambda x: getattr(x, "__name__", None),
)
def test_generated_kernels_do_not_spill(launched, architecture, step, shapes):
    launch_scan(step, *shapes)
    assert_fits(launched, architecture, ["scan"])


@pytest.mark.generates
@pytest.mark.parametrize("architecture", [slow(90)])
def test_every_op_of_a_step_compiles(launched, architecture):
    x = Access(Buffer(0, Role.STATE, 5), 0, (1,))
    outputs = [Buffer(1 + i, Role.STATE, 5) for i in range(len(pointwise.OPS))]
    stores = [
        Store(Access(output, 0, (1,)), Apply(op, (x, 0.5, x)))
        for op, output in zip(pointwise.OPS, outputs, strict=True)
    ]
    nests = Nest((5,), tuple(stores)), Nest((5,), (Store(x, Apply("neg", (x,))),))
    program = Program((x.buffer, *outputs), (Stage(nests, ()),))
    cuda_scan.build(program)([torch.ones(1, 2, 1, 5) for _ in program.buffers], [], 3, False)
    assert [binary.name for binary in launched] == ["scan"]
