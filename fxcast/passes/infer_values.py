"""Give a `symbolic_trace` graph shapes and dtypes, from example inputs, without running it."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from fxcast.analysis import effects, nodes
from fxcast.passes.builder import call_target
from fxcast.passes.context import Context
from fxcast.torch_internals import fakes, subclasses


def _evaluate(node: Node, values: dict[Node, Any], fake: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op != "call_module":
        return call_target(node, args, kwargs)
    module = nodes.attribute(node)
    state = dict((*module.named_parameters(), *module.named_buffers()))
    return torch.func.functional_call(module, dict(fake(state)), tuple(args), dict(kwargs))


def _is_stock_module(node: Node) -> bool:
    name = nodes.op_name(node)
    return node.op == "call_module" and name.startswith("torch.nn.") and "hooked" not in name


def infer_values(graph: Graph, context: Context) -> None:
    if context.exact or not context.examples:
        return
    mode = fakes.new_fake_mode()

    def fake(real: Any) -> Any:
        return map_aggregate(real, lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x)

    attributes = {node: nodes.attribute(node) for node in graph.find_nodes(op="get_attr")}
    values = {
        node: fake(real)
        for node, real in (*context.examples.items(), *attributes.items())
        if not any(map(subclasses.overrides_ops, nodes.tensors_in(real)))
    }
    for node in context.walk(graph.nodes):
        # The user's own functions and hooks may have side effects, so they are not run. What
        # follows them, or needs real data, stays unknown, as it is with no example at all.
        if nodes.is_call(node) and (not effects.is_opaque(node) or _is_stock_module(node)):
            # With gradients on, a checkpoint around this call would count what the fakes save.
            with contextlib.suppress(Exception), mode, torch.no_grad():
                values[node] = _evaluate(node, values, fake)
        if isinstance(values.get(node), Tensor | tuple | list | int):
            node.meta["val"] = values[node]
