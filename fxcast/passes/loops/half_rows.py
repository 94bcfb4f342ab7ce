"""A step reads a row that was computed in half as it is, which spares a float32 copy of all."""

import torch
from torch.fx import Node

from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import value
from fxcast.passes import builder
from fxcast.passes.loops import edits
from fxcast.runtime import casts, scales

_WIDENINGS = (casts.widen, scales.leave, scales.leave_linear)


def _half_source(rows: Node) -> Node | None:
    """If nothing but the loop could read or write the float32 values."""
    source = rows
    while source.target in _WIDENINGS and len(source.users) == 1:
        source = source.all_input_nodes[0]
    dtypes = [getattr(value(node), "dtype", None) for node in (rows, source)]
    return source if dtypes[0] == torch.float32 and dtypes[1] in casts.HALF_DTYPES else None


def take_half_rows(loop: Loop) -> None:
    for row, rows in loop.operands(Group.ROWS).items():
        if (source := _half_source(rows)) is None:
            continue
        with loop.node.graph.inserting_before(loop.node):
            detached = builder.call(loop.node, torch.detach, source, traced=value(source).detach())
        half, users = edits.add_operand(loop, Group.ROWS, detached, row), list(row.users)
        builder.set_value(half, value(row).detach().to(value(source).dtype), row)
        with loop.graph.inserting_after(list(loop.operands())[-1]):
            wide = builder.call(row, casts.widen, half, torch.float32, traced=value(row))
        if value(rows).requires_grad:  # The float32 rows stay, only to be given the gradient.
            with loop.graph.inserting_after(wide):
                wide = builder.call(row, casts.reuse, row, wide, traced=value(row))
        for user in users:
            user.replace_input_with(row, wide)
        if not row.users:
            edits.drop_operands(loop, [row])
    loop.step.recompile()
