"""Check every kernel, forward and backward, against the reference in float64."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.kernels import dispatch
from fxcast.kernels.cuda import rnn as cuda_rnn
from fxcast.kernels.linear import linear
from fxcast.kernels.panels import pack
from fxcast.kernels.reference.rnn import GATES, Layer, run_layer
from fxcast.kernels.reference.sru import Scan, run_scan
from fxcast.kernels.rnn import rnn_layer
from fxcast.kernels.sru import sru_scan

# Roundings to the dtype under test. Float32 gets more, because sums and exp then set the error.
TOLERANCES = {
    torch.float32: 1e-5,
    torch.float16: 8 * torch.finfo(torch.float16).eps,
    torch.bfloat16: 8 * torch.finfo(torch.bfloat16).eps,
}

# Odd, so that every kernel's last tile is partly filled.
_STEPS, _BATCH, _INPUT_SIZE, _HIDDEN_SIZE = 5, 3, 11, 37

Function = Callable[..., Sequence[Tensor]]


class Case(NamedTuple):
    """`run` and `reference` are the same function of `operands`."""

    operands: Sequence[Tensor]
    run: Function
    reference: Function
    describe: Callable[[], str]


class Outcome(NamedTuple):
    """The errors are the worst of any result, relative to that result's largest value."""

    device: str
    op: str
    kernel: str
    dtype: torch.dtype
    forward_error: float
    backward_error: float

    @property
    def matches(self) -> bool:
        tolerance = TOLERANCES[self.dtype]
        return self.forward_error <= tolerance and self.backward_error <= tolerance


def _random(device: torch.device, dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * scale).to(device, dtype)


def _as_cached(weight: Tensor, gates: int = 1) -> Tensor:
    return pack(weight, weight.dtype, 0, gates) if weight.is_cpu else weight


def _linear_case(device: torch.device, dtype: torch.dtype) -> Case:
    new = functools.partial(_random, device)
    rounded = new(dtype, _HIDDEN_SIZE, _INPUT_SIZE)
    return Case(
        [new(dtype, _BATCH, _INPUT_SIZE), rounded.float(), new(torch.float32, _HIDDEN_SIZE)],
        lambda *operands: [linear(*operands, _as_cached(rounded))],
        lambda *operands: [F.linear(*operands)],
        lambda: dispatch.describe("linear", device.type, dtype),
    )


def _sru_case(device: torch.device, dtype: torch.dtype) -> Case:
    new = functools.partial(_random, device)
    shape = _STEPS, _BATCH, 2, _HIDDEN_SIZE
    constants = new(torch.float32, 1), new(torch.float32, *shape[1:]), new(dtype, *shape[:2]) > 1

    def scan(*operands: Tensor) -> Scan:
        return Scan._make((*operands, *(x.to(operands[0].device) for x in constants), True))

    weight_c, bias = new(torch.float32, 2, 2, *shape[2:])
    return Case(
        [new(dtype, *shape, 3), new(dtype, *shape), weight_c, bias, new(torch.float32, *shape[1:])],
        lambda *operands: sru_scan(*scan(*operands), True, False)[:2],
        lambda *operands: run_scan(scan(*operands)),
        lambda: dispatch.describe("sru", device.type, dtype),
    )


def _layer(kind: str, device: torch.device, dtype: torch.dtype, form: str) -> Layer:
    new = functools.partial(_random, device)
    directions, gates = 2 if form == "packed" else 1, GATES[kind] * _HIDDEN_SIZE
    output_size = _HIDDEN_SIZE // 2 if form == "projected" else _HIDDEN_SIZE
    shapes = [(gates, _INPUT_SIZE), (gates, output_size)]
    shapes += [(output_size, _HIDDEN_SIZE)] if form == "projected" else []
    state_sizes = (output_size, _HIDDEN_SIZE) if kind == "lstm" else (output_size,)
    batch_sizes = [_BATCH, _BATCH, 2, 1]
    rows = {"cell": (1, _BATCH), "packed": (sum(batch_sizes),)}.get(form, (_STEPS, _BATCH))
    biases = [new(torch.float32, gates) for _ in range(2 * directions)]
    if kind == "rnn_relu":
        # Far from relu's kink, where one rounding would switch a whole gradient on or off.
        biases = [biases[0].sign() * 4] * len(biases)
    gain = 0.1 if kind == "rnn_relu" else 0.7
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
    return Case(
        [tensor.float() for tensor in layer.tensors()],
        lambda *operands: rnn_layer(*layer.with_tensors(operands), rounded, False)[:-1],
        lambda *operands: run_layer(layer.with_tensors(operands)),
        lambda: dispatch.describe("rnn", layer.input.device.type, layer.input.dtype, layer),
    )


def _worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [
        (tensor.detach().cpu() - exact.detach()).abs().max() / exact.detach().abs().max()
        for tensor, exact in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # Unlike Python's max, this keeps NaN.


def _check(op: str, dtype: torch.dtype, case: Case) -> Outcome:
    leaves = [tensor.detach().requires_grad_() for tensor in case.operands]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in case.operands]
    results, expected = case.run(*leaves), case.reference(*exact)
    inferred = case.run(*case.operands)
    grads = [_random(result.device, result.dtype, *result.shape) for result in results]
    gradients = torch.autograd.grad(results, leaves, grads)
    exact_gradients = torch.autograd.grad(expected, exact, [x.cpu().double() for x in grads])
    return Outcome(
        str(leaves[0].device),
        op,
        case.describe(),
        dtype,
        _worst_error([*results, *inferred], [*expected, *expected]),
        _worst_error(gradients, exact_gradients),
    )


def _check_routes(op: str, layer: Layer) -> Iterator[Outcome]:
    dtype, device = layer.weights[0].dtype, layer.input.device.type
    if dispatch.implementation("rnn", device) is not cuda_rnn:
        yield _check(op, dtype, _layer_case(layer))
        return
    for route, accepts in cuda_rnn.ROUTES.items():
        if accepts(layer):
            with cuda_rnn.force_route(route), _without_tf32():
                outcome = _check(op, dtype, _layer_case(layer))
            yield outcome


def _without_tf32() -> contextlib.AbstractContextManager[Any]:
    return torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False)


def check_device(device: torch.device) -> Iterator[Outcome]:
    torch.manual_seed(0)
    forms = [(kind, form) for kind in GATES for form in ("cell", "padded", "packed")]
    for dtype in TOLERANCES:
        if device.type in dispatch.DEVICES["linear"]:
            yield _check("linear", dtype, _linear_case(device, dtype))
        yield _check("sru", dtype, _sru_case(device, dtype))
        for kind, form in (*forms, ("lstm", "projected")):
            yield from _check_routes(f"{kind} {form}", _layer(kind, device, dtype, form))
