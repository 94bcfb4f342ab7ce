"""The calls that make one tensor of a loop's outputs."""

from collections.abc import Callable
from typing import Any

import torch

from fxcast.capture.loops import dynamo, lists
from fxcast.capture.loops.calls.call import ZERO, Call, Handler, is_iterator
from fxcast.capture.loops.dynamo import Variable, emit, symbolic
from fxcast.capture.loops.lists import Block, Outputs
from fxcast.capture.loops.sequences import Lazy
from fxcast.ops.scan.layouts import order_of


def _parts_of(sequence: Variable) -> tuple[lists.Part, ...] | None:
    if symbolic(sequence, Outputs):
        return sequence.parts if lists.are_tensors(sequence.parts) else None
    is_stacked = (
        symbolic(sequence, Lazy) and not is_iterator(sequence) and sequence.current().stacked
    )
    return (Block(sequence.current().stacked()),) if is_stacked else None


def _joining(join: Callable[..., Variable], new_dims: int) -> Handler:
    def joined(call: Call, tensors: Variable, dim: Variable = ZERO, axis: Variable = None) -> Any:
        if not (parts := _parts_of(tensors)):
            return None
        index = dynamo.int_in(dim if axis is None else axis)
        ranks = {lists.example_of(part).dim() + new_dims for part in parts}
        if index is None or len(ranks) > 1 or not -(rank := ranks.pop()) <= index < rank:
            return None
        return join(parts, index % rank)

    return joined


def _along(dim: int) -> Handler:
    """`vstack` and `hstack`, for items that have rows and columns already."""

    def joined(call: Call, tensors: Variable) -> Any:
        parts = _parts_of(tensors)
        has_dims = parts and all(lists.example_of(part).dim() > 1 for part in parts)
        return lists.cat(parts, dim) if parts and has_dims else None

    return joined


def _sum(call: Call, iterable: Variable) -> Any:
    parts = _parts_of(iterable)
    if (
        not parts
        or not lists.are_alike(parts)
        or not lists.example_of(parts[0]).is_floating_point()
    ):
        return None
    first = lists.example_of(parts[0])
    total = emit("sum", lists.stack(parts, 0), 0, dtype=first.dtype)
    return dynamo.reordered(emit("contiguous", total), order_of(first))


FUNCTIONS: dict[Any, Handler] = {
    sum: _sum,
    torch.stack: _joining(lists.stack, 1),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _joining(lists.cat, 0)),
    torch.vstack: _along(0),
    torch.hstack: _along(1),
}
