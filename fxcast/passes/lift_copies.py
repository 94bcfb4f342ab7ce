"""Compile a graph with its cached weights as inputs: a compiler would trace the cache away.

The copies that a checkpoint's body reads become its operands, so forward and recomputation share
them with the rest of the graph.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes, weight_casts
from fxcast.formats import PLAIN
from fxcast.formats.plain import Key
from fxcast.policy import Policy
from fxcast.runtime import cache, copies, frozen
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import fakes, fx_graphs


class _Packed(NamedTuple):
    """Weights that are packed together, by their names among the outermost graph's inputs."""

    format: Key
    weights: tuple[str, ...]


def _misaligned(example: Tensor) -> Tensor:
    """A copy that shares a buffer can start anywhere.

    If the example is aligned, Inductor counts on that, and clones each copy that is not.
    """
    room = example.new_empty(example.numel() + 1)
    return room.as_strided(example.shape, example.stride(), 1).copy_(example).detach()


def _fetched(fetch: Node) -> Iterator[tuple[_Packed, list[Node]]]:
    """What a `half_copies` node asks for, and the nodes that stand for its results."""
    args: Any = fetch.args
    (weights, _, _, layouts), items = args, list(fetch.users)
    chosen = {index: (format, members) for format, members in layouts for index in members}
    each = (chosen.get(index, (PLAIN.key, (index,))) for index in range(len(weights)))
    for format, members in dict.fromkeys(each):
        names = tuple(weight_casts.outermost_input(weights[index]) for index in members)
        yield _Packed(format, names), [items[index] for index in members]


def _lift(module: GraphModule) -> dict[_Packed, list[Node]]:
    """Add an input for each copy that the graph reads. They are returned in their order."""
    graph, lifted = module.graph, dict[_Packed, list[Node]]()
    first_other = next(node for node in graph.nodes if node.op != "placeholder")

    def inputs_for(packed: _Packed, models: list[Node]) -> list[Node]:
        if packed not in lifted:
            with graph.inserting_before(first_other):
                lifted[packed] = [graph.placeholder(f"half_{name}") for name in packed.weights]
            for input, model in zip(lifted[packed], models, strict=True):
                input.meta.update(model.meta)
                input.target = input.name  # A weight may have copies in two formats.
                fx_graphs.mark_sourceless(input)
        return lifted[packed]

    fetches = graph.find_nodes(op="call_function", target=cache.half_copies)
    for fetch in fetches:
        for packed, items in list(_fetched(fetch)):
            for item, input in zip(items, inputs_for(packed, items), strict=True):
                item.replace_all_uses_with(input)
                graph.erase_node(item)
    for call in filter(weight_casts.passes_copies_on, list(graph.nodes)):
        for packed, inner in _lift(nodes.attribute(call.args[0])).items():
            call.args += tuple(inputs_for(packed, inner))
    for fetch in fetches:  # Last, because one of them may be `first_other`.
        graph.erase_node(fetch)
    if lifted:
        module.recompile()
    return lifted


def _with_frozen(
    fetch: Callable[[tuple[Any, ...]], Sequence[Tensor]],
    frozen_copies: dict[int, tuple[int, Key | None]],
    dtype: torch.dtype,
    args: tuple[Any, ...],
) -> Sequence[Tensor]:
    """Dynamo's guards have seen to a frozen weight's format, and its copy is never stale."""
    found = [*fetch(args)]
    for place, (position, key) in frozen_copies.items():
        weight = args[position]
        found.insert(place, weight.copy_in(dtype, key) if key else weight.rounded)
    return found


def lift_copies(
    compile_graph: Callable[..., Any],
    module: GraphModule,
    example_inputs: Sequence[Any],
    policy: Policy,
) -> Callable[..., Any]:
    """Turn the results of the `half_copies` nodes into inputs, and fill them on each call."""
    inputs = {x.target: index for index, x in enumerate(module.graph.find_nodes(op="placeholder"))}
    dtype, mode = policy.dtype, policy.weight_cache
    positions: list[int] = []
    layouts, examples = list[cache.Layout](), list[Tensor]()
    frozen_copies: dict[int, tuple[int, Key | None]] = {}
    """By its place among the copies: a frozen weight's position, and any other format for it."""
    for (format, weights), placeholders in _lift(module).items():
        own = [inputs[name] for name in weights]
        stored = [x for index in own if isinstance(x := example_inputs[index], FrozenWeight)]
        if len(stored) == len(own) > 1:
            frozen.gather(stored, format)
        elif not stored:
            layouts.append((format, range(len(positions), len(positions) + len(own))))
        for position, placeholder in zip(own, placeholders, strict=True):
            weight = example_inputs[position]
            if isinstance(weight, FrozenWeight):
                example = weight.copy_in(dtype, format)
                is_stored = example is weight.rounded
                frozen_copies[len(examples)] = position, None if is_stored else format
                if is_stored:
                    fx_graphs.mark_static(placeholder)
            else:
                example = copies.pack_weight(weight, dtype, format)
                positions.append(position)
            examples.append(example.detach() if len(own) == 1 else _misaligned(example))
    if not examples:
        return compile_graph(module, example_inputs)
    with fakes.static_shapes(examples):
        compiled = compile_graph(module, [*example_inputs, *examples])

    fetch = cache.fetcher(positions, dtype, mode, layouts) if positions else lambda args: ()
    if frozen_copies:
        fetch = functools.partial(_with_frozen, fetch, frozen_copies, dtype)
    return lambda *args: compiled(*args, *fetch(args))
