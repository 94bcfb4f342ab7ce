"""Turn one row's values into stores and products.

A value stays an expression over strided reads for as long as it can, so views cost nothing. It is
stored only where it would otherwise be computed twice.
"""

import collections
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from fxcast.formats.panels import WIDTH
from fxcast.kernels.scan import values
from fxcast.kernels.scan.program import (
    Access,
    Apply,
    Buffer,
    Expression,
    Nest,
    Product,
    Role,
    Store,
    reads,
    with_reads,
)
from fxcast.kernels.scan.values import Kind, Shape, Value, Window

Statement = Nest | Product


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """With the dimensions of `order` from the outermost in memory. One of size 1 has no stride."""
    strides, inside = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], inside = inside * (shape[dim] > 1), inside * shape[dim]
    return tuple(strides)


def _order_in_memory(shape: Shape, accesses: Sequence[Access]) -> list[int]:
    """That of the access which reaches the most elements. Dimensions it lacks keep their place."""

    def reach(access: Access) -> int:
        return math.prod(size for size, stride in zip(shape, access.strides, strict=True) if stride)

    strides = max(accesses, key=reach).strides if accesses else ()
    placed = [dim for dim, stride in enumerate(strides) if stride]
    moved = dict(zip(placed, sorted(placed, key=lambda dim: -abs(strides[dim])), strict=True))
    return [moved.get(dim, dim) for dim in range(len(shape))]


def _picking(dims: Sequence[int]) -> Callable[[Access], Access]:
    return lambda access: access._replace(strides=tuple(access.strides[dim] for dim in dims))


def _through(access: Access, window: Window, shape: Shape) -> Access:
    strides, stride = list(access.strides), access.strides[window.dim]
    strides[window.dim] = stride * window.step * (shape[window.dim] > 1)
    return Access(access.buffer, access.offset + window.start * stride, tuple(strides))


def _reshaped(access: Access, before: Shape, after: Shape) -> Access:
    """Raises ValueError where no strides describe it."""
    runs: list[list[int]] = []  # The sizes and strides of dimensions that follow on each other.
    for size, stride in zip(before, access.strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    strides = []
    for size in after:
        if size > 1 and runs[0][0] % size:
            raise ValueError(after)
        if size > 1:
            runs[0][0] //= size
        strides.append(runs[0][0] * runs[0][1] if size > 1 else 0)
        runs = runs[1:] if runs and runs[0][0] == 1 else runs
    return access._replace(strides=tuple(strides))


def _is_stored(expression: Expression) -> bool:
    """Or costs nothing to compute again."""
    return not isinstance(expression, Apply) or not any(reads(expression))


class Row(NamedTuple):
    shape: Shape
    expression: Expression


class Lowering:
    def __init__(self, operands: Sequence[Buffer], shape_of: Callable[[Value], Shape]) -> None:
        self.buffers, self.statements = list(operands), list[Statement]()
        self._shape_of, self._rows = shape_of, dict[Value, Row]()

    def run(self, inputs: dict[Value, Access], targets: Sequence[tuple[Value, Access]]) -> None:
        """Store each value of `targets`. States come last, when nothing needs the old ones."""
        order = values.in_order([value for value, _ in targets])
        demand = collections.defaultdict[Value, Fraction](Fraction)
        for value, _ in targets:
            demand[value] += 1
        for value in order:
            for operand in value.operands:
                part = Fraction(values.volume(value), values.volume(operand))
                demand[operand] += part if value.kind is Kind.SLICE else 1
        for value in order:
            shape = self._shape_of(value)
            row = Row(shape, inputs[value] if value in inputs else self._lower(value, shape))
            self._rows[value] = self._stored(row) if demand[value] > 1 else row
        updates = []
        for value, target in targets:
            row, role = self._rows[value], target.buffer.role
            if role is Role.STATE and row.expression != target:
                updates.append((target, self._apart_from_states(row)))
            elif role is not Role.STATE:
                self._store(target, row)
        for target, row in updates:
            self._store(target, row)

    def _new(self, role: Role, size: int, dtype: torch.dtype = torch.float32) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), role, size, dtype))
        return self.buffers[-1]

    def _store(self, target: Access, row: Row, reduction: str | None = None) -> None:
        store = Store(target, row.expression, reduction)
        dims = [d for d in _order_in_memory(row.shape, store.accesses()) if row.shape[d] > 1]
        shape = tuple(row.shape[dim] for dim in dims)
        self.statements.append(Nest(shape, (store.with_accesses(_picking(dims)),)))

    def _copy(self, row: Row, shape: Shape, reduction: str | None = None) -> Access:
        order = _order_in_memory(row.shape, list(reads(row.expression)))
        target = Access(self._new(Role.TEMPORARY, math.prod(shape)), 0, dense_strides(shape, order))
        self._store(target, row, reduction)
        return target

    def _stored(self, row: Row) -> Row:
        return row if _is_stored(row.expression) else Row(row.shape, self._copy(row, row.shape))

    def _apart_from_states(self, row: Row) -> Row:
        is_apart = all(x.buffer.role is not Role.STATE for x in reads(row.expression))
        return row if is_apart else Row(row.shape, self._copy(row, row.shape))

    def _broadcast(self, row: Row, shape: Shape) -> Expression:
        if math.prod(row.shape) < math.prod(shape):
            row = self._stored(row)
        padding = (0,) * (len(shape) - len(row.shape))
        return with_reads(row.expression, lambda x: x._replace(strides=padding + x.strides))

    def _reshape(self, row: Row, shape: Shape) -> Expression:
        try:
            return with_reads(row.expression, lambda x: _reshaped(x, row.shape, shape))
        except ValueError:
            buffer = self._new(Role.TEMPORARY, math.prod(shape))
            self._store(Access(buffer, 0, dense_strides(row.shape)), row)
            return Access(buffer, 0, dense_strides(shape))

    def _assemble(self, parts: Sequence[Row], windows: Sequence[Window], shape: Shape) -> Access:
        whole = Access(self._new(Role.TEMPORARY, math.prod(shape)), 0, dense_strides(shape))
        for part, window in zip(parts, windows, strict=True):
            self._store(_through(whole, window, part.shape), part)
        return whole

    def _multiply(self, value: Value, row: Row, shape: Shape) -> Access:
        padded = (*shape[:-1], -(-shape[-1] // WIDTH) * WIDTH)  # Tiles store whole panels.
        left = self._new(Role.LEFT, math.prod(row.shape), value.operands[0].dtype)
        sums = self._new(Role.SUMS, math.prod(padded))
        self._store(Access(left, 0, dense_strides(row.shape)), row)
        self.statements.append(Product(value.detail, left, sums, row.shape[-1], shape[-1]))
        return Access(sums, 0, (*dense_strides(padded)[:-1], int(shape[-1] > 1)))

    def _lower(self, value: Value, shape: Shape) -> Expression:
        operands = [self._rows[operand] for operand in value.operands]
        match value.kind, operands:
            case Kind.NUMBER, _:
                return value.detail
            case Kind.MAP, _:
                broadcast = tuple(self._broadcast(row, shape) for row in operands)
                return Apply(value.detail, broadcast) if value.detail else broadcast[0]
            case Kind.REDUCE | Kind.PEAK, [row] if row.shape == shape:
                return row.expression
            case Kind.REDUCE | Kind.PEAK, [row]:
                return self._copy(row, shape, value.detail)
            case Kind.RESHAPE, [row]:
                return self._reshape(row, shape)
            case Kind.PERMUTE, [row]:
                return with_reads(row.expression, _picking(value.detail))
            case Kind.SLICE, [row]:
                return with_reads(row.expression, lambda x: _through(x, value.detail, shape))
            case Kind.ASSEMBLE, _:
                return self._assemble(operands, value.detail, shape)
            case Kind.PRODUCT, [row]:
                return self._multiply(value, row, shape)
        raise AssertionError(value.kind)
