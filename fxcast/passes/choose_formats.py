"""Pack a weight as it is cast, if only fxcast's CPU kernels read the result.

All uses of a weight get one layout, so that one copy can serve them. This does not depend on the
weight cache: the layout sets the order of each sum, and so the last bit of a result.
"""

import collections
import contextlib
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes, weight_casts
from fxcast.analysis.nodes import op_name, value
from fxcast.formats.panels import WIDTH
from fxcast.kernels.cpu import has_half_arithmetic
from fxcast.kernels.reference.rnn import gates_by_weight
from fxcast.ops.pack_weight import Packing
from fxcast.passes import builder
from fxcast.passes.context import Context, Target, Window
from fxcast.runtime import copies, half


def _is_weight(view: Node) -> bool:
    return not view.all_input_nodes


def _replay(view: Node, shape: torch.Size) -> tuple[Any, torch.Tensor]:
    """`view` taken of a contiguous stand-in for its weight, or None; and that stand-in."""
    if _is_weight(view):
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
    if _is_weight(view):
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


def _wanted(user: Node, cast: Node, context: Context) -> Packing | None:
    """The packing in which `user` reads the result of `cast` fastest, if it can read any."""
    places = [key for key, x in nodes.arguments(user).items() if cast in nodes.nodes_in(x)]
    if not all(weight_casts.wants_value_only(user, place) for place in places):
        return None
    if user.target in (half.linear, half.matmul):
        is_stock = has_half_arithmetic(context.policy.dtype)
        return None if is_stock else (int(user.target is half.matmul), 1)
    if not nodes.is_fxcast_op(user):
        return None
    rounded = nodes.nodes_in(nodes.arguments(user)[places[0]])
    gates = {x for x, other in zip(_gates(user), rounded, strict=False) if other is cast}
    return (0, gates.pop()) if len(gates) == 1 else None


def _gates(node: Node) -> list[int]:
    """How many gates each weight of a recurrent op has. Empty if that is not yet known."""
    kind = op_name(node)
    if kind.endswith("_cell"):
        return gates_by_weight(kind.removesuffix("_cell"))
    found: list[int] = []
    for form, rounded in weight_casts.stacks_of(node):
        cells = form.directions * form.layers
        found += gates_by_weight(kind, projects=len(rounded) == 3 * cells) * cells
    return found


def _choose(shape: torch.Size, windows: dict[Node, Window], context: Context) -> Packing | None:
    votes = collections.Counter[Packing]()
    for cast, window in windows.items():
        for user in cast.users:
            if (wanted := _wanted(user, cast, context)) is None:
                return None
            side, gates = wanted
            votes[side ^ window.is_transposed, gates] += 1
    side, gates = max(votes, key=votes.__getitem__, default=(0, 1))
    if any(gates > 1 for _, gates in votes):
        # Only a recurrent op knows of the padding between gates.
        can_share = len(votes) == 1 and all(_is_weight(x.all_input_nodes[0]) for x in windows)
    else:
        can_share = all(window.spans[side][0] % WIDTH == 0 for window in windows.values())
    # Less than one panel would be mostly padding.
    return (side, gates) if can_share and shape[side] >= gates * WIDTH else None


def choose_formats(graph: Graph, context: Context) -> None:
    steady = weight_casts.find_casts(graph, context).steady
    retype = builder.Retyper(context.policy.dtype)
    by_weight = collections.defaultdict(list)
    for cast, weight in steady.items():
        by_weight[context.tensors[weight]].append(cast)
    for tensor, casts in by_weight.items():
        if tensor.dim() != 2 or not (tensor.is_cpu or context.target is Target.MODULE):
            continue
        found = ((x, _window(x.all_input_nodes[0], tensor.shape)) for x in context.walk(casts))
        windows = {cast: window for cast, window in found if window}
        if len(windows) < len(casts) or not (packing := _choose(tensor.shape, windows, context)):
            continue
        for cast, window in windows.items():
            view, own = cast.all_input_nodes[0], (packing[0] ^ window.is_transposed, packing[1])
            cast.target, cast.args = copies.pack_weight, (*cast.args, own)
            builder.set_value(cast, retype(value(view), own), like=view)
            context.packings[steady[cast]], context.windows[cast] = packing, window
