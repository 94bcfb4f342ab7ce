"""How a graph that has been through the passes reads a weight."""

import enum
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxcast.analysis import nodes, weight_casts
from fxcast.analysis.loops import Loop, is_loop
from fxcast.analysis.nodes import op_name
from fxcast.formats import PLAIN, Key
from fxcast.runtime import cache, casts, convolutions, copies, frozen, half, modules, scales, steps

_EMBEDDINGS = {
    F.embedding: (0, 1),
    torch.embedding: (1, 0),
    torch.ops.aten.embedding.default: (1, 0),
}
"""The positions of the indices and of the table."""
_SOURCES: dict[Any, tuple[int, ...]] = {
    half.linear: (1,),
    half.matmul: (1,),
    casts.reuse: (0,),
    casts.traced_dtype: tuple(range(8)),
    casts.half_or_source: (1,),
    copies.window: (1, 2),
    scales.enter: (0,),
    scales.leave_linear: (1,),
    convolutions.leave_convolution: (1,),
    modules.state_or_zeros: (2,),
}
"""Where a weight is given beside its copy: for its shape, or as the place for its gradient."""


class Kind(enum.Enum):
    HALF = enum.auto()
    ROWS = enum.auto()
    """As the table of an embedding."""
    ROUNDED_ROWS = enum.auto()
    """The same, and the rows are rounded before anything reads them."""
    FLOAT = enum.auto()


class Read(NamedTuple):
    kind: Kind
    key: Key = PLAIN.key
    is_fetched: bool = False
    """Whether the graph asks for the copy, and does not round the weight itself."""


def indices_of(user: Node, table: Node) -> Node | None:
    """What `user` looks up, if it does no more with `table` than that."""
    if user.target not in _EMBEDDINGS or nodes.option(user, "max_norm") is not None:
        return None
    indices, weight = _EMBEDDINGS[user.target]
    if nodes.argument(user, weight, "weight") is not table:
        return None
    return nodes.argument(user, indices, "input" if user.target is F.embedding else "indices")


def lookup(user: Node) -> Read:
    """A table is read in float32 where the user has said so."""
    row = user.meta.get("fxcast_row")
    return Read(Kind.ROWS if row and row.reason == "on no list" else Kind.FLOAT)


def _source_positions(user: Node) -> tuple[int, ...]:
    if user.target is steps.opened:
        place = frozen.source_position(getattr(torch.ops.fxcast, str(user.args[0])))
        return () if place is None else (place + 1,)
    place = frozen.source_position(user.target) if nodes.is_fxcast_op(user) else None
    return _SOURCES.get(user.target, ()) if place is None else (place,)


def _inside(user: Node, weight: Node) -> list[Node]:
    """The placeholders by which the body of a loop or of a checkpoint gets `weight`."""
    if is_loop(user):
        pairs: Any = Loop(user).operands().items()
    elif op_name(user) == "tag_activation_checkpoint":
        placeholders = nodes.attribute(user.all_input_nodes[0]).graph.find_nodes(op="placeholder")
        pairs = zip(placeholders, user.args[1:], strict=True)
    else:
        return []
    return [inner for inner, outer in pairs if outer is weight]


def _passed_on(user: Node, weight: Node) -> list[Node]:
    """The nodes that are `weight` under another name, or a view of it."""
    args: Any = user.args
    if user.target in (casts.half_or_source, scales.enter):
        results = args[0] if user.target is casts.half_or_source else [None, *args[1]]
        items: Any = (x for x in user.users if x.target is operator.getitem)
        return [item for item in items if results[item.args[1]] is weight]
    is_view = user.target not in _SOURCES and weight_casts.viewed(user) is weight
    return [user] if is_view else _inside(user, weight)


def reads_by(user: Node, weight: Node) -> Iterator[Read]:
    args: Any = user.args
    if user.target is cache.half_copies:
        index = args[0].index(weight)
        keys = [key for key, members in args[3] if tuple(members) == (index,)]
        yield Read(Kind.HALF, keys[0] if keys else PLAIN.key, is_fetched=True)
    elif user.target in (casts.narrow, copies.pack_weight):
        yield Read(Kind.HALF, *args[2:])
    elif indices_of(user, weight):
        yield lookup(user)
    elif others := _passed_on(user, weight):
        for read in (read for other in others for read in reads(other)):
            # A format is that of the view, and a view of a table is widened whole.
            is_view = others == [user]
            yield Read(Kind.HALF if read.kind is Kind.HALF else Kind.FLOAT) if is_view else read
    elif weight in nodes.value_operands(user):
        places = {key for key, x in nodes.arguments(user).items() if weight in nodes.nodes_in(x)}
        if not places.issubset(_source_positions(user)):
            yield Read(Kind.FLOAT)


def reads(weight: Node) -> Iterator[Read]:
    for user in weight.users:
        yield from reads_by(user, weight)
