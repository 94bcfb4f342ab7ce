"""Keep Inductor from mixing up the old and new values of `state.data = h`.

Left alone, it may read the state's old values after the assignment. And it may compute `h` right
into its place in a `stack` or a `cat`, and hand that buffer on to the next result of its size.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxcast.torch_internals import patches
from fxcast.torch_internals.lowering import lower_for_fxcast

aten = torch.ops.aten

ASSIGNMENTS = [aten.set_.source_Tensor]
if hasattr(aten, "shallow_copy_data_"):  # What torch 2.15 traces instead.
    ASSIGNMENTS.append(aten.shallow_copy_data_.default)


def base_of(node: Any) -> Node:
    """What a node of a functional graph is a view of, or else the node."""
    maker = node.args[0] if node.target is operator.getitem else node
    return base_of(maker.args[0]) if getattr(maker.target, "is_view", False) else node


def _finish_reading(graph: Any, assignment: Node) -> None:
    """Inductor has no name for the old memory, so a later assignment of it gets a copy."""
    from torch._inductor import lowering

    for later in assignment.graph.nodes:
        if later > assignment and later.target in ASSIGNMENTS:
            if base_of(source := later.args[1]) is assignment.args[0]:
                graph.env[source] = lowering.clone(graph.env[source])
                graph.env[source].realize()


def _lower(assign: Callable[..., Any], tensor: Any, source: Any) -> Any:
    from torch._inductor import ir, lowering, virtualized

    graph = virtualized.V.graph
    _finish_reading(graph, graph.current_node)
    graph.mark_buffer_mutated(tensor.get_name())
    source = ir.TensorBox(ir.ExternKernel.realize_input(source))  # torch 2.11 takes no lazy view.
    buffer = graph.try_get_buffer(source.get_name())
    is_part = isinstance(getattr(buffer, "layout", None), ir.NonOwningLayout)
    return assign(tensor, lowering.clone(source) if is_part else source)


def _apply(undo: contextlib.ExitStack) -> None:
    for op in ASSIGNMENTS:
        lower_for_fxcast(undo, op, _lower)


PATCH = patches.Patch(
    "Inductor: assign a tensor's data in order",
    "compiled code that assigns to a tensor's data may mix up old and new values",
    _apply,
    [
        "torch._inductor.graph:GraphLowering.mark_buffer_mutated",
        "torch._inductor.graph:GraphLowering.try_get_buffer",
        "torch._inductor.ir:NonOwningLayout",
        "torch._inductor.lowering:clone",
    ],
)
