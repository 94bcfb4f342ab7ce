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


class Free(NamedTuple):
    """A size that `dynamic_shapes` names."""

    leaf: int
    dimension: int | None
    """None for an argument that is an int."""
    name: str
    may_be_fixed: bool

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
            found.append(Free(places[id(value)], dimension, label, _is_like(dim, Dim.AUTO)))
    return found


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

    def attempt(self, trace: Callable[[bool], ExportedProgram]) -> ExportedProgram:
        """`trace` is told whether 1 is like any size. Either way has needless guards of its own."""
        if not self.has_one:
            with contextlib.suppress(GuardError):
                return trace(False)
        return trace(True)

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
