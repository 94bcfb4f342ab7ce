"""The sizes that `dynamic_shapes` names, and what a trace has made of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from fxcast.torch_internals import exporting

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


def is_fixed(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


def traced_arguments(program: ExportedProgram) -> list[Any]:
    inputs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    return [node.meta.get("val") for spec, node in inputs if spec.kind is InputKind.USER_INPUT]


def free_sizes(leaves: list[Any], requested: Iterable[tuple[str, Any, Any]]) -> list[Free]:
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


def refusals(program: ExportedProgram, frees: Sequence[Free]) -> Iterator[tuple[Free, list[int]]]:
    """The values of each free size that fail a guard."""
    if not any(free.unchecked for free in frees):
        return
    traced = traced_arguments(program)
    sizes = [free.size_in(traced) for free in frees]
    holds, equal = exporting.guards_on(sizes), dict[Any, list[Free]]()
    for free, size in zip(frees, sizes, strict=True):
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
