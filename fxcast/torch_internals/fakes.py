"""Fake tensors and symbolic sizes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

assume = torch._check
"""Tells a compiler a fact about sizes, which is checked when the graph runs."""


def size_hint(size: int | torch.SymInt) -> int:
    """A size as it was traced, with no guard on it. One that depends on data counts as 1."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def expression(number: Any) -> Any:
    """Of sympy, for a symbolic number. Anything else stays as it is."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return int(number.node.expr) if number.node.expr.is_Integer else number.node.expr


def substitute(expression: Any, sizes: dict[Any, int]) -> float | None:
    """The value of an `expression`, if `sizes` are enough to tell."""
    found = sympy.sympify(expression.xreplace({x: sympy.Integer(n) for x, n in sizes.items()}))
    if found.free_symbols:
        return None
    return bool(found) if found.is_Boolean else int(found) if found.is_Integer else float(found)


def guards_of(shapes: ShapeEnv, sizes: Sequence[Any]) -> str:
    """For `evaluate_guards_expression`. torch's own has no brackets, so an `or` hides the rest."""
    sources = [torch._dynamo.source.LocalSource(f"t{index}") for index in range(len(sizes))]
    guards = shapes.produce_guards(sizes, sources, ignore_static=False)
    return " and ".join(f"({guard})" for guard in guards)


def fake_mode_of(value: object) -> torch._subclasses.FakeTensorMode | None:
    return getattr(value, "fake_mode", None)


def moved_to(mode: torch._subclasses.FakeTensorMode, value: Any) -> Any:
    """`make_fx` of real tensors leaves each value in a mode of its own, and no op takes two."""
    return value if fake_mode_of(value) in (None, mode) else mode.from_tensor(value)


def outside_transforms(value: Any) -> Any:
    """A value traced under `torch.func` takes no ops outside it. This has its shape, and does."""
    inner, functorch = value, torch._C._functorch
    while isinstance(inner, torch.Tensor) and functorch.is_functorch_wrapped_tensor(inner):
        inner = functorch.get_unwrapped(inner)
    return value if inner is value else inner.new_empty(value.shape)


def fake_mode_is_active() -> bool:
    return torch._guards.active_fake_mode() is not None


def keeping_sizes_symbolic() -> contextlib.AbstractContextManager[object]:
    """As Dynamo runs ops: some of torch's C++ composites would fix each size that they read."""
    return torch._C._EnablePythonDispatcher()


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[object]:
    """The caller's hooks, such as those of a checkpoint, must not be given fake tensors."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


def new_fake_mode(shapes: ShapeEnv | None = None) -> torch._subclasses.FakeTensorMode:
    return torch._subclasses.FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True
    )


@contextlib.contextmanager
def static_shapes(examples: list[torch.Tensor]) -> Iterator[None]:
    """Fix the shapes of example inputs that Dynamo has not seen, which would count as dynamic."""
    mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None)
    real = [tensor for tensor in examples if not fake_mode_of(tensor)]
    # The mode remembers the fake of a tensor for as long as that fake is alive.
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in real] if mode else []
    yield
    fakes.clear()
