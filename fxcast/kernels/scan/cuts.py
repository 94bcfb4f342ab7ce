"""Choose two axes: the rows, of which a program serves any number, and the parts of a row."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxcast.formats.panels import WIDTH
from fxcast.kernels.scan import values
from fxcast.kernels.scan.axes import Axes, Axis, row_shape
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.values import Kind, Value, Varying

_MOST_UNDIVIDED = 1 << 16
"""A larger value in one piece is better off with torch's kernels, which use all threads."""
_MOST_REPETITION = 4
"""Each piece computes the values that lack the axis, which may multiply the work by this."""


class Grain(NamedTuple):
    """The pieces that suit a generator."""

    part_size: int
    """Where it can be, a row is cut into parts of this many elements."""
    alignment: int = WIDTH
    """Each part's run of elements is a multiple of this."""
    least_part_size: int = 1
    takes_large_pieces: bool = True
    """A few keep a CPU's threads busy, but leave most of a GPU idle."""


class _Candidate(NamedTuple):
    axis: Axis
    state: Value

    @property
    def dim(self) -> int:
        return self.axis.dims[self.state]

    @property
    def varies(self) -> bool:
        return isinstance(self.state.shape[self.dim], Varying)

    def with_count(self, count: int) -> Axis:
        return dataclasses.replace(self.axis, count=count) if count > 1 else Axis()


def _work(value: Value) -> int:
    depth = value.operands[0].shape[-1] if value.kind is Kind.PRODUCT else 1
    return values.volume(value) * depth * (value.kind in (Kind.MAP, Kind.PRODUCT))


def _repeats_little(axis: Axis, order: Sequence[Value]) -> bool:
    repeated = sum(_work(value) for value in order if value not in axis.dims)
    return repeated * (axis.count - 1) <= (_MOST_REPETITION - 1) * sum(map(_work, order))


def _rows(candidates: Sequence[_Candidate], has_products: bool) -> Iterator[Axis]:
    """What looks like the batch. The last dimension is better left to the lanes of a vector."""
    first = next((x.state for x in candidates if x.state.rank > 1), None)
    for x in candidates:
        is_outer = x.state is first and x.dim < x.state.rank - 1
        if is_outer and (x.dim == 0 or x.varies or has_products):
            yield x.axis
    for x in candidates:
        if has_products:
            yield x.axis
        elif x.state.rank == 1 and x.varies and first is None:
            yield x.with_count(x.axis.count // (1 if x.axis.count % WIDTH else WIDTH))


def _parts(candidates: Sequence[_Candidate], rows: Axis, grain: Grain) -> Iterator[Axis]:
    """The fewest that make a large state no larger than `grain.part_size`, if any do."""
    for x in sorted(candidates, key=lambda x: -values.volume(x.state)):
        if rows.dims.items().isdisjoint(x.axis.dims.items()):
            size = values.volume(x.state) // (rows.count if x.state in rows.dims else 1)
            inside, most = math.prod(x.state.shape[x.dim :]), x.axis.count
            possible = range(2, min(most, size // grain.least_part_size) + 1)
            divisors = (n for n in possible if most % n == 0)
            counts = [1, *(n for n in divisors if inside // n % grain.alignment == 0)]
            yield x.with_count(next((n for n in counts if size <= n * grain.part_size), counts[-1]))


def choose(updates: dict[Value, Value], outputs: Sequence[Value], grain: Grain) -> list[Axis]:
    axes = Axes(updates, outputs)
    candidates = [_Candidate(axis, x) for x in updates or outputs for axis in axes.of(x)]
    has_products = any(value.kind is Kind.PRODUCT for value in axes.order)

    def first_of(choices: Iterator[Axis]) -> Axis:
        return next((axis for axis in choices if _repeats_little(axis, axes.order)), Axis())

    rows = first_of(_rows(candidates, has_products))
    parts = Axis() if has_products else first_of(_parts(candidates, rows, grain))
    if max(math.prod(row_shape(value, [rows, parts])) for value in axes.order) > _MOST_UNDIVIDED:
        if rows.count == parts.count == 1:
            raise Unsupported("it is large, and cannot be cut into rows that are independent")
        if not grain.takes_large_pieces:
            raise Unsupported("its rows are large, and cannot be cut into parts that are small")
    return [rows, parts]
