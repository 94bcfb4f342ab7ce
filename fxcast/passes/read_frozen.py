"""No compiler sees a frozen weight. It gets the half copy, and a stand-in with no memory.

Half ops already read the copy. Here a lookup takes its rows from it, and any other reader gets it
widened, just before it is needed. Left to itself, AOTAutograd would unwrap each weight on every
call, and no loop that reads one could become a scan.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from fxcast.analysis import nodes, weight_reads
from fxcast.analysis.effects import Effects
from fxcast.analysis.nodes import value
from fxcast.formats import PLAIN, Key, named
from fxcast.passes import builder
from fxcast.runtime import cache, frozen
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import fakes, memory

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def with_plain_values(module: GraphModule) -> None:
    """Give nodes the values that they would have had with float32 weights, of fixed shapes."""
    wholes: dict[int, Tensor] = {}

    def plain(is_input: bool, traced: Any) -> Any:
        if not isinstance(traced, FrozenWeight) or not (mode := fakes.fake_mode_of(traced.rounded)):
            return traced
        shape, strides, offset = traced.view_layout
        if is_input:
            shape, strides, offset = [*map(int, shape)], [*map(int, strides)], int(offset)
        with mode:
            if (key := id(traced.rounded)) not in wholes:
                wholes[key] = torch.empty(traced.whole_shape, device=traced.device)
            view = wholes[key].as_strided(shape, strides, offset)
            return frozen.as_parameter(view) if isinstance(traced, nn.Parameter) else view

    for graph in (x.graph for x in module.modules() if isinstance(x, GraphModule)):
        for node in graph.nodes:
            if any(isinstance(x, FrozenWeight) for x in nodes.tensors_in(value(node))):
                made = map_aggregate(
                    value(node), functools.partial(plain, node.op == "placeholder")
                )
                builder.set_value(node, made, like=node)


def _fetch(weight: Node, example: FrozenWeight, key: Key) -> Node:
    """`lift_copies` makes it an input, and the same one as for the half ops."""
    key = key if named(key).serves(example) else PLAIN.key
    traced = builder.Retyper(example.rounded.dtype)(value(weight), key)
    args = [weight], example.rounded.dtype, "frozen", [(key, (0,))]
    fetch = builder.call(weight, cache.half_copies, *args, traced=[traced])
    return builder.call(weight, operator.getitem, fetch, 0, traced=traced)


def _redirect(weight: Node, example: FrozenWeight) -> None:
    for user in list(weight.users):
        if all(read.is_fetched for read in weight_reads.reads_by(user, weight)):
            continue
        with user.graph.inserting_before(user):
            whole = _fetch(weight, example, example.key), example.key, example.whole_shape
            if indices := weight_reads.indices_of(user, weight):
                rows = builder.call(user, frozen.rows, *whole, indices, traced=value(user))
                builder.replace(user, rows)
            else:
                widened = builder.call(user, frozen.widened, *whole, traced=value(weight))
                user.replace_input_with(weight, widened)


def _fetch_what_was_traced(weight: Node, example: FrozenWeight) -> None:
    """Dynamo traces through a module from `transform`, down to the method that gives the copy."""
    for user in list(weight.users):
        if user.target == FrozenWeight.copy_in.__name__ and user.args[1] == example.rounded.dtype:
            key: Any = user.args[2]
            with user.graph.inserting_before(user):
                builder.replace(user, _fetch(weight, example, key))


def _with_stand_ins(compile_graph: Compiler, unread: list[int], read: list[int]) -> Compiler:
    """The inputs in `read` are views, or are written to. They are widened for each call."""

    def compile_plain(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        stand_ins = {index: frozen.stand_in(examples[index]) for index in unread}

        def plain(args: Sequence[Any]) -> list[Any]:
            given = [*args]
            for index, stand_in in stand_ins.items():
                given[index] = stand_in
            for index in read:
                given[index] = _float_values(given[index])
            return given

        given = plain(examples)
        with fakes.static_shapes([given[index] for index in (*unread, *read)]):
            compiled = compile_graph(module, given)

        def run(*args: Any) -> Any:
            results = compiled(*(given := plain(args)))
            for index in read:
                if memory.version(given[index]):
                    args[index].copy_(given[index])
            return results

        return run

    return compile_plain


def _float_values(weight: FrozenWeight) -> Tensor:
    """With the strides that the graph was traced for, and a version that only a write raises."""
    with torch.inference_mode(False):
        whole = frozen.widened(weight.rounded, weight.key, weight.whole_shape)
        return whole.as_strided(*weight.view_layout).detach()


def read_frozen(compile_graph: Compiler, module: GraphModule, examples: Sequence[Any]) -> Compiler:
    """Edit `module`, and return the compiler for it."""
    places = [index for index, x in enumerate(examples) if isinstance(x, FrozenWeight)]
    if not places:
        return compile_graph
    inputs = module.graph.find_nodes(op="placeholder")
    for index in places:
        _fetch_what_was_traced(inputs[index], examples[index])
    effects = Effects(module.graph, {inputs[index]: examples[index] for index in places})
    unread = [
        index
        for index in places
        if examples[index].is_whole and not effects.is_written(inputs[index])
    ]
    for index in unread:
        _redirect(inputs[index], examples[index])
    module.recompile()
    return _with_stand_ins(compile_graph, unread, [x for x in places if x not in unread])
