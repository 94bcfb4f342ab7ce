"""Pack a weight as it is cast, if only fxcast's CPU kernels read the result.

All uses of a weight get one format, so that one copy can serve them. This does not depend on the
weight cache: the format sets the order of each sum, and so the last bit of a result.
"""

import collections
import contextlib
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes, weight_casts
from fxcast.analysis.facts import Target
from fxcast.analysis.nodes import op_name, value
from fxcast.formats import PLAIN, WeightFormat, named
from fxcast.passes import builder
from fxcast.passes.context import Context, Window
from fxcast.runtime import copies
from fxcast.runtime.frozen import FrozenWeight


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


def wanted_format(user: Node, cast: Node, context: Context) -> WeightFormat | None:
    """The format in which `user` reads the result of `cast` fastest, if it can read any."""
    places = [key for key, x in nodes.arguments(user).items() if cast in nodes.nodes_in(x)]
    if user not in context.plan or not all(weight_casts.wants_value_only(user, x) for x in places):
        return None
    rounded = nodes.nodes_in(nodes.arguments(user)[places[0]])
    pairs = zip(context.plan[user].kernel.formats, rounded, strict=False)
    formats = {format for format, other in pairs if other is cast}
    return formats.pop() if len(formats) == 1 else None


def _as_seen(format: WeightFormat, window: Window) -> WeightFormat:
    return format.of_transpose() if window.is_transposed else format


def _choose(
    shape: torch.Size, windows: dict[Node, Window], context: Context
) -> WeightFormat | None:
    votes = collections.Counter[WeightFormat]()
    for cast, window in windows.items():
        for user in cast.users:
            if (wanted := wanted_format(user, cast, context)) is None:
                return None
            votes[_as_seen(wanted, window)] += 1
    is_whole = len(votes) == 1 and all(_is_weight(x.all_input_nodes[0]) for x in windows)
    if not votes or (any(format.is_private for format in votes) and not is_whole):
        return None
    format = max(votes, key=votes.__getitem__)
    return format if format.suits(shape, (window.spans for window in windows.values())) else None


def _as_stored(
    weight: FrozenWeight, wanted: WeightFormat, windows: dict[Node, Window]
) -> WeightFormat | None:
    """A frozen weight is read as it lies, if it can be: another format is made for each call."""
    if (stored := named(weight.key)) == PLAIN:
        return None
    is_readable = not (stored.is_private or wanted.is_private)
    blocks = (window.spans for window in windows.values())
    return stored if is_readable and stored.suits(weight.shape, blocks) else wanted


def choose_formats(graph: Graph, context: Context) -> None:
    steady = weight_casts.find_casts(graph, context).steady
    retype = builder.Retyper(context.policy.dtype)
    by_weight = collections.defaultdict(list)
    for cast, weight in steady.items():
        by_weight[context.tensors[weight]].append(cast)
    for tensor, casts in by_weight.items():
        if tensor.dim() != 2:
            continue
        found = ((x, _window(x.all_input_nodes[0], tensor.shape)) for x in context.walk(casts))
        windows = {cast: window for cast, window in found if window}
        if len(windows) < len(casts) or not (format := _choose(tensor.shape, windows, context)):
            continue
        if isinstance(tensor, FrozenWeight) and not (format := _as_stored(tensor, format, windows)):
            continue
        if not format.serves(tensor) and context.target is not Target.MODULE:
            continue
        for cast, window in windows.items():
            view, key = cast.all_input_nodes[0], _as_seen(format, window).key
            cast.target, cast.args = copies.pack_weight, (*cast.args, key)
            builder.set_value(cast, retype(value(view), key), like=view)
            context.formats[steady[cast]], context.windows[cast] = format, window
