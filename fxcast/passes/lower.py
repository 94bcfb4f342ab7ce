"""Replace torch's cells and sequences with fxcast's ops, which keep their state in float32.

With `kernels=False` it works the other way, and leaves no fxcast op in the graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from fxcast.analysis import nodes, recurrences
from fxcast.analysis.facts import Target
from fxcast.analysis.nodes import op_name, value
from fxcast.cells import CELLS
from fxcast.cells.call import CELL_OF, STEPS, Call, split_parameters
from fxcast.cells.cell import Cell
from fxcast.ops import packed_sequence, recurrent
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.runtime import modules


def _gains(node: Node) -> bool:
    """False for what only the reference could run, and where autocast changed the dtype."""
    tensors = list(nodes.tensors_in([value(x) for x in (node, *node.all_input_nodes)]))
    # The batch sizes of a packed sequence are integers.
    dtypes = {x.dtype for x in tensors if x.dtype != torch.int64 or x.dim() != 1}
    return (
        len(dtypes) <= 1
        and dtypes <= {torch.float32, torch.float16, torch.bfloat16}
        and all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)
    )


def _state(op: str, hx: Any) -> Any:
    return list(hx) if isinstance(hx, tuple | list) else hx if CELL_OF[op].has_cell_state else [hx]


def step_call(node: Node, op: str) -> Call | None:
    given = nodes.named_arguments(node)
    weights = [given["w_ih"], given["w_hh"]]
    biases = [given[name] for name in ("b_ih", "b_hh") if given[name] is not None]
    if len(biases) == 1:
        return None
    return Call(op, given["input"], _state(op, given["hx"]), weights, biases, weights)


def _sequence_call(node: Node, op: str) -> Call | None:
    is_packed = isinstance(nodes.argument(node, 3, "params"), tuple | list) and (
        len(node.args) > 3 or "data" in node.kwargs
    )
    given = nodes.named_arguments(node, "data" if is_packed else "input")
    layers, both = given["num_layers"], given["bidirectional"]
    if not isinstance(given["params"], tuple | list) or isinstance(layers, Node):
        return None
    weights, biases = split_parameters(given["params"], given["has_biases"], layers, both)
    input, state = given["data" if is_packed else "input"], _state(op, given["hx"])
    options = {name: given[name] for name in Call._field_defaults if name in given}
    return Call(op, input, state, weights, biases, weights, layers=layers, **options)


def _lower(node: Node) -> None:
    op = op_name(node)
    if nodes.spelling(node) != op or nodes.is_fxcast_op(node) or not _gains(node):
        return
    if call := (step_call if op in STEPS else _sequence_call)(node, op):
        node.target, node.args, node.kwargs = recurrent.OPS[op], call.args, {}


def drop_zero_state(node: Node) -> None:
    """The ops make their own zeros. Only a traced state is known to have had the right shape."""
    call = recurrences.call_of(node)
    parts = dict.fromkeys(nodes.nodes_in(call.state))
    views = [part for part in parts if op_name(part) == "unsqueeze"]
    made = dict.fromkeys(x.all_input_nodes[0] if x in views else x for x in parts)
    if (
        call.batch_sizes is None
        and not recurrences.is_on_cuda(node)  # There the graph may want them in half.
        and all({node, *views}.issuperset(x.users) for x in (*views, *made))
        and all(
            op_name(part) in ("zeros", "new_zeros")
            and value(part).dtype == value(nodes.nodes_in(call.weights)[0]).dtype
            and not value(part).requires_grad
            for part in made
        )
    ):
        node.args = call._replace(state=[]).args
        for part in (*views, *made):
            if not part.users:
                node.graph.erase_node(part)


def next_state(
    cell: Cell, input: Any, state: Any, weights: Any, biases: Any, half: torch.dtype | None
) -> list[Any]:
    """A cell in plain ops. Of one that is stored in `half`, all but the products is float32."""

    def product(operand: Any, index: int) -> Any:
        if half is None:
            return F.linear(operand, weights[index], *biases[index : index + 1])
        sums = F.linear(operand, weights[index]).float()
        return sums + biases[index].float() if biases else sums

    from_input, from_hidden = product(input, 0), product(state[0], 1)
    if half is None:
        return cell.step(from_input, from_hidden, state)
    wide = [state[index].float() for index in range(1 + cell.has_cell_state)]
    return [part.to(half) for part in cell.step(from_input, from_hidden, wide)]


def open_step(node: Node, call: Call, half: torch.dtype | None = None) -> None:
    with builder.splicing(node) as splicer:
        call = Call.of(call.op, splicer.proxies(call.args))
        cell, state, weights, biases = call.cell, call.state, call.weights, call.biases
        if not isinstance(state, list) or not state:
            state = splicer.call(modules.state_or_zeros, call.input, state, weights[1], cell.name)
        splicer.finish(cell.as_state(next_state(cell, call.input, state, weights, biases, half)))


def _replace_with_stock(node: Node) -> None:
    name = op_name(node)
    if name in STEPS:
        open_step(node, recurrences.call_of(node))
    elif name in CELLS:
        node.target, node.args = modules.stock_sequence, (*node.args, name)
    elif name == "sru":
        node.target = modules.stock_sru
    else:
        op: Any = getattr(node.target, "default", node.target)
        node.target = packed_sequence.STOCK.get(op, op)


def lower(graph: Graph, context: Context) -> None:
    keeps_ours = context.policy.kernels or context.target is Target.EXPORT
    lowerable = CELL_OF if keeps_ours else STEPS
    for node in context.walk(graph.nodes):
        if op_name(node) in lowerable and node.op == "call_function":
            _lower(node)
            if context.exact and keeps_ours and nodes.is_fxcast_op(node):
                drop_zero_state(node)
    for node in context.walk(filter(nodes.is_fxcast_op, graph.nodes)):
        if not keeps_ours or context.has_subclass(node):
            _replace_with_stock(node)
