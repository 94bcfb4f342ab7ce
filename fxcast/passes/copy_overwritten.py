"""Give a recurrent op its own copy of an operand that the graph later overwrites.

The op saves its operands for backward, which a compiler traces whether or not it will run. A
streaming layer that ends with `self.state.copy_(...)` would then compile only under `no_grad`.
"""

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.effects import Effects
from fxcast.analysis.nodes import op_name, value
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.policy import lists
from fxcast.torch_internals import memory


def _saves_operands(node: Node) -> bool:
    is_recurrent = op_name(node) in lists.RECURRENT and nodes.is_fxcast_op(node)
    return is_recurrent and any(map(memory.has_history, nodes.tensors_in(value(node))))


def _copy(operand: Node, reader: Node) -> None:
    traced = value(operand)
    if not isinstance(traced, torch.Tensor):
        return
    # A weight in training stays, or the op would not get its cached copy.
    if not (traced.requires_grad and memory.is_parameter_or_view(traced)):
        with reader.graph.inserting_before(reader):
            copy = builder.call(reader, torch.clone, operand, traced=traced.clone())
        reader.replace_input_with(operand, copy)


def copy_overwritten(graph: Graph, context: Context) -> None:
    if not (context.trains and any(map(_saves_operands, graph.nodes))):
        return
    effects, written_later = Effects(graph, context.tensors), set[Hashable]()
    for node in context.walk(reversed(graph.nodes)):
        for operand in node.all_input_nodes if _saves_operands(node) else ():
            if effects.group(operand) in written_later:
                _copy(operand, node)
        written_later.update(map(effects.group, effects.written_by(node)))
