"""Change what a loop takes and gives. After each edit, the call and its step agree again."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import substitute, value
from fxcast.passes import builder
from fxcast.torch_internals import fakes, fx_graphs


def take_own_step(loop: Loop) -> None:
    """The graph that the user passed still holds the step, and so may another loop."""
    graph, old = loop.node.graph, loop.node.all_input_nodes[0]
    step, name = fx_graphs.copy_graph_module(loop.step), f"step_of_{loop.node.name}"
    graph.owning_module.add_submodule(name, step)  # type: ignore[union-attr]
    with graph.inserting_before(loop.node):
        loop.node.update_arg(0, graph.get_attr(name))
    release(old)
    numbers = {x: given for x, given in loop.operands().items() if not isinstance(given, Node)}
    for placeholder, number in numbers.items():
        for user in list(placeholder.users):
            substitute(user, placeholder, number)
    drop_operands(loop, numbers)


def release(attribute: Node) -> None:
    """Drop a step that no loop calls any more."""
    graph = attribute.graph
    if not attribute.users:
        graph.erase_node(attribute)
        if all(x.target != attribute.target for x in graph.find_nodes(op="get_attr")):
            graph.owning_module.delete_submodule(str(attribute.target))  # type: ignore[union-attr]


def erase(loop: Loop) -> None:
    attribute = loop.node.all_input_nodes[0]
    loop.node.graph.erase_node(loop.node)
    release(attribute)


def stacked_value(loop: Loop, traced: Any) -> Any:
    """The traced value of all the steps, from that of one."""

    def stack(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        with torch.enable_grad(), fakes.keeping_sizes_symbolic():
            expanded = x.expand(loop.traced_length, *x.shape)
            return expanded.clone(memory_format=torch.contiguous_format)

    return map_aggregate(traced, stack)


def _set_operands(loop: Loop, groups: dict[Group, dict[Node, Any]]) -> None:
    loop.node.args = (
        *loop.node.args[: Group.STATES],
        *(tuple(x.values()) for x in groups.values()),
    )
    for placeholder in reversed([x for group in groups.values() for x in group]):
        if placeholder is not (first := next(iter(loop.graph.nodes))):
            first.prepend(placeholder)


def add_operand(loop: Loop, group: Group, operand: Node, like: Node) -> Node:
    """A new placeholder of the step, with the name and the traced value of the node `like`."""
    groups = {each: loop.operands(each) for each in Group}
    with loop.graph.inserting_before(None):
        placeholder = loop.graph.placeholder(like.name)
    placeholder.target = placeholder.name
    builder.set_value(placeholder, value(like), like)
    groups[group][placeholder] = operand
    _set_operands(loop, groups)
    return placeholder


def drop_operands(loop: Loop, placeholders: Collection[Node]) -> None:
    groups = {
        group: {x: operand for x, operand in loop.operands(group).items() if x not in placeholders}
        for group in Group
    }
    for placeholder in placeholders:
        loop.graph.erase_node(placeholder)
    _set_operands(loop, groups)


def add_output(loop: Loop, inner: Node) -> Node:
    """A node just after the loop that has `inner` for all the steps."""
    results, traced = loop.results, stacked_value(loop, value(inner))
    loop.graph.output_node().args = ((*results, inner),)
    builder.set_value(loop.node, (*value(loop.node), traced), loop.node)
    with loop.node.graph.inserting_after(loop.node):
        return builder.call(loop.node, operator.getitem, loop.node, len(results), traced=traced)


def gather_items(loop: Loop) -> Node:
    """Put the nodes that take the loop's results right after it, and give the node after them."""
    for item in loop.node.users:
        loop.node.append(item)
    node = loop.node.next
    while node in loop.node.users:
        node = node.next
    return node


def replace_result(loop: Loop, index: int, new: Node) -> None:
    """With a copy of `new`: a result of a loop has memory of its own, which may be written."""
    for item in loop.items(index):
        copy = builder.call(item, torch.clone, new, traced=value(item))
        if index >= loop.state_count:
            copy.update_kwarg("memory_format", torch.contiguous_format)
        builder.replace(item, copy)


def drop_results(loop: Loop, indices: Collection[int]) -> None:
    """Nothing may use them. The placeholder of a state that is among them must be dropped next."""
    kept = [index for index in range(len(loop.results)) if index not in indices]
    for item in list(loop.node.users):
        if item.args[1] in indices:
            item.graph.erase_node(item)
        else:
            item.update_arg(1, kept.index(item.args[1]))  # type: ignore[arg-type]
    loop.graph.output_node().args = (tuple(loop.results[index] for index in kept),)
    builder.set_value(loop.node, tuple(value(loop.node)[index] for index in kept), loop.node)
