"""The scan's backward is its traced derivative. Any other derivative is that of the plain loop."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from fxcast.ops import library
from fxcast.ops.scan.op import Call, call
from fxcast.ops.scan.registry import entry_of
from fxcast.ops.scan.step import Step
from fxcast.torch_internals import dispatcher, fakes, regions


def plain_loop(*args: Any) -> list[Tensor]:
    given = Call.of(args)
    if (plain := entry_of(given.key).plain) is None:
        raise RuntimeError("scan: this step is part of a derivative, and has none of its own")
    return list(plain(*given[1:]))


def _scan(step: Step, *operands: Any) -> list[Tensor]:
    with dispatcher.below_autograd():
        return call(step.key, *operands)


class _Draws:
    """The state of the generators before a scan, from which it can draw the same again."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._cpu = torch.get_rng_state()
        self._devices, self._states = get_device_states(*tensors)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._cpu)
            if self._devices:
                set_device_states(self._devices, self._states)
            yield


def _savable(tensor: Tensor) -> Tensor:
    """Autograd refuses an inference tensor, which the user's own ops may have had no need of."""
    return tensor.clone() if tensor.is_inference() else tensor


def _save(ctx: Any, values: Sequence[Any]) -> None:
    ctx.save_for_backward(*(_savable(x) if isinstance(x, Tensor) else None for x in values))
    ctx.sizes = [None if isinstance(x, Tensor) else x for x in values]


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.sizes, strict=True)
    return [size if tensor is None else tensor for tensor, size in pairs]


class _Arguments(torch.autograd.Function):
    """Holds them for a second derivative. A compiler, which has none, drops them.

    Saved by the scan itself, a later write to one of them would fail its first derivative too.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _save(ctx, arguments)
        ctx.set_materialize_grads(False)
        return next(x for x in arguments if getattr(x, "requires_grad", False)).new_empty(0)

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, grad: None) -> tuple[None, ...]:
        return (None,) * len(ctx.sizes)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: str, length: int, holder: Tensor, *arguments: Any
    ) -> tuple[Tensor, ...]:
        entry = entry_of(key)
        assert entry.derivative is not None
        is_real = not fakes.fake_mode_is_active()
        ctx.draws = _Draws(arguments) if entry.step.draws and is_real else None
        results, saved = entry.derivative.run_forward(_scan, length, arguments)
        _save(ctx, saved)
        ctx.entry, ctx.length, ctx.holder = entry, length, holder.grad_fn
        constant = (x for i, x in enumerate(results) if i not in entry.derivative.differentiable)
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    @regions.untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if library.needs_reference(grads):
            return None, None, None, *_differentiable_gradients(ctx, _saved(ctx.holder), grads)
        derivative, needs = ctx.entry.derivative, ctx.needs_input_grad[3:]
        found = derivative.run_backward(_scan, ctx.length, _saved(ctx), library.resolved(grads))
        return None, None, None, *(found.get(i) if need else None for i, need in enumerate(needs))


def _differentiable_gradients(
    ctx: Any, arguments: Sequence[Any], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    sizes = arguments[len(tensors) :]

    def plain(*given: Tensor) -> Sequence[Tensor]:
        return ctx.entry.plain(ctx.length, *ctx.entry.step.grouped([*given, *sizes]))

    with ctx.draws.again() if ctx.draws else contextlib.nullcontext():
        return [*library.differentiable_gradients(plain, tensors, grads), *[None] * len(sizes)]


def record(*args: Any) -> list[Tensor]:
    given = Call.of(args)
    entry, arguments = entry_of(given.key), given.arguments
    wanted = (i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False))
    if not entry.wanted.issuperset(wanted):
        return plain_loop(*args)
    if entry.derivative is not None:
        holder = _Arguments.apply(*arguments)
        return list(_Scan.apply(given.key, given.length, holder, *arguments))
    with dispatcher.below_autograd():
        return call(*given)
