"""Pack a weight as it is cast, if only fxcast's CPU kernels read the result.

All uses of a weight get one layout, so that one copy can serve them. This does not depend on the
weight cache: the layout sets the order of each sum, and so the last bit of a result.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast.kernels.cpu import has_half_arithmetic
from fxcast.kernels.reference.panels import WIDTH
from fxcast.passes import builder, nodes, weights
from fxcast.passes.context import Context, Target, Window
from fxcast.passes.nodes import op_name, value
from fxcast.runtime import half, panels


def _replay(view: Node, shape: torch.Size) -> tuple[Any, torch.Tensor]:
    """`view` taken of a contiguous stand-in for its weight, or None; and that stand-in."""
    if not view.all_input_nodes:
        return (base := torch.empty(shape, device="meta")), base
    source, base = _replay(view.all_input_nodes[0], shape)
    if source is None or op_name(view) == "contiguous":
        return source, base
    if len(view.all_input_nodes) == 1:
        # A view that fails here fails again when the graph runs, at the user's own line.
        with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):
            return builder.call_target(view, (source, *view.args[1:]), view.kwargs), base
    return None, base


def _window(view: Node, shape: torch.Size) -> Window | None:
    """None unless the view is a block of its weight, or the transpose of one."""
    if not view.all_input_nodes:
        return Window(((0, shape[0]), (0, shape[1])), False)
    found, base = _replay(view, shape)
    if not isinstance(found, torch.Tensor) or found.dim() != 2 or not found.numel():
        return None
    if found.untyped_storage() is not base.untyped_storage():
        return None
    row, column = divmod(int(found.storage_offset()), shape[1])
    for is_transposed, matrix in enumerate((found, found.t())):
        spans = (row, row + matrix.shape[0]), (column, column + matrix.shape[1])
        block = base[slice(*spans[0]), slice(*spans[1])]
        if block.shape == matrix.shape and block.squeeze().stride() == matrix.squeeze().stride():
            return Window(spans, bool(is_transposed))
    return None


def _output_sides(cast: Node, context: Context) -> Iterator[int | None]:
    """For each use, the dimension that becomes its outputs; None if it cannot read panels."""
    for user in cast.users:
        places = nodes.arguments(user).items()
        is_value_only = all(
            weights.wants_value_only(user, key) for key, x in places if cast in nodes.nodes_in(x)
        )
        if is_value_only and user.target in (half.linear, half.matmul):
            is_stock = has_half_arithmetic(context.policy.dtype)
            yield None if is_stock else int(user.target is half.matmul)
        else:
            yield 0 if is_value_only and nodes.is_fxcast_op(user) else None


def _pack(
    weight: torch.Tensor, casts: list[Node], retype: builder.Retyper, context: Context
) -> None:
    windows, votes = {}, collections.Counter[int]()
    for cast in context.walk(casts):
        if (window := _window(cast.all_input_nodes[0], weight.shape)) is None:
            return
        windows[cast] = window
        for side in _output_sides(cast, context):
            if side is None:
                return
            votes[side ^ window.is_transposed] += 1
    side = max(votes, key=votes.__getitem__, default=0)
    # Less than one panel would be mostly padding.
    if weight.shape[side] < WIDTH or any(x.spans[side][0] % WIDTH for x in windows.values()):
        return
    for cast, window in windows.items():
        view, own_side = cast.all_input_nodes[0], side ^ window.is_transposed
        cast.target, cast.args = panels.pack_weight, (*cast.args, own_side)
        builder.set_value(cast, retype(value(view), own_side), like=view)
    context.windows.update(windows)


def pack_weights(graph: Graph, context: Context) -> None:
    by_weight, retype = collections.defaultdict(list), builder.Retyper(context.policy.dtype)
    for cast, weight in weights.find_casts(graph, context).steady.items():
        by_weight[context.tensors[weight]].append(cast)
    for tensor, casts in by_weight.items():
        if tensor.dim() == 2 and (tensor.is_cpu or context.target is Target.MODULE):
            _pack(tensor, casts, retype, context)
