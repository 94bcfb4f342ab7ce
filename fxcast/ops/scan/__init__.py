"""`fxcast::scan`: a step that runs once for each row, in one op that no compiler unrolls.

    scan(step, length, states, rows, constants, sizes) -> [*last_states, *stacked_outputs]

`step` is a key from `register`. It is a digest of all that the step and its backward compute, so
a compiler may cache a graph that holds it. `random_scan` is the same op for a step that draws.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.ops import library
from fxcast.ops.scan import graphs, joint
from fxcast.ops.scan.derivative import Derivative, forward_effects
from fxcast.ops.scan.joint import Body
from fxcast.ops.scan.step import InductorOptions, Step, digest
from fxcast.torch_internals import dispatcher, fakes

Plain = Callable[[int, Sequence[Tensor], Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]
"""The loop in plain torch, from its length, states, rows and constants."""


@dataclasses.dataclass(frozen=True)
class _Entry:
    step: Step
    plain: Plain | None = None
    derivative: Derivative | None = None
    wanted: frozenset[int] = frozenset()
    """The arguments whose gradients the derivative was traced for."""


_entries: dict[str, _Entry] = {}


def register(body: Body, plain: Plain, options: InductorOptions | None) -> str:
    """Trace a step and its backward, and give the key by which the op finds them."""
    traced = joint.trace(body)
    forward = graphs.extract(
        traced.module, traced.arguments, traced.results, forward_effects(traced)
    )
    step, derivative = Step(forward, body.states, body.rows, options), None
    if traced.tangents:
        derivative = Derivative(traced, body.states, body.rows, options)
        for part in (derivative.forward, derivative.backward):
            _entries.setdefault(part.key, _Entry(part))
    wanted = [
        i
        for i, x in enumerate(traced.arguments)
        if i in traced.gradients or getattr(body.arguments[i], "requires_grad", False)
    ]
    key = digest(step.key, derivative and derivative.key, wanted)
    _entries.setdefault(key, _Entry(step, plain, derivative, frozenset(wanted)))
    return key


def _entry(key: str) -> _Entry:
    if key not in _entries:
        raise RuntimeError(
            f"scan: no step has the key {key!r}. A graph that holds a scan runs only in a process "
            "in which fxcast's backend has compiled its loop"
        )
    return _entries[key]


def _check(key: str, length: int, states: Any, rows: Any, constants: Any, sizes: Any) -> None:
    layouts, given = _entry(key).step.layouts, [*states, *rows, *constants, *sizes]
    expected = [layout.dtype for layout in layouts]
    if (dtypes := [getattr(x, "dtype", None) for x in given]) != expected:
        raise RuntimeError(f"scan: the step takes {expected}, got {dtypes}")
    fakes.assume(length >= 1, lambda: f"scan: length must be at least 1, got {length}")
    for tensor in rows:
        fakes.assume(tensor.shape[0] == length, lambda: f"scan: each of rows must have {length}")


def _run(device: str, key: str, length: int, states: Any, rows: Any, *constants: Any) -> Any:
    tensors, sizes, *_ = constants
    return _entry(key).step.scan(device, length, states, rows, [*tensors, *sizes])


def _fake(key: str, length: int, states: Any, rows: Any, *constants: Any) -> Any:
    tensors, sizes, *_ = constants
    return _entry(key).step.allocate(length, states, rows, [*tensors, *sizes])


def _reference(key: str, length: int, states: Any, rows: Any, *constants: Any) -> Any:
    (tensors, sizes, *_), plain = constants, _entry(key).plain
    if plain is None:
        raise RuntimeError("scan: this step is part of a derivative, and has none of its own")
    return list(plain(length, states, rows, [*tensors, *sizes]))


_PARAMETERS = (
    "str step, SymInt length, Tensor[] states, Tensor[] rows, Tensor[] constants, SymInt[] sizes"
)
scan = library.primitive(f"scan({_PARAMETERS}) -> Tensor[]", _run, _fake, _check)
random_scan = library.primitive(
    f"random_scan({_PARAMETERS}, Tensor token) -> Tensor[]",
    _run,
    _fake,
    lambda *args: _check(*args[:-1]),
    draws=True,
)


def call(
    key: str,
    length: int,
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
) -> list[Tensor]:
    """The op that suits a step. Tensors come first among the constants."""
    tensors = [x for x in constants if isinstance(x, Tensor)]
    args = key, length, list(states), list(rows), tensors, list(constants[len(tensors) :])
    if not _entry(key).step.draws:
        return scan(*args)
    # AOTAutograd merges equal calls of any op that is not torch's, but never two of `empty`.
    return random_scan(*args, torch.empty(0, device=[*states, *rows, *tensors][0].device))


def _call_step(step: Step, *operands: Any) -> list[Tensor]:
    with dispatcher.below_autograd():
        return call(step.key, *operands)


class _Draws:
    """The state of the generators before a scan, from which it can draw the same again."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._cpu = torch.get_rng_state()
        self._devices, self._states = torch.utils.checkpoint.get_device_states(*tensors)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._cpu)
            if self._devices:
                torch.utils.checkpoint.set_device_states(self._devices, self._states)
            yield


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, length: int, counts: tuple[int, int], *arguments: Any) -> Any:
        entry = _entry(key)
        assert entry.derivative is not None
        is_real = not fakes.fake_mode_is_active()
        ctx.draws = _Draws(arguments) if entry.step.draws and is_real else None
        results, saved = entry.derivative.run_forward(_call_step, length, arguments)
        # The arguments serve a second derivative. A compiler, which has none, drops them.
        held = [*saved, *arguments]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in held))
        ctx.sizes = [None if isinstance(x, Tensor) else x for x in held]
        ctx.entry, ctx.length, ctx.counts, ctx.saved_count = entry, length, counts, len(saved)
        constant = (x for i, x in enumerate(results) if i not in entry.derivative.differentiable)
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.sizes, strict=True)
        held = [size if tensor is None else tensor for tensor, size in pairs]
        saved, arguments = held[: ctx.saved_count], held[ctx.saved_count :]
        if torch.is_grad_enabled():
            return None, None, None, *_differentiable_gradients(ctx, arguments, grads)
        found = ctx.entry.derivative.run_backward(
            _call_step, ctx.length, saved, library.resolved(grads)
        )
        needs = ctx.needs_input_grad[3:]
        return None, None, None, *(found.get(i) if need else None for i, need in enumerate(needs))


def _differentiable_gradients(
    ctx: Any, arguments: Sequence[Any], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    (states, rows), sizes = ctx.counts, arguments[len(tensors) :]

    def plain(*given: Tensor) -> Sequence[Tensor]:
        constants = [*given[states + rows :], *sizes]
        return ctx.entry.plain(ctx.length, given[:states], given[states : states + rows], constants)

    with ctx.draws.again() if ctx.draws else contextlib.nullcontext():
        return [*library.differentiable_gradients(plain, tensors, grads), *[None] * len(sizes)]


def _record(key: str, length: int, states: Any, rows: Any, *constants: Any) -> list[Tensor]:
    entry, arguments = _entry(key), [*states, *rows, *constants[0], *constants[1]]
    wanted = {i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)}
    if not wanted <= entry.wanted:
        return _reference(key, length, states, rows, *constants)
    if entry.derivative is None:
        with dispatcher.below_autograd():
            return call(key, length, states, rows, arguments[len(states) + len(rows) :])
    return list(_Scan.apply(key, length, (len(states), len(rows)), *arguments))


library.differentiate(scan, _record, _reference)
library.differentiate(random_scan, _record, _reference)
