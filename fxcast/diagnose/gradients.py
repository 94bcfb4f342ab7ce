"""Whether gradients survive half precision, with and without a loss scale."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxcast.diagnose import outputs
from fxcast.diagnose.backward import GradientProbes, GradientProblem
from fxcast.diagnose.probes import Readings
from fxcast.diagnose.statistics import relative
from fxcast.diagnose.tracing import Call, Tracer
from fxcast.policy import Policy

# GradScaler starts at 2**16, and moves down on overflow and up otherwise.
_FIRST_SCALE = 2.0**16
_SCALE_STEP = 16
_MOST_SCALES = 8


class Gradients(NamedTuple):
    error: float
    """Relative, over all gradients together, as the policy gives them with no loss scale."""
    underflow_share: float
    """Of the elements that are not zero in float32, the part that is zero in half."""
    scale: float
    scaled_error: float
    """The error with the loss multiplied by `scale`."""
    needs_scaler: bool
    worst: str
    """The tensor whose gradient adds most to `error`."""


def _loss(output: Any) -> Tensor:
    """The first scalar output or, without one, a mean of the outputs under random weights."""
    tensors = [x for x in outputs.compared(output) if x.requires_grad and not x.is_complex()]
    if not tensors:
        raise ValueError(
            "no output of the model requires grad, so there are no gradients to compare. "
            "Unfreeze the model and leave inference mode, or leave out gradients=True"
        )
    for tensor in tensors:
        if tensor.dim() == 0:
            return tensor
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in tensors]
    return torch.stack([(x * w).mean() for x, w in zip(tensors, weights, strict=True)]).sum()


def _leaves(loss: Tensor) -> list[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    seen: dict[Any, None] = {}
    while waiting:
        if (function := waiting.pop()) is not None and function not in seen:
            seen[function] = None
            waiting += [earlier for earlier, _ in function.next_functions]
    return [function.variable for function in seen if hasattr(function, "variable")] or [loss]


def _gradients(loss: Tensor, scale: float = 1.0) -> dict[Tensor, Tensor]:
    leaves = _leaves(loss)
    found = torch.autograd.grad(loss * scale, leaves, retain_graph=True, materialize_grads=True)
    return {leaf: x.to_dense() / scale for leaf, x in zip(leaves, found, strict=True)}


def _distances(actual: dict[Tensor, Tensor], expected: dict[Tensor, Tensor]) -> dict[Tensor, float]:
    return {
        leaf: _norm((actual[leaf] - x).where(x.isfinite(), 0))
        for leaf, x in expected.items()
        if leaf in actual
    }


def _norm(tensor: Tensor) -> float:
    norm = float(tensor.abs().cpu().double().norm())
    return math.inf if math.isnan(norm) else norm


def _error(actual: dict[Tensor, Tensor], expected: dict[Tensor, Tensor]) -> float:
    distances = _distances(actual, expected)
    norms = (_norm(expected[leaf].nan_to_num(0, 0, 0)) for leaf in distances)
    return relative(math.hypot(*distances.values()), math.hypot(*norms))


def _lost_share(actual: dict[Tensor, Tensor], expected: dict[Tensor, Tensor]) -> float:
    pairs = [(actual[leaf], x) for leaf, x in expected.items() if leaf in actual]
    lost = sum(int(((got == 0) & (want != 0)).sum()) for got, want in pairs)
    return lost / max(sum(int(want.count_nonzero()) for _, want in pairs), 1)


def _best_scale(loss: Tensor, expected: dict[Tensor, Tensor], enough: float) -> tuple[float, float]:
    """A scale such as GradScaler would settle on, and the error under it."""
    scale, errors = _FIRST_SCALE, dict[float, float]()
    while scale not in errors and len(errors) < _MOST_SCALES:
        error = errors[scale] = _error(_gradients(loss, scale), expected)
        if error <= enough:
            break
        scale = scale * _SCALE_STEP if math.isfinite(error) else scale / _SCALE_STEP
    return min(errors.items(), key=lambda item: item[1])


def _name(leaf: Tensor | None, model: Any) -> str:
    owner = getattr(model, "__self__", model)
    named = owner.named_parameters() if isinstance(owner, nn.Module) else ()
    unnamed = "" if leaf is None else f"a tensor of shape {list(leaf.shape)}"
    return next((name for name, parameter in named if parameter is leaf), unnamed)


def compare_gradients(tracer: Tracer, call: Call, policy: Policy, noticeable: float) -> Gradients:
    with torch.enable_grad():
        with tracer.running(call, outputs.plain_runner(policy, half=False)) as output:
            expected = _gradients(_loss(output))
        with tracer.running(call, outputs.plain_runner(policy)) as output:
            loss = _loss(output)
            actual = _gradients(loss)
            scale, scaled_error = _best_scale(loss, expected, noticeable)
            scaled_lost_share = _lost_share(_gradients(loss, scale), expected)
    distances, error = _distances(actual, expected), _error(actual, expected)
    lost_share = _lost_share(actual, expected)
    # A small gradient can vanish whole beside a large one, and hardly move the joint error.
    is_helped = (error > noticeable and scaled_error < error / 2) or (
        lost_share > noticeable
        and math.isfinite(scaled_error)
        and policy.dtype == torch.float16
        and (scaled_lost_share < lost_share or not policy.scale_gradients)
    )
    worst = _name(max(distances, key=distances.__getitem__, default=None), tracer.model)
    return Gradients(error, lost_share, scale, scaled_error, is_helped, worst)


def find_problem(tracer: Tracer, call: Call, policy: Policy) -> GradientProblem | None:
    probes, wide, narrow = GradientProbes(policy), Readings(), Readings()
    for readings, half in ((wide, False), (narrow, True)):
        runner = probes.runner(readings, half)
        with (
            torch.enable_grad(),
            contextlib.closing(probes),
            tracer.running(call, runner) as output,
        ):
            _gradients(_loss(output))
    return probes.first_problem(wide, narrow)
