"""Keep Inductor from storing a float32 gradient on a GPU only because it is measured first.

The scale reads a gradient twice, for its peak and for its cast. Inductor stores a value with two
readers by the count of its operands and ops, however small those operands are. For the logits of a
language model, that copy would be the largest tensor of the whole step.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxcast.torch_internals import fakes, patches
from fxcast.torch_internals.inductor import compiles_for_fxcast

aten = torch.ops.aten

_HEURISTICS = [
    f"torch._inductor.ir:StorageBox.{name}"
    for name in ("should_realize_on_reuse", "has_exceeded_max_reads")
]
_MOST_BYTES_READ = 1.5
"""For each byte of the gradient. Up to there, three readers move less by computing it again."""


def _is_measured(node: Node) -> bool:
    magnitudes = (x for x in node.users if x.target is aten.abs.default)
    return any(peak.target is aten.amax.default for x in magnitudes for peak in x.users)


def _is_around_a_scale(node: Node) -> bool:
    """A measured gradient, or its product with the scale."""
    factors = node.all_input_nodes if node.target is aten.mul.Tensor else []
    return any(map(_is_measured, (node, *factors)))


def _is_cheaper_to_compute(box: Any) -> bool:
    from torch._inductor import ir, virtualized

    if not (compiles_for_fxcast() and isinstance(box.data, ir.Pointwise)):
        return False
    node = virtualized.V.graph.current_node
    if box.get_device().type != "cuda" or node is None or not _is_around_a_scale(node):
        return False
    gradient = node.meta["val"]
    own = fakes.size_hint(gradient.numel()) * gradient.element_size()
    return sum(read.numbytes_hint() for read in box.data.get_reads()) <= _MOST_BYTES_READ * own


def _stores(heuristic: Callable[..., bool], box: Any, *args: Any, **kwargs: Any) -> bool:
    return heuristic(box, *args, **kwargs) and not _is_cheaper_to_compute(box)


def _apply(undo: contextlib.ExitStack) -> None:
    for path in _HEURISTICS:
        patches.wrap(undo, path, _stores)


PATCH = patches.Patch(
    "Inductor: compute a measured gradient twice",
    "a float16 backward on a GPU can take much more memory",
    _apply,
    [*_HEURISTICS, "torch._inductor.dependencies:MemoryDep.numbytes_hint"],
)
