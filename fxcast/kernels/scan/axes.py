"""Find the dimensions along which a step falls apart into rows that never meet.

Nothing says which dimension is the batch, so dimensions are followed from op to op. An axis is a
set of them that can all be cut into the same number of pieces. A sum along it is no obstacle if
what follows is linear, as with a parameter's gradient: each row then has a share of the result.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from fxcast.kernels.scan import values
from fxcast.kernels.scan.values import Kind, Value

Dimension = tuple[Value, int]
_BROADCASTING = (Kind.INPUT, Kind.NUMBER, Kind.MAP)
_LINEAR = (None, "neg", "add", "sub", "to_float16", "to_bfloat16")


@dataclasses.dataclass(frozen=True)
class Axis:
    count: int = 1
    dims: dict[Value, int] = dataclasses.field(default_factory=dict)
    """A value without one is the same in every piece, unless it is among the `shares`."""
    shares: Collection[Value] = ()
    """Each piece has a value of the full shape, and the true value is their sum."""


def _is_linear(value: Value, shares: Collection[Value]) -> bool:
    """Whether the shares of its operands give shares of `value`."""
    is_share = [x in shares for x in value.operands]
    if value.kind is Kind.REDUCE:
        return value.detail == "sum"
    if value.kind is Kind.MAP and value.detail not in _LINEAR:
        is_scaled = is_share == [True, False] and value.detail in ("mul", "div")
        return is_scaled or (is_share == [False, True] and value.detail == "mul")
    return all(x in shares or values.is_zero(x) for x in value.operands)


class Axes:
    def __init__(self, updates: dict[Value, Value], outputs: Sequence[Value]) -> None:
        """`updates` has the next value of each state."""
        self._updates, self._results = updates, [*updates, *outputs]
        self.order = values.in_order([*self._results, *updates.values()])
        self._neighbours = collections.defaultdict[Dimension, list[Dimension]](list)
        self._blocked, self._sums = set[Dimension](), list[tuple[Dimension, Value]]()
        for value in self.order:
            self._note(value)
        for state, update in updates.items():
            for dim in range(state.rank):
                self._join((state, dim), (update, dim))

    def _join(self, one: Dimension, other: Dimension) -> None:
        self._neighbours[one].append(other)
        self._neighbours[other].append(one)

    def _note(self, value: Value) -> None:
        for place, operand in enumerate(value.operands):
            links = values.links(value, place)
            for dim in range(operand.rank):
                if dim in links:
                    self._join((operand, dim), (value, links[dim]))
                elif value.kind is Kind.REDUCE and value.detail == "sum":
                    self._sums.append(((operand, dim), value))
                elif value.kind is not Kind.PEAK:
                    self._blocked.add((operand, dim))
            if value.kind not in _BROADCASTING:
                unlinked = set(range(value.rank)) - set(links.values())
                self._blocked.update((value, dim) for dim in unlinked)

    def _connected(self, start: Dimension) -> set[Dimension]:
        found, waiting = {start}, [start]
        while waiting:
            new = set(self._neighbours[waiting.pop()]) - found
            found |= new
            waiting += new
        return found

    def _shares(self, dimensions: Collection[Dimension]) -> set[Value] | None:
        """None if something needs the whole of a sum."""
        found, count = {total for summed, total in self._sums if summed in dimensions}, 0
        sums = set(found)
        while count < (count := len(found)):
            for value in self.order:
                if value.kind is not Kind.PEAK and not found.isdisjoint(value.operands):
                    found.add(value)
            found.update(state for state, update in self._updates.items() if update in found)
        follows = (x for x in found - sums if x.kind is not Kind.INPUT)
        is_linear = all(_is_linear(value, found) for value in follows)
        stays = all(update in found for state, update in self._updates.items() if state in found)
        return found if is_linear and stays and found.isdisjoint(dict(dimensions)) else None

    def _axis(self, dimensions: set[Dimension]) -> Axis | None:
        dims, count = dict(dimensions), math.gcd(*(x.shape[dim] for x, dim in dimensions))
        if count == 1 or len(dims) < len(dimensions) or not self._blocked.isdisjoint(dimensions):
            return None
        shares = self._shares(dimensions)
        return None if shares is None else Axis(count, dims, shares)

    def _extended(self, axis: Axis) -> Axis:
        """To the recurrences that run beside it, and that each piece would otherwise run whole."""
        for value in self._results:
            for dim in range(value.rank):
                is_new = value not in axis.dims and value not in axis.shares
                if is_new and value.shape[dim] % axis.count == 0:
                    wider = self._axis({*axis.dims.items(), *self._connected((value, dim))})
                    axis = wider if wider and wider.count == axis.count else axis
        return axis

    def of(self, value: Value) -> Iterator[Axis]:
        """The axes among the dimensions of `value`, each cut as finely as it can be."""
        axes = (self._axis(self._connected((value, dim))) for dim in range(value.rank))
        return map(self._extended, filter(None, axes))


def row_shape(value: Value, axes: Sequence[Axis]) -> values.Shape:
    shape = list(value.shape)
    for axis in axes:
        if value in axis.dims:
            shape[axis.dims[value]] //= axis.count
    return tuple(shape)
