"""Save a copy for backward of an input that forward goes on to overwrite.

The partitioner takes every value for lasting. After `y = x / scale.clone(); scale.mul_(0.9)` it
may save `scale` itself, and backward would silently divide by the new value.
"""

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


def _save_copies(forward: GraphModule, first_saved: int) -> None:
    graph = forward.graph
    writes = [x for x in graph.nodes if x.target in (aten.copy_.default, *ASSIGNMENTS)]
    overwritten = {base_of(write.args[0]) for write in writes} | _written_afterwards(graph)
    output = graph.output_node()

    @functools.cache
    def lasting(saved: Node) -> Node:
        if base_of(saved) not in overwritten:
            return saved
        if saved in overwritten or _keeps_strides_in_a_copy(saved):
            return _call(graph, aten.clone.default, (saved,), {})
        return _call(graph, saved.target, map_arg(saved.args, lasting), saved.kwargs)

    if overwritten:
        results: Any = output.args[0]
        with graph.inserting_before(writes[0] if writes else output):
            output.args = ((*results[:first_saved], *map_arg(results[first_saved:], lasting)),)
        forward.recompile()


def _partition(partition: Callable[..., Any], *args: Any, **options: Any) -> Any:
    forward, backward = partition(*args, **options)
    if compiles_for_fxcast():
        _save_copies(forward, options["num_fwd_outputs"])
    return forward, backward


PATCH = patches.wrapping(
    "Inductor: save a copy of an overwritten input",
    "a backward may read the new value of a buffer that its forward has overwritten",
    "torch._inductor.compile_fx.partition_fn",
    _partition,
)
