"""Replace torch's cells and sequences with fxcast's ops, which keep their state in float32.

With `kernels=False` it works the other way, and leaves no fxcast op in the graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from fxcast.analysis import nodes, sequences
from fxcast.analysis.nodes import op_name, value
from fxcast.kernels.reference.rnn import step
from fxcast.ops import packed_sequence, recurrent
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.runtime import modules

CELL_KINDS = {f"{kind}_cell": kind for kind in recurrent.CELLS}


def _gains(node: Node) -> bool:
    """False for what only the reference could run, and where autocast changed the dtype."""
    tensors = list(nodes.tensors_in([value(x) for x in (node, *node.all_input_nodes)]))
    dtypes = {tensor.dtype for tensor in tensors if tensor.dtype != torch.int64}
    return (
        len(dtypes) <= 1
        and dtypes <= {torch.float32, torch.float16, torch.bfloat16}
        and all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)
    )


def _state(kind: str, hx: Any) -> Any:
    return list(hx) if isinstance(hx, tuple | list) else hx if kind == "lstm" else [hx]


def _cell_call(node: Node, kind: str) -> tuple[Any, ...] | None:
    given = nodes.named_arguments(node)
    weights = [given["w_ih"], given["w_hh"]]
    biases = [given[name] for name in ("b_ih", "b_hh") if given[name] is not None]
    if len(biases) == 1:
        return None
    state = _state(kind, given["hx"])
    return recurrent.CELLS[kind], given["input"], state, weights, biases, weights


def _sequence_call(node: Node, kind: str) -> tuple[Any, ...] | None:
    is_packed = isinstance(nodes.argument(node, 3, "params"), tuple | list) and (
        len(node.args) > 3 or "data" in node.kwargs
    )
    given = nodes.named_arguments(node, "data" if is_packed else "input")
    layers, both = given["num_layers"], given["bidirectional"]
    if not isinstance(given["params"], tuple | list) or isinstance(layers, Node):
        return None
    weights, biases = recurrent.split_parameters(given["params"], given["has_biases"], layers, both)
    return (
        recurrent.SEQUENCES[kind],
        *(given["data" if is_packed else "input"], given.get("batch_sizes")),
        *(_state(kind, given["hx"]), weights, biases, weights),
        *(layers, given["dropout"], given["train"], both, given.get("batch_first", False)),
    )


def _lower(node: Node) -> None:
    name = op_name(node)
    if nodes.spelling(node) != name or nodes.is_fxcast_op(node) or not _gains(node):
        return
    call = _cell_call(node, CELL_KINDS[name]) if name in CELL_KINDS else _sequence_call(node, name)
    if call:
        node.target, node.args, node.kwargs = call[0], call[1:], {}


def _drop_zero_state(node: Node) -> None:
    """The ops make their own zeros. Only a traced state is known to have had the right shape."""
    is_cell = op_name(node) in CELL_KINDS
    position = 1 if is_cell else 2
    parts = list(dict.fromkeys(nodes.nodes_in(node.args[position])))
    weights = nodes.nodes_in(node.args[position + 1])
    if (is_cell or node.args[1] is None) and all(
        op_name(part) in ("zeros", "new_zeros")
        and list(part.users) == [node]
        and value(part).dtype == value(weights[0]).dtype
        and not value(part).requires_grad
        for part in parts
    ):
        node.update_arg(position, [])
        for part in parts:
            if not part.users:
                node.graph.erase_node(part)


def _open_cell(node: Node, kind: str) -> None:
    with builder.splicing(node) as splicer:
        input, state, weights, biases, _ = splicer.proxies(node.args)
        if not isinstance(state, list) or not state:
            state = splicer.call(modules.state_or_zeros, input, state, weights[1], kind)
        from_input = F.linear(input, weights[0], *biases[:1])
        state = step(kind, from_input, F.linear(state[0], weights[1], *biases[1:]), state)
        splicer.finish(tuple(state) if kind == "lstm" else state[0])


def _replace_with_stock(node: Node) -> None:
    name = op_name(node)
    if name in CELL_KINDS:
        _open_cell(node, CELL_KINDS[name])
    elif name in recurrent.SEQUENCES:
        node.target, node.args = modules.stock_sequence, (*node.args, name)
    elif name == "sru":
        node.target = modules.stock_sru
    else:
        op: Any = getattr(node.target, "default", node.target)
        node.target = packed_sequence.STOCK.get(op, op)


def lower(graph: Graph, context: Context) -> None:
    for node in context.walk(graph.nodes):
        name = op_name(node)
        is_lowerable = name in CELL_KINDS or (
            name in recurrent.SEQUENCES and context.policy.kernels
        )
        if is_lowerable and node.op == "call_function":
            _lower(node)
            # On CUDA the zeros stay in the graph, which may want them in half.
            if context.exact and context.policy.kernels and nodes.is_fxcast_op(node):
                if not sequences.is_on_cuda(node):
                    _drop_zero_state(node)
    if not context.policy.kernels:
        for node in context.walk(filter(nodes.is_fxcast_op, graph.nodes)):
            _replace_with_stock(node)
