"""What is to be exported, and which of its sizes must stay free."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from fxcast.diagnose.tracing import Call
from fxcast.errors import warn
from fxcast.torch_internals import exporting

_SHORT = 8
"""The checks of strides that a trace can do without refuse no size from here on."""
_TRIED_SIZES = (*range(1, 18), *(2**power + 1 for power in range(5, 21)))


class Free(NamedTuple):
    """A size that `dynamic_shapes` names."""

    leaf: int
    dimension: int | None
    """None for an argument that is an int."""
    name: str
    may_be_fixed: bool
    unchecked: Sequence[int] = ()
    """Sizes to try. torch checks the guards of a named `Dim`, and lets any narrow another."""

    def size_in(self, leaves: Sequence[Any]) -> Any:
        leaf = leaves[self.leaf]
        return leaf if self.dimension is None else leaf.shape[self.dimension]


class GuardError(ValueError):
    """A trace holds for only some of the sizes that `dynamic_shapes` allows."""


def is_fixed(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


def traced_arguments(program: ExportedProgram) -> list[Any]:
    inputs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    return [node.meta.get("val") for spec, node in inputs if spec.kind is InputKind.USER_INPUT]


def _free_sizes(leaves: list[Any], requested: Iterable[tuple[str, Any, Any]]) -> list[Free]:
    places, found = {id(leaf): place for place, leaf in enumerate(leaves)}, []
    for name, value, spec in requested:
        if isinstance(value, Tensor):
            entries: Any = spec.items() if isinstance(spec, dict) else enumerate(spec or ())
        else:
            entries = [(None, spec)]
        for dimension, dim in entries:
            if dim is None or isinstance(dim, int) or _is_like(dim, Dim.STATIC):
                continue
            if dimension is not None and not -value.dim() <= dimension < value.dim():
                raise ValueError(
                    f"dynamic_shapes names dimension {dimension} of {name}, which has {value.dim()}"
                )
            label = name if dimension is None else f"dimension {dimension} of {name}"
            is_auto = _is_like(dim, Dim.AUTO)
            unchecked = _sizes_within(dim) if is_auto or _is_like(dim, Dim.DYNAMIC) else ()
            found.append(Free(places[id(value)], dimension, label, is_auto, unchecked))
    return found


def _sizes_within(dim: Any) -> list[int]:
    return [size for size in _TRIED_SIZES if (dim.min or 0) <= size <= (dim.max or size)]


def _is_like(dim: Any, hint: Any) -> bool:
    return getattr(dim, "type", None) is hint.type


@dataclasses.dataclass
class Request:
    model: nn.Module
    call: Call
    dynamic_shapes: Any
    free: list[Free]

    @classmethod
    def of(cls, model: nn.Module, call: Call, dynamic_shapes: Any) -> "Request":
        """With examples of its own, so that none is shared, marked or written to."""
        from fxcast.torch_internals.frames import unwrapped

        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise TypeError(
                f"export takes a torch.nn.Module that is not scripted, got {model!r:.60}. Wrap a "
                "function in a module, and for an exported program give its .module()"
            )
        model = unwrapped(model)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            raise ValueError("the model has a lazy module that is not initialized. Call it first")
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # Such as a `ShapesCollection`.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *call)
        leaves, structure = exporting.flatten(tuple(call))
        with torch.inference_mode(False):
            leaves = [x.detach().contiguous().clone() if torch.is_tensor(x) else x for x in leaves]
        call = Call(*exporting.unflatten(leaves, structure))
        requested = exporting.requested_shapes(model, *call, dynamic_shapes)
        return cls(model, call, dynamic_shapes, _free_sizes(leaves, requested))

    @property
    def leaves(self) -> list[Any]:
        return exporting.leaves(tuple(self.call))

    @property
    def has_one(self) -> bool:
        """Whether the example is 1 where it must stay free. torch would fix such a size."""
        return any(x.size_in(self.leaves) == 1 and not x.may_be_fixed for x in self.free)

    def without_ones(self) -> "Request":
        """With the example repeated along each such size."""
        leaves, structure = exporting.flatten(tuple(self.call))
        for free in self.free:
            if free.size_in(leaves) == 1 and not free.may_be_fixed:
                leaf = leaves[free.leaf]
                is_int = free.dimension is None
                leaves[free.leaf] = 2 if is_int else torch.cat([leaf, leaf], free.dimension or 0)
        return dataclasses.replace(self, call=Call(*exporting.unflatten(leaves, structure)))

    def on_either_example(self, export: Callable[["Request"], ExportedProgram]) -> ExportedProgram:
        """A trace at a size of 1 often takes it for granted, as in the strides of a transpose."""
        if not self.has_one:
            return export(self)
        try:
            first = export(self)
        except GuardError as error:
            try:
                result = export(self.without_ones())
            except Exception:
                raise error from None  # It is about the user's own example.
        else:
            if (result := self._better(first, lambda: export(self.without_ones()))) is first:
                return first
        warn(
            "export repeated the example where a dynamic size is 1, to keep that size free. If the "
            "model has a branch for a size of 1, the program lacks it. Give an example in which "
            "each dynamic size is at least 2 to end this warning."
        )
        return result

    def attempt(self, trace: Callable[[bool], ExportedProgram]) -> ExportedProgram:
        """`trace` is told whether 1 is like any size. Either way has needless guards of its own."""
        if self.has_one:
            return trace(True)
        try:
            first = trace(False)
        except GuardError:
            first = None
        return self._better(first, lambda: trace(True)) if first else trace(True)

    def _better(
        self, first: ExportedProgram, again: Callable[[], ExportedProgram]
    ) -> ExportedProgram:
        """The program that refuses fewer short sizes."""
        if self._short_refusals(first):
            with contextlib.suppress(Exception):  # The first will do.
                return min(first, again(), key=self._short_refusals)
        return first

    def _refusals(self, program: ExportedProgram) -> Iterator[tuple[Free, list[int]]]:
        """The values of each free size that fail a guard."""
        if not any(free.unchecked for free in self.free):
            return
        traced = traced_arguments(program)
        sizes = [free.size_in(traced) for free in self.free]
        holds, equal = exporting.guards_on(sizes), dict[Any, list[Free]]()
        for free, size in zip(self.free, sizes, strict=True):
            if not is_fixed(size) and size.node.expr.is_Symbol:
                equal.setdefault(size.node.expr, []).append(free)
        for symbol, group in equal.items():
            tried = (n for n in _TRIED_SIZES if all(n in free.unchecked for free in group))
            # A guard may only relate it to other sizes, as a mask's length to that of its input.
            moved = [*([symbol, other] for other in equal), list(equal)]
            refused = [
                n for n in tried if not any(holds(exporting.sizes_at(sizes, x, n)) for x in moved)
            ]
            if refused:
                yield group[0], refused

    def _short_refusals(self, program: ExportedProgram) -> int:
        return sum(size < _SHORT for _, sizes in self._refusals(program) for size in sizes)

    def warn_of_refusals(self, program: ExportedProgram) -> None:
        for free, sizes in self._refusals(program):
            warn(
                f"The program does not hold for every size of {free.name}, such as "
                f"{', '.join(map(str, sizes[:3]))}. Its module() refuses those, but ONNX drops the "
                "check, and may give wrong results. A named Dim shows the guards, and a min or a "
                "max within them ends this warning."
            )

    def export(self, module: nn.Module, notes: Sequence[str] = ()) -> ExportedProgram:
        return self.attempt(functools.partial(self._export, module, notes))

    def _export(self, module: nn.Module, notes: Sequence[str], keeps_ones: bool) -> ExportedProgram:
        try:
            with exporting.ones_like_any_size(keeps_ones):
                return torch.export.export(
                    module, *self.call, dynamic_shapes=self.dynamic_shapes, strict=False
                )
        except Exception as error:
            if not exporting.is_about_constraints(error):
                raise
            guards = str(error).partition("\n\nThe error above")[0]
        advice = "Give the Dim a min or a max that the guards below allow, or change the model."
        if self.has_one:
            advice = "Give an example in which each dynamic size is at least 2."
        message = " ".join(["The model does not hold for all of dynamic_shapes.", *notes, advice])
        raise GuardError(f"{message}\n{guards}")

    def _fixed(self, traced: Sequence[Any], notes: Sequence[str]) -> Iterator[tuple[Free, str]]:
        for free in self.free:
            if is_fixed(free.size_in(traced)):
                size = free.size_in(self.leaves)
                why = " ".join(notes) or "The model needs that size, or reads it as a Python int."
                why = "Give an example in which it is at least 2." if size < 2 else why
                yield free, f"{free.name} cannot stay dynamic: it is fixed at {size}. {why}"

    def check_required(self, traced: Sequence[Any], notes: Sequence[str] = ()) -> None:
        """Raise if a size is fixed among the `traced` leaves, unless it is under `Dim.AUTO`."""
        for free, message in self._fixed(traced, notes):
            if not free.may_be_fixed:
                raise ValueError(f"{message} Or take it out of dynamic_shapes.")

    def check(self, program: ExportedProgram, notes: Sequence[str] = ()) -> None:
        """Also warn of the sizes that `Dim.AUTO` has let go."""
        traced = traced_arguments(program)
        self.check_required(traced, notes)
        if fixed := [message for _, message in self._fixed(traced, notes)]:
            warn("\n".join(fixed))
