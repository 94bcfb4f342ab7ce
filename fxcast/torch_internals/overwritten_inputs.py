"""Keep the old values of a graph's input where they are read after the graph has overwritten it.

Inductor takes every value for lasting. Before torch 2.15 it drops the first copy of
`previous.copy_(h); h.copy_(new)`, and both get the new value. And after
`y = x / scale.clone(); scale.mul_(0.9)` it may save `scale` itself for backward.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fxcast.torch_internals import patches
from fxcast.torch_internals.assigned_data import ASSIGNMENTS, base_of
from fxcast.torch_internals.inductor import compiles_for_fxcast

aten = torch.ops.aten
_WRITES = (aten.copy_.default, *ASSIGNMENTS)


def _call(graph: Graph, op: Any, args: Any, kwargs: Any) -> Node:
    node = graph.call_function(op, args, kwargs)
    args, kwargs = map_arg((args, kwargs), lambda x: x.meta["val"])
    with detect_fake_mode(args):  # type: ignore[union-attr]
        node.meta["val"] = op(*args, **kwargs)
    return node


def _keeps_strides_in_a_copy(node: Node) -> bool:
    value = node.meta["val"]
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and str(torch.empty_like(value).stride()) == str(value.stride())


def _written_afterwards(graph: Graph) -> set[Node]:
    """The graph returns the new values of these inputs, and AOTAutograd writes them."""
    roles = graph.output_node().meta.get("desc") or ()
    written = [role.mutated_input for role in roles if hasattr(role, "mutated_input")]
    return {x for x in graph.find_nodes(op="placeholder") if x.meta.get("desc") in written}


def _writes(graph: Graph) -> list[Node]:
    return [x for x in graph.nodes if x.target in _WRITES]


def _written_inside(graph: Graph) -> set[Node]:
    return {base_of(write.args[0]) for write in _writes(graph)}


def _save_copies(forward: GraphModule, first_saved: int, backward: Graph) -> None:
    graph = forward.graph
    if not (overwritten := _written_inside(graph) | _written_afterwards(graph)):
        return
    # Backward must have the tensor itself to write to it.
    destinations = {x.name for x in _written_inside(backward)}

    @functools.cache
    def lasting(saved: Node) -> Node:
        if base_of(saved) not in overwritten or saved.name in destinations:
            return saved
        if saved in overwritten or _keeps_strides_in_a_copy(saved):
            return _call(graph, aten.clone.default, (saved,), {})
        return _call(graph, saved.target, map_arg(saved.args, lasting), saved.kwargs)

    output = graph.output_node()
    results: Any = output.args[0]
    with graph.inserting_before(min([*_writes(graph), output])):
        output.args = ((*results[:first_saved], *map_arg(results[first_saved:], lasting)),)
    forward.recompile()


def _partition(partition: Callable[..., Any], *args: Any, **options: Any) -> Any:
    forward, backward = partition(*args, **options)
    if compiles_for_fxcast():
        _save_copies(forward, options["num_fwd_outputs"], backward.graph)
    return forward, backward


def _may_copy(node: Node, inputs: set[Node]) -> bool:
    """Of an op that only copies, the last tensor is the source."""
    if not callable(node.target) or node.target in _WRITES:
        return False
    tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)]
    return bool(tensors) and base_of(node) is node and base_of(tensors[-1]) in inputs


def _remove_idle_ops(remove: Callable[[Graph], None], graph: Graph) -> None:
    overwritten = _written_inside(graph) if compiles_for_fxcast() else set()
    with contextlib.ExitStack() as undo:
        for node in graph.nodes if overwritten else ():
            if _may_copy(node, overwritten):
                undo.callback(setattr, node, "target", node.target)
                node.target = functools.partial(node.target)  # The pass knows no such op.
        remove(graph)


PATCHES = (
    patches.wrapping(
        "Inductor: save a copy of an overwritten input",
        "a backward may read the new value of a buffer that its forward has overwritten",
        "torch._inductor.compile_fx.partition_fn",
        _partition,
    ),
    patches.wrapping(
        "Inductor: keep a copy of an overwritten input",
        "a copy of a buffer may get the value that is written to the buffer afterwards",
        "torch._inductor.fx_passes.post_grad.remove_noop_ops",
        _remove_idle_ops,
    ),
)
