"""What a model returns, and how far two runs of it are apart."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxcast.diagnose.statistics import relative
from fxcast.diagnose.strict_recurrence import round_activations
from fxcast.diagnose.tracing import Call, Runner, Traced, Tracer
from fxcast.errors import summary
from fxcast.policy import Policy
from fxcast.torch_internals import fx_graphs, subclasses

# A value of this size that rounding did not change is a mask, and would drown the error.
_SMALLEST_MASK = 1e4
# A longer list comes from `tolist`. Taken singly, its numbers near zero would have large errors.
_MOST_METRICS = 8


def _listed_floats(output: Any) -> list[float]:
    """All the numbers in nested lists of floats. Of anything else, none."""
    if type(output) is not list:
        return []
    parts = [[x] if type(x) is float else _listed_floats(x) for x in output]
    return [number for part in parts for number in part] if all(parts) else []


def tensors_of(output: Any, objects: int = 0) -> Iterator[Tensor]:
    """The tensors in nested containers, and in plain objects to a depth of `objects`."""
    items: Any = ()
    if isinstance(output, Tensor):
        yield from output.unbind() if output.is_nested else [output]
    elif isinstance(output, int | float):
        yield torch.tensor(output, dtype=torch.float64 if isinstance(output, float) else None)
    elif isinstance(output, np.ndarray | np.generic) and output.dtype.kind in "biufc":
        yield torch.from_numpy(np.array(output, output.dtype.newbyteorder("=")))
    elif len(numbers := _listed_floats(output)) > _MOST_METRICS:
        yield torch.tensor(numbers, dtype=torch.float64)
    elif isinstance(output, Mapping):
        items = output.values()
    elif isinstance(output, tuple | list):
        items = output
    elif dataclasses.is_dataclass(output):
        items = [getattr(output, field.name) for field in dataclasses.fields(output)]
    elif objects:
        items, objects = getattr(output, "__dict__", {}).values(), objects - 1
    for item in items:
        yield from tensors_of(item, objects)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_void(tensor: Tensor) -> bool:
    dense = tensor.to_dense()
    return bool(dense.isnan().any() and not dense.isfinite().any())


def compared(output: Any) -> list[Tensor]:
    return list(tensors_of(output, objects=1)) or list(tensors_of(output, objects=2))


def tensor_error(actual: Tensor, expected: Tensor) -> float:
    """Relative, in the L2 norm. For integers, the share that differs."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = (x.to_dense().cpu() for x in (actual, expected))
    if not _is_inexact(expected):
        return int((actual != expected).sum()) / max(expected.numel(), 1)
    if _is_void(expected):
        return math.inf
    counts = expected.isfinite() & ((expected.abs() < _SMALLEST_MASK) | (actual != expected))
    wide = torch.promote_types(expected.dtype, torch.float64)
    actual, expected = (x.where(counts, 0).to(wide) for x in (actual, expected))
    distance = float((actual - expected).norm())
    return relative(distance, float(expected.norm())) if math.isfinite(distance) else math.inf


class Attempt(NamedTuple):
    """The errors of a run's worst outputs. None if it has no output of that kind."""

    floating: float | None
    integer: float | None = None
    failure: str = ""

    def error(self, integer_weight: float = 1.0) -> float:
        """The weight applies beside a floating output."""
        if self.floating is None:
            return self.integer or 0.0
        return max(self.floating, integer_weight * (self.integer or 0.0))


def _errors(actual: list[Tensor], expected: list[Tensor]) -> Attempt:
    if len(actual) != len(expected):
        return Attempt(math.inf)
    pairs = list(zip(actual, expected, strict=True))
    inexact = [pair for pair in pairs if _is_inexact(pair[1])]
    if any(x.numel() > 1 for _, x in inexact):
        # The loss of a batch with no label is NaN, and its logits still show the error.
        inexact = [pair for pair in inexact if pair[1].numel() > 1 or not _is_void(pair[1])]
    floating = (tensor_error(*pair) for pair in inexact)
    integer = (tensor_error(*pair) for pair in pairs if not _is_inexact(pair[1]))
    return Attempt(max(floating, default=None), max(integer, default=None))


def plain_runner(policy: Policy, half: bool = True, is_strict: bool = False) -> Runner:
    """Runs each graph as `compiler="eager"` would; if it `is_strict`, as that would on a GPU."""
    policy, modules = dataclasses.replace(policy, weight_cache="off"), {}

    def run(graph: Traced, inputs: Sequence[Any]) -> Any:
        if graph not in modules:
            modules[graph] = graph.rewrite(inputs, policy, half)
            if is_strict:
                round_activations(modules[graph])
        # Calling the module would print a traceback for each failure that `attempt` expects.
        return fx_graphs.call_quietly(modules[graph], *inputs)

    return run


class Subject:
    """A model whose outputs are wanted. It runs without autograd, which would hold activations."""

    def __init__(self, tracer: Tracer, needs_grad: bool = False) -> None:
        self.tracer, self._needs_grad = tracer, needs_grad

    def _run(self, call: Call, runner: Runner) -> list[Tensor]:
        with torch.set_grad_enabled(self._needs_grad), self.tracer.running(call, runner) as output:
            return [subclasses.whole(tensor.detach()).clone() for tensor in compared(output)]

    def expected(self, call: Call, runner: Runner) -> list[Tensor]:
        """The outputs of a run in float32, which has to succeed."""
        try:
            outputs = self._run(call, runner)
        except RuntimeError as failure:
            if self._needs_grad or "require grad" not in str(failure):
                raise
            self._needs_grad = True  # The model takes a gradient in its forward.
            outputs = self._run(call, runner)
        if not outputs:
            raise ValueError("the model returns no tensor or number, so its error is unknown")
        return outputs

    def attempt(self, call: Call, runner: Runner, expected: list[Tensor]) -> Attempt:
        """The error of a run in half, and what it raised: NaN can make a solver or a check fail."""
        try:
            return _errors(self._run(call, runner), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            return Attempt(math.inf, failure=summary(failure))
