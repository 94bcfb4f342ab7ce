"""Write down what the passes did to a graph, for the report."""

from typing import Any

import torch
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.flops import count_flops
from fxcast.analysis.nodes import op_name, value
from fxcast.kernels.reference import linear as reference_linear
from fxcast.kernels.reference import rnn as reference_rnn
from fxcast.kernels.reference import sru as reference_sru
from fxcast.kernels.reference.rnn import GATES, Layer
from fxcast.ops import dispatch, recurrent
from fxcast.ops.routes import cuda as cuda_rnn
from fxcast.passes.context import Context
from fxcast.passes.legalize import is_slow_in_half
from fxcast.policy import lists, names
from fxcast.reporting import GraphRecord, Row
from fxcast.runtime import casts, copies, half
from fxcast.torch_internals import fakes


def _traced_dtype(node: Node, context: Context) -> torch.dtype | None:
    """None for a node that is known to give no tensor."""
    traced = value(node)
    if traced is not None or context.exact:
        return next((tensor.dtype for tensor in nodes.tensors_in(traced)), None)
    if op_name(node) in lists.QUERIES:
        return None
    weights = [context.tensors[x] for x in node.all_input_nodes if x in context.tensors]
    return weights[0].dtype if weights else torch.float32


def describe_plan(context: Context) -> dict[Node, Row]:
    """A row for each planned node, taken before the casts hide its operands."""
    rows = {}
    for node in context.walk(context.plan):
        decision = context.plan[node]
        if (dtype := _traced_dtype(node, context)) is not None:
            rows[node] = Row(
                name=node.name,
                module=context.scopes_of(node)[0].name,
                op=op_name(node),
                dtype=names.of_dtype(context.policy.dtype if decision.half else dtype),
                reason=decision.reason,
                source=nodes.source(node)[0],
                flops=count_flops(node),
                planned_half=decision.half or decision.planned_half or dtype in casts.HALF_DTYPES,
            )
            modules = tuple(scope.name for scope in context.scopes_of(node))
            node.meta.update(fxcast_row=rows[node], fxcast_modules=modules)
    return rows


def _stack(node: Node) -> Layer | None:
    """What a recurrent node runs, as far as the choice of a route depends on it."""
    traced: Any = torch.fx.node.map_arg(node.args, value)
    input, kind = traced[0], op_name(node).removesuffix("_cell")
    if not isinstance(input, torch.Tensor):
        return None
    if op_name(node).endswith("_cell"):
        (biases, weights), sizes, layers, directions = traced[3:5], None, 1, 1
        input = input[(None,) * (3 - input.dim())]
    else:
        sizes, (biases, weights, layers) = traced[1], traced[4:7]
        directions = 1 + traced[9]
        input = input.unsqueeze(1) if sizes is None and input.dim() == 2 else input
        input = input.transpose(0, 1) if traced[10] and input.dim() == 3 else input
    batch = input.shape[1] if sizes is None else 1
    state = recurrent.zero_state(kind, weights[1], layers * directions, batch)
    return Layer(kind, input, sizes, state, weights, biases, layers)


def _shape(operand: Any, context: Context) -> list[int]:
    """Empty if it is not known."""
    tensor = context.tensors.get(operand, value(operand))
    return [fakes.size_hint(size) for size in getattr(tensor, "shape", ())]


def _layer(node: Node, family: str, context: Context) -> str:
    """The name under which a change of this node's route will be noted."""
    name, args = op_name(node), list[Any](node.args)
    if family == "sru":
        return reference_sru.label(args[8])
    if family == "linear":
        shape = _shape(args[1], context)[:: -1 if node.target is half.linear else 1]
        return reference_linear.label(*shape) if len(shape) == 2 else ""
    kind = name.removesuffix("_cell")
    shape = _shape(args[3 if kind == name else 2][0], context)
    return reference_rnn.label(kind, shape[0] // GATES[kind]) if shape else ""


def _kernel(node: Node, row: Row, context: Context) -> Row:
    family, device = context.kernels[node], context.device_of(node)
    dtype = getattr(torch, row.dtype)
    if family in ("linear", "emulated") and not is_slow_in_half(device, dtype):
        return row
    if family == "emulated":
        return row._replace(kernel="torch float32, rounded")
    if family == "opened":
        return row._replace(kernel="fxcast cuBLAS and Inductor", family="rnn", device=device.type)
    if family == "rnn" and dispatch.package(family, device.type) == "cuda":
        kernel = cuda_rnn.describe(_stack(node))
    else:
        kernel = dispatch.describe(family, device.type, dtype)
    layer = _layer(node, family, context)
    return row._replace(kernel=f"fxcast {kernel}", family=family, device=device.type, layer=layer)


def record(context: Context, rows: dict[Node, Row]) -> GraphRecord:
    for node, row in rows.items():
        row = row._replace(shared=context.shared.get(node, 0))
        rows[node] = _kernel(node, row, context) if node in context.kernels else row
    inserted = (casts.narrow, casts.narrow_mask, casts.widen, copies.pack_weight)
    return GraphRecord(
        policy=context.policy,
        rows=list(rows.values()),
        casts_inserted=sum(node.target in inserted for node in context.module.graph.nodes)
        + len(context.cached),
        cached={id(x): x.numel() * context.policy.dtype.itemsize for x in context.cached.values()},
        notes=context.notes,
    )
