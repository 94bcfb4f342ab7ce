"""Check every kernel, forward and backward, against the reference in float64."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxcast.cells import CELLS, elman
from fxcast.cells.layer import Layer
from fxcast.kernels.cpu import native
from fxcast.kernels.reference.rnn import run_layer
from fxcast.kernels.reference.sru import Scan, run_scan
from fxcast.ops import dispatch, fallback, rnn_layer, rnn_stack, scan
from fxcast.ops.linear import linear
from fxcast.ops.routes import cuda as cuda_rnn
from fxcast.ops.scan.joint import Body
from fxcast.ops.scan.step import Settings
from fxcast.ops.sru_scan import sru_scan
from fxcast.runtime import loops
from fxcast.torch_internals import fakes

# Roundings to the dtype under test. Float32 gets more, because sums and exp then set the error.
TOLERANCES = {
    torch.float32: 1e-5,
    torch.float16: 8 * torch.finfo(torch.float16).eps,
    torch.bfloat16: 8 * torch.finfo(torch.bfloat16).eps,
}

_MOST_WORKERS = 12
_GPU_BYTES_A_WORKER = 2**30

# Odd, so that every kernel's last tile is partly filled.
_STEPS, _BATCH, _INPUT_SIZE, _HIDDEN_SIZE = 5, 3, 11, 37

Function = Callable[..., Sequence[Tensor]]


class Check(NamedTuple):
    """What a worker is asked to do."""

    op: str
    device: torch.device
    dtype: torch.dtype
    route: str = ""


class Case(NamedTuple):
    """`run` and `reference` are the same function of `operands`."""

    operands: Sequence[Tensor]
    run: Function
    reference: Function
    kernel: str


class Outcome(NamedTuple):
    """The errors are the worst of any result, relative to that result's largest value."""

    device: str
    op: str
    kernel: str
    dtype: torch.dtype
    forward_error: float
    backward_error: float
    tolerance: float
    causes: tuple[str, ...]
    """Why the kernel could not run, so that the errors are another route's."""

    @property
    def matches(self) -> bool:
        return self.forward_error <= self.tolerance and self.backward_error <= self.tolerance


def _random(device: torch.device, dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * scale).to(device, dtype)


def _as_cached(weight: Tensor, gates: int = 1) -> Tensor:
    format = native.weight_format(weight.dtype, gates=gates)
    return format.cut(weight, weight.dtype) if weight.is_cpu else weight


def _linear_case(device: torch.device, dtype: torch.dtype) -> Case:
    new = functools.partial(_random, device)
    rounded = new(dtype, _HIDDEN_SIZE, _INPUT_SIZE)
    return Case(
        [new(dtype, _BATCH, _INPUT_SIZE), rounded.float(), new(torch.float32, _HIDDEN_SIZE)],
        lambda *operands: [linear(*operands, _as_cached(rounded))],
        lambda *operands: [F.linear(*operands)],
        dispatch.describe("linear", device.type, dtype),
    )


def _sru_case(device: torch.device, dtype: torch.dtype) -> Case:
    new = functools.partial(_random, device)
    shape = _STEPS, _BATCH, 2, _HIDDEN_SIZE
    constants = new(torch.float32, 1), new(torch.float32, *shape[1:]), new(dtype, *shape[:2]) > 1

    def as_scan(*operands: Tensor) -> Scan:
        return Scan._make((*operands, *(x.to(operands[0].device) for x in constants), True))

    weight_c, bias = new(torch.float32, 2, 2, *shape[2:])
    return Case(
        [new(dtype, *shape, 3), new(dtype, *shape), weight_c, bias, new(torch.float32, *shape[1:])],
        lambda *operands: sru_scan(*as_scan(*operands), True, False)[:2],
        lambda *operands: run_scan(as_scan(*operands)),
        dispatch.describe("sru", device.type, dtype),
    )


def _step(hidden: Tensor, row: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden = F.layer_norm(hidden @ weight + row, weight.shape[1:]).tanh()
    return hidden, hidden.softmax(-1)


def _generated_case(device: torch.device, dtype: torch.dtype) -> Case:
    new, shape = functools.partial(_random, device, dtype), (_BATCH, _HIDDEN_SIZE)
    hidden, weight = new(*shape), new(_HIDDEN_SIZE, _HIDDEN_SIZE, scale=0.1)
    mode, plain = fakes.new_fake_mode(ShapeEnv()), functools.partial(loops.loop, _step)
    leaves: list[Tensor] = [mode.from_tensor(new(*shape).requires_grad_()) for _ in range(2)]
    body = Body(_step, [*leaves, mode.from_tensor(weight)], states=1, rows=1, outputs=leaves[:1])
    key = scan.register(body, plain, Settings(inductor=None))
    forward = scan.passes_of(key)[0]
    return Case(
        [hidden, new(_STEPS, *shape)],
        lambda hidden, rows: scan.call(key, _STEPS, [hidden], [rows], [weight]),
        lambda hidden, rows: plain(_STEPS, [hidden], [rows], [weight.cpu().double()]),
        ", because ".join(filter(None, (forward.describe(), forward.obstacle))),
    )


def _layer(op: str, device: torch.device, dtype: torch.dtype) -> Layer:
    kind, form = op.split()
    cell, new = CELLS[kind], functools.partial(_random, device)
    directions, gates = 2 if form == "packed" else 1, cell.gates * _HIDDEN_SIZE
    output_size = _HIDDEN_SIZE // 2 if form == "projected" else _HIDDEN_SIZE
    shapes = [(gates, _INPUT_SIZE), (gates, output_size)]
    shapes += [(output_size, _HIDDEN_SIZE)] if form == "projected" else []
    state_sizes = (output_size, _HIDDEN_SIZE) if cell.has_cell_state else (output_size,)
    batch_sizes = [_BATCH, _BATCH, 2, 1]
    rows = {"cell": (1, _BATCH), "packed": (sum(batch_sizes),)}.get(form, (_STEPS, _BATCH))
    biases = [new(torch.float32, gates) for _ in range(2 * directions)]
    if cell is elman.RELU:
        # Far from relu's kink, where one rounding would switch a whole gradient on or off.
        biases = [biases[0].sign() * 4] * len(biases)
    gain = 0.1 if cell is elman.RELU else 0.7
    return Layer(
        kind,
        new(torch.float32, *rows, _INPUT_SIZE),
        torch.tensor(batch_sizes) if form == "packed" else None,
        [new(torch.float32, directions, _BATCH, size) for size in state_sizes],
        [new(dtype, *shape, scale=gain / shape[1] ** 0.5) for shape in shapes * directions],
        biases,
    )


def _layer_case(layer: Layer) -> Case:
    rounded = list(map(_as_cached, layer.weights, layer.weight_gates()))
    is_on_cuda = rnn_stack.is_on_cuda(layer.input)
    op = rnn_stack if is_on_cuda else rnn_layer
    return Case(
        [tensor.float() for tensor in layer.tensors()],
        lambda *operands: op.run(layer.with_tensors(operands), rounded),
        lambda *operands: run_layer(layer.with_tensors(operands)),
        cuda_rnn.describe(layer) if is_on_cuda else dispatch.describe("rnn", "cpu", torch.float32),
    )


def _case(check: Check) -> Case:
    cases = {"linear": _linear_case, "sru": _sru_case, "scan": _generated_case}
    if check.op in cases:
        return cases[check.op](check.device, check.dtype)
    return _layer_case(_layer(*check[:3]))


def _worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [
        (tensor.detach().cpu() - exact.detach()).abs().max() / exact.detach().abs().max()
        for tensor, exact in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # Unlike Python's max, this keeps NaN.


def _errors(case: Case) -> tuple[float, float]:
    leaves = [tensor.detach().requires_grad_() for tensor in case.operands]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in case.operands]
    results, expected = case.run(*leaves), case.reference(*exact)
    inferred = case.run(*case.operands)
    grads = [_random(result.device, result.dtype, *result.shape) for result in results]
    gradients = torch.autograd.grad(results, leaves, grads)
    exact_gradients = torch.autograd.grad(expected, exact, [x.cpu().double() for x in grads])
    forward = _worst_error([*results, *inferred], [*expected, *expected])
    return forward, _worst_error(gradients, exact_gradients)


def _tolerance(check: Check) -> float:
    """cuDNN multiplies float32 in TF32 by default, which has the precision of float16."""
    in_tf32 = check.route == "cudnn" or (check.route and torch.backends.cuda.matmul.allow_tf32)
    return max(TOLERANCES[check.dtype], TOLERANCES[torch.float16] if in_tf32 else 0)


def run_check(check: Check) -> Outcome:
    torch.manual_seed(0)
    fallback.failures.clear()
    with cuda_rnn.force_route(check.route) if check.route else contextlib.nullcontext():
        case = _case(check)
        errors = _errors(case)
    causes = tuple(dict.fromkeys(failure.cause for failure in fallback.failures.values()))
    found = *errors, _tolerance(check), causes
    return Outcome(str(check.device), check.op, case.kernel, check.dtype, *found)


def checks_for(device: torch.device) -> Iterator[Check]:
    layers = [f"{kind} {form}" for kind in CELLS for form in ("cell", "padded", "packed")]
    layers += [f"{kind} projected" for kind, cell in CELLS.items() if cell.has_cell_state]
    if device.type in dispatch.DEVICES["scan"]:
        yield Check("scan", device, torch.float32)
    for dtype in TOLERANCES:
        if device.type in dispatch.DEVICES["linear"]:
            yield Check("linear", device, dtype)
        yield Check("sru", device, dtype)
        for op in layers:
            layer = _layer(op, device, dtype)
            if not rnn_stack.is_on_cuda(layer.input):
                yield Check(op, device, dtype)
                continue
            for route, option in cuda_rnn.ROUTES.items():
                if option.accepts(layer):
                    yield Check(op, device, dtype, route)


def workers_for(device: torch.device) -> int:
    """On a GPU nearly all the time goes into compiling kernels, which processes can share."""
    if device.type != "cuda":
        return 1
    fitting = torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_A_WORKER
    return max(1, min(os.cpu_count() or 1, fitting, _MOST_WORKERS))


def run_checks(checks: Sequence[Check], workers: int = 1) -> Iterator[Outcome]:
    if workers == 1:
        yield from map(run_check, checks)
        return
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(run_check, checks)
