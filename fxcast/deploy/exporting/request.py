"""What is to be exported, and the attempts at a trace that keeps its sizes free."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxcast.deploy.exporting.sizes import Free, free_sizes, is_fixed, refusals, traced_arguments
from fxcast.diagnose.tracing import Call, check_arguments
from fxcast.errors import warn
from fxcast.reporting.records import restore_records
from fxcast.torch_internals import exporting

_SHORT = 8
"""The checks of strides that a trace can do without refuse no size from here on."""


class GuardError(ValueError):
    """A trace holds for only some of the sizes that `dynamic_shapes` allows."""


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
        check_arguments(model, call)
        restore_records(model)
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # Such as a `ShapesCollection`.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *call)
        if not isinstance(dynamic_shapes or (), dict | tuple | list):
            raise TypeError(
                f"dynamic_shapes has an entry for each argument, got {dynamic_shapes!r}. For a "
                "free first size of one argument, give ({0: torch.export.Dim.DYNAMIC},)"
            )
        leaves, structure = exporting.flatten(tuple(call))
        with torch.inference_mode(False):
            leaves = [x.detach().contiguous().clone() if torch.is_tensor(x) else x for x in leaves]
        call = Call(*exporting.unflatten(leaves, structure))
        requested = exporting.requested_shapes(model, *call, dynamic_shapes)
        return cls(model, call, dynamic_shapes, free_sizes(leaves, requested))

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

    def _short_refusals(self, program: ExportedProgram) -> int:
        return sum(size < _SHORT for _, sizes in refusals(program, self.free) for size in sizes)

    def warn_of_refusals(self, program: ExportedProgram) -> None:
        for free, sizes in refusals(program, self.free):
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
            with exporting.ones_like_any_size(keeps_ones), exporting.modes_closed_on_error():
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
