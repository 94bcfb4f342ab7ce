"""Write down what the passes did to a graph, for the report."""

import torch
from torch.fx import Node

from fxcast.analysis import nodes, recurrences
from fxcast.analysis.flops import count_flops
from fxcast.analysis.nodes import op_name
from fxcast.cells.call import CELL_OF
from fxcast.passes.context import Context
from fxcast.policy import names
from fxcast.reporting import GraphRecord, Row
from fxcast.runtime import casts, copies
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import fakes


def _dtype_of(node: Node, context: Context) -> torch.dtype | None:
    """That of its result; but under autocast, that in which a recurrent op reads its weights."""
    if not (nodes.is_fxcast_op(node) and op_name(node) in CELL_OF):
        return context.dtype_of(node)
    stored = context.dtype_of(nodes.nodes_in(recurrences.call_of(node).weights)[0])
    if not ((region := context.regions.get(node)) and region.enabled):
        # Inside `torch.func`, an op that a pass has made has no traced value.
        return context.dtype_of(node) or stored
    if stored != torch.float32:
        return stored
    return region.dtype or torch.get_autocast_dtype(region.device)


def describe_plan(context: Context) -> dict[Node, Row]:
    """A row for each planned node, taken before the casts hide its operands."""
    rows, transformed = {}, context.inside_function_transforms()
    for node in context.walk(context.plan):
        decision = context.plan[node]
        if (dtype := _dtype_of(node, context)) is not None:
            family, device, layer = decision.kernel.calls
            rows[node] = Row(
                name=node.name,
                module=context.scopes_of(node)[0].name,
                op=op_name(node),
                dtype=names.of_dtype(context.policy.dtype if decision.half else dtype),
                reason=decision.reason,
                source=nodes.source(node)[0],
                flops=count_flops(node),
                planned_half=decision.half or decision.planned_half or dtype in casts.HALF_DTYPES,
                kernel=decision.kernel.name,
                family=family,
                device=device,
                layer=layer,
            )
            if node in transformed:
                rows[node] = rows[node].under_function_transform()
            modules = tuple(scope.name for scope in context.scopes_of(node))
            node.meta.update(
                fxcast_row=rows[node], fxcast_modules=modules, fxcast_is_half=decision.half
            )
    return rows


def _runs(context: Context) -> int:
    """How often a graph runs in one call, at the traced lengths of the loops around it."""
    steps = fakes.size_hint(context.loop.traced_length or 1) if context.loop else 1
    return steps * (_runs(context.outer) if context.outer else 1)


def record(context: Context, rows: dict[Node, Row]) -> GraphRecord:
    inserted = (casts.narrow, casts.narrow_mask, casts.widen, copies.pack_weight)
    runs, scales_all = _runs(context), context.scales_gradients and not context.has_unscaled
    return GraphRecord(
        policy=context.policy,
        rows=[
            row._replace(shared=context.shared.get(node, 0), flops=row.flops and row.flops * runs)
            for node, row in rows.items()
        ],
        casts_inserted=sum(node.target in inserted for node in context.module.graph.nodes)
        + len(context.cached),
        cached={
            id(x): x.numel() * context.policy.dtype.itemsize
            for x in context.cached.values()
            if not isinstance(x, FrozenWeight)
        },
        notes=context.notes,
        scales_gradients=scales_all if context.rounds_gradients else None,
    )
