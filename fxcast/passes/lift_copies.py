"""Compile a graph with its cached weights as inputs: a compiler would trace the cache away."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fxcast.formats import PLAIN
from fxcast.runtime import cache, copies
from fxcast.torch_internals import fakes, fx_graphs


def _misaligned(example: Tensor) -> Tensor:
    """A copy that shares a buffer can start anywhere.

    If the example is aligned, Inductor counts on that, and clones each copy that is not.
    """
    room = example.new_empty(example.numel() + 1)
    return room.as_strided(example.shape, example.stride(), 1).copy_(example).detach()


def lift_copies(
    compile_graph: Callable[..., Any], module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Turn the results of the `half_copies` node into inputs, and fill them on each call."""
    graph = module.graph
    fetches = graph.find_nodes(op="call_function", target=cache.half_copies)
    if not fetches:
        return compile_graph(module, example_inputs)
    (fetch,) = fetches
    weights, dtype, mode, layouts = fetch.args
    placeholders = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    positions = [placeholders[weight] for weight in weights]

    for weight, item in zip(weights, list(fetch.users), strict=True):
        with graph.inserting_before(fetch):
            copy = graph.placeholder(f"half_{weight.name}")
        copy.meta.update(item.meta)
        fx_graphs.mark_sourceless(copy)
        item.replace_all_uses_with(copy)
        graph.erase_node(item)
    graph.erase_node(fetch)
    module.recompile()

    keys = {index: key for key, members in layouts for index in members}
    examples = [
        copies.pack_weight(example_inputs[position], dtype, keys.get(index, PLAIN.key))
        for index, position in enumerate(positions)
    ]
    for index in (index for _, members in layouts if len(members) > 1 for index in members):
        examples[index] = _misaligned(examples[index])
    with fakes.static_shapes(examples):
        compiled = compile_graph(module, [*example_inputs, *examples])

    def run(*args: Any) -> Any:
        weights = [args[index] for index in positions]
        return compiled(*args, *cache.half_copies(weights, dtype, mode, layouts))

    return run
