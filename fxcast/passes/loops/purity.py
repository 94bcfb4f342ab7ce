"""The nodes of a step that may run earlier, later or never, with nothing to show for it."""

from collections.abc import Collection

import torch
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.effects import Effects, exposes_operands, may_draw, switches_mode
from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.passes.loops import edits
from fxcast.policy import lists


def _draws(node: Node) -> bool:
    if op_name(node) == "dropout":
        chance, trains = (
            nodes.argument(node, 1, "p", 0.5),
            nodes.argument(node, 2, "training", True),
        )
        return chance != 0 and trains is not False
    return may_draw(node)


def _is_about_sizes(node: Node) -> bool:
    """Such a node may have no traced value, as an assertion has none."""
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    has_tensors = any(isinstance(value(x), torch.Tensor) for x in node.all_input_nodes)
    return op_name(node) in lists.QUERIES or (is_operator and not has_tensors)


def unobserved_nodes(loop: Loop) -> list[Node]:
    """The calls in the loop's own grad mode and autocast that no write and no hook concerns."""
    effects, found = Effects(loop.graph, {}), []
    for node in filter(nodes.is_call, loop.graph.nodes):
        if switches_mode(node):
            break
        if not (
            (value(node) is None and not _is_about_sizes(node))
            or any(map(effects.is_written, (node, *node.all_input_nodes)))
            or any(nodes.is_call(x) and exposes_operands(x) for x in (node, *node.users))
        ):
            found.append(node)
    return found


def pure_nodes(loop: Loop, keeps_draws: bool = True) -> list[Node]:
    """In order. Unless the order of draws is kept, dropout is among them."""
    moves = () if keeps_draws else ("dropout",)
    return [x for x in unobserved_nodes(loop) if not _draws(x) or op_name(x) in moves]


def steady_nodes(loop: Loop) -> set[Node]:
    """The constants, and all that has the same value at each step."""
    found = set(loop.operands(Group.CONSTANTS))
    for node in pure_nodes(loop):
        if found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def fold_sizes(loop: Loop) -> None:
    """Asking a state or a row for a size ties a node to the step, though the answer is constant."""
    given = {str(value(x)): x for x in loop.operands(Group.CONSTANTS) if _is_size(x)}
    for node in filter(_is_size, pure_nodes(loop)):
        size = str(value(node))
        if size.isdigit() or size in given:
            for user in list(node.users):
                nodes.substitute(user, node, given.get(size) or int(size))


def _is_size(node: Node) -> bool:
    return type(value(node)) in (int, torch.SymInt)


def _needed(loop: Loop, needless: Collection[Node]) -> set[Node]:
    """What leads to a used result or to an effect, in this step or in a later one."""
    updates = dict(zip(loop.operands(Group.STATES), loop.results, strict=False))
    found, waiting = set[Node](), [x for i, x in enumerate(loop.results) if _is_used(loop, i)]
    waiting += [x for x in loop.graph.nodes if nodes.is_call(x) and x not in needless]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [updates[node]] if node in updates else node.all_input_nodes
    return found


def _is_used(loop: Loop, index: int) -> bool:
    return any(item.users for item in loop.items(index))


def prune(loop: Loop, moved: Collection[Node] = ()) -> None:
    """Drop what nothing uses. An unused result would be stacked, and get a gradient of zeros."""
    states, needed = list(loop.operands(Group.STATES)), _needed(loop, {*pure_nodes(loop), *moved})
    unused = [
        index
        for index in range(len(loop.results))
        if not _is_used(loop, index) and (index >= len(states) or states[index] not in needed)
    ]
    idle = [states[index] for index in unused if index < len(states)]
    idle += [x for x in loop.operands(Group.ROWS, Group.CONSTANTS) if x not in needed]
    edits.drop_results(loop, unused)
    for node in reversed(loop.graph.nodes):
        if node.op not in ("placeholder", "output") and node not in needed:
            loop.graph.erase_node(node)
    edits.drop_operands(loop, idle)
