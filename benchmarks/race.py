"""One workload under fxcast and its peers: check that they agree, then time them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn

import fxcast
from benchmarks import contenders, machine
from benchmarks.timing import Effort, interleave
from benchmarks.workloads import Workload
from fxcast.ops import fallback
from fxcast.ops.routes import tuning
from fxcast.ops.routes.cuda import ROUTES, force_route
from fxcast.policy import auto, names

_WEIGHT_DECAY = 0.9999
BFLOAT16_TOLERANCE = 0.08


def disagreement(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative RMS error among the tensors, or NaN."""

    def rms(tensor: Tensor) -> Tensor:
        return tensor.float().square().mean().sqrt()

    pairs = zip(actual, expected, strict=True)
    errors = torch.stack([rms(found.reshape(wanted.shape) - wanted) for found, wanted in pairs])
    scales = torch.stack([rms(wanted) for wanted in expected])
    # Some gradients, such as that of attention's key bias, are zero but for rounding.
    return float((errors / scales.clamp(min=scales.max() / 100)).max())


def _first(outputs: Any) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


class _Task:
    """The call that is timed, and what happens between two of them."""

    def __init__(self, workload: Workload, train: bool) -> None:
        self.workload, self.train = workload, train
        self.weights = list(workload.model.train(train).parameters())
        self.inputs = [input for input in workload.inputs if isinstance(input, Tensor)]
        self.leaves = [x for x in (*self.weights, *self.inputs) if train and x.requires_grad]
        self.copies: dict[contenders.Forward, list[Tensor]] = {}
        """The leaves of each contender that has weights of its own."""
        self._changing = list(self.weights) if train else []
        self.reset()
        with torch.no_grad():
            self.grad_output = torch.randn_like(_first(workload.model(*workload.inputs)))

    def enter(self, forward: contenders.Forward) -> None:
        if isinstance(forward, contenders.HalfModel) and self.train:
            self.copies[forward] = [*forward.model.parameters(), *self.inputs]
            self._changing += forward.model.parameters()

    def reset(self) -> None:
        self.workload.rewind()
        for leaf in itertools.chain(self.leaves, *self.copies.values()):
            leaf.grad = None

    def prepare(self) -> None:
        self.reset()
        with torch.no_grad():
            for weight in self._changing:
                weight.mul_(_WEIGHT_DECAY)

    def step(self, forward: contenders.Forward) -> Tensor:
        if self.train and isinstance(forward, contenders.Jax):
            return forward.train(self.inputs, self.grad_output)
        output = _first(forward(*self.workload.inputs))
        if self.train:
            output.backward(self.grad_output)
        return output

    def results(self, forward: contenders.Forward) -> list[Tensor]:
        self.reset()
        output = self.step(forward).detach()
        leaves = self.copies.get(forward, self.leaves)
        return [output, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    def floor(self, roofline: machine.Roofline) -> float:
        weights = sum(weight.nbytes for weight in self.weights)
        inputs, output = sum(input.nbytes for input in self.inputs), self.grad_output.nbytes
        if not self.train:
            return roofline.floor(self.workload.flops, weights // 2 + inputs + output)
        traffic = 2 * (weights + output + self.workload.saved_bytes) + 3 * inputs
        return roofline.floor(3 * self.workload.flops, traffic)


@dataclass(frozen=True)
class Race:
    """A row whose figure is the fastest peer's time, or with no peers the floor, over fxcast's."""

    name: str
    build: Callable[[str], Workload]
    train: bool
    peers: tuple[str, ...]
    must: float | None = None
    aim: float | None = None
    dtype: torch.dtype | str = torch.float16
    tolerance: float = 1e-2
    route: str = ""
    """A CUDA route to force, or "tuned" for the one that wins fxcast's own timing."""
    in_bfloat16: tuple[str, ...] = ()
    """Less accurate peers, which are timed too but count for neither the figure nor the targets."""
    is_stored_in_half: bool = False

    def measure(self, device: str, effort: Effort) -> dict[str, Any]:
        if device == "cpu" and self.dtype != torch.float16:
            machine.require_bfloat16()
        with contextlib.ExitStack() as stack:
            for remembered in (fallback.failures, fallback.detours, tuning.winners):
                stack.callback(remembered.clear)
            if self.route == "tuned":
                stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = True
            elif self.route:
                stack.enter_context(force_route(self.route))
            result = self._measure(device, effort)
            if self.route in ROUTES and result["kernels"] != [
                f"fxcast {ROUTES[self.route].route.name}"
            ]:
                raise RuntimeError(f"this row ran on {result['kernels']}, not on {self.route}")
            return result | ({"failed": True} if fallback.failures else {})

    def _measure(self, device: str, effort: Effort) -> dict[str, Any]:
        dtype = auto.settled(fxcast.Policy(self.dtype), [torch.empty(0, device=device)]).dtype
        roofline = machine.roofline(device, dtype, effort)
        task = _Task(self.build(device), self.train)
        model, setup = task.workload.model, contenders.Setup(device, self.dtype, effort.compiler)
        forwards, absent = {"fxcast": contenders.fxcast(model, setup)}, {}
        if self.is_stored_in_half:
            forwards["fxcast"] = contenders.StoredInHalf(model, setup, task.workload.inputs)
        for peer in (*self.peers, *self.in_bfloat16):
            try:
                forwards[peer] = contenders.PEERS[peer](model, setup)
            except contenders.ABSENT as error:
                absent[peer] = f"{peer} is absent: {error}"
        notes = [absent.pop(peer) for peer in self.peers if peer in absent]
        if self.peers and len(notes) == len(self.peers):
            raise ImportError("; ".join(notes))

        with torch.set_grad_enabled(self.train):
            errors = self._check(task, forwards)
            steps = {name: functools.partial(task.step, run) for name, run in forwards.items()}
            timings = interleave(steps, task.prepare, device, effort)

        report = fxcast.report()
        if not report.graphs:
            raise RuntimeError("Dynamo never called fxcast, so the model ran in eager mode")
        floor = task.floor(roofline)
        rivals = {name: timing.median for name, timing in timings.items() if name != "fxcast"}
        fastest = min(rivals.keys() & self.peers, key=rivals.__getitem__, default=None)
        return {
            "contenders": {x: {**timings[x]._asdict(), "error": errors[x]} for x in forwards},
            "peer": fastest,
            "ratio": (rivals[fastest] if fastest else floor) / timings["fxcast"].median,
            "must": self.must,
            "aim": self.aim,
            "dtype": names.of_dtype(dtype),
            "floor": floor,
            "roofline": roofline._asdict(),
            "kernels": sorted({row.kernel for row in report.rows if row.family}),
            "unraced": list(absent.values()),
            "in_bfloat16": min(rivals.keys() - self.peers, key=rivals.__getitem__, default=None),
            "notes": notes + [note for note in report.notes if "fell back" in note],
        }

    def _check(self, task: _Task, forwards: dict[str, contenders.Forward]) -> dict[str, float]:
        expected = task.results(task.workload.reference or task.workload.model)
        errors = {}
        for name, forward in forwards.items():
            task.enter(forward)
            task.results(forward)  # Compiles, and fills the caches that the timed calls will use.
            errors[name] = disagreement(task.results(forward), expected)
            tolerance = max(self.tolerance, BFLOAT16_TOLERANCE * (name in self.in_bfloat16))
            if not errors[name] <= tolerance:
                raise RuntimeError(
                    f"{name} disagrees with the reference: a relative error of "
                    f"{errors[name]:.1e}, where {tolerance:.0e} is allowed"
                )
        return errors
