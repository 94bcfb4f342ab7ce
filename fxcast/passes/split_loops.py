"""Leave in the step of each loop only what has to wait for the step before it.

What is the same at each step runs once. Products of the rows alone run before the loop for all the
steps at once, and products that lead only to outputs run after it. A stock cell that needs no
other state becomes the sequence op.
"""

import dataclasses

import torch
from torch.fx import Graph

from fxcast.analysis import nodes
from fxcast.analysis.effects import Effects, exposes_operands, may_draw
from fxcast.analysis.facts import Target
from fxcast.analysis.loops import Group, Loop, loops_in, obstacle_to
from fxcast.analysis.nodes import value
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.passes.loops import edits, moves, parts, purity
from fxcast.passes.loops.cells import open_cells
from fxcast.passes.loops.concatenations import open_sums, split_products
from fxcast.passes.loops.idle_steps import gate_idle_steps
from fxcast.passes.loops.sequences import move_cells_out
from fxcast.passes.lower import lower


def _copy_what_is_written(loop: Loop, effects: Effects) -> None:
    """A scan may keep an operand for backward that the user's own ops had no need of."""
    for operand in loop.node.all_input_nodes:
        if isinstance(value(operand), torch.Tensor) and effects.is_written(operand):
            with loop.node.graph.inserting_before(loop.node):
                copy = builder.call(loop.node, torch.clone, operand, traced=value(operand).clone())
            loop.node.replace_input_with(operand, copy)


def _drop_unused_readers(loop: Loop, effects: Effects) -> None:
    """Dynamo leaves dead code in its graph, which would make a result of the loop look used."""
    readers = {loop.node: None}
    for node in loop.node.graph.nodes:
        if nodes.is_call(node) and not readers.keys().isdisjoint(node.all_input_nodes):
            readers[node] = None
    for node in reversed(list(readers)[1:]):
        has_effect = effects.written_by(node) or may_draw(node) or exposes_operands(node)
        if not node.users and not has_effect and isinstance(value(node), torch.Tensor):
            node.graph.erase_node(node)


def _split(loop: Loop, context: Context) -> None:
    # Inductor draws its own random numbers, so their order is not ours to keep.
    keeps_draws, place = context.target is not Target.INDUCTOR, nodes.source(loop.node)[0]
    _drop_unused_readers(loop, Effects(loop.node.graph, context.tensors))
    purity.fold_sizes(loop)
    purity.prune(loop)
    gate_idle_steps(loop)
    moves.hoist_steady(loop)
    lower(loop.graph, dataclasses.replace(context, module=loop.step, tensors={}))
    for name in move_cells_out(loop, keeps_draws):
        context.notes.append(f"The calls of {name} in the loop at {place} run as one sequence op.")
    open_cells(loop, context.region)
    open_sums(loop)
    split_products(loop, {*loop.operands(Group.ROWS), *parts.of_rows_alone(loop, keeps_draws)})
    moves.hoist_steady(loop)
    early = parts.of_rows_alone(loop, keeps_draws)
    ends = parts.that_gain(early) + ([] if loop.state_count else loop.results)
    moves.move_before(loop, parts.leading_to(ends, early))
    late = parts.for_outputs_alone(loop, keeps_draws)
    moves.move_after(loop, parts.following(parts.that_gain(late), late))
    loop.step.recompile()
    if not loop.results and not any(map(nodes.is_call, loop.graph.nodes)):
        edits.erase(loop)
    elif torch.is_grad_enabled():
        _copy_what_is_written(loop, Effects(loop.node.graph, context.tensors))


def split_loops(graph: Graph, context: Context) -> None:
    for loop in loops_in(graph):
        context.current = loop.node
        if not obstacle_to(loop):
            edits.take_own_step(loop)
            with torch.set_grad_enabled(any(x.requires_grad for x in value(loop.node))):
                _split(loop, context)
    context.current = None
