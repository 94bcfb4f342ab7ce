"""The description of a step: loops over one row's values, and products between them.

All arithmetic is in float32. A bool is 0 or 1, and rounding to half is an op like any other.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Unsupported(Exception):
    """Its text completes "the step is not fused, because ..."."""


class Role(enum.Enum):
    STATE = "state"
    """Float32. The kernel finds the first state there, and leaves the last."""
    TOTAL = "total"
    """A state that is only added to, and is summed over the rows afterwards. Rows may share one."""
    INPUT = "input"
    OUTPUT = "output"
    LEFT = "left"
    """The left operand of a product, as `[height][depth]`. Its dtype holds each value exactly."""
    SUMS = "sums"
    """The result of a product, as `[height][pitch]`, in float32."""
    TEMPORARY = "temporary"


OPERANDS = (Role.STATE, Role.TOTAL, Role.INPUT, Role.OUTPUT)
"""The caller has a tensor for each of these."""


class Buffer(NamedTuple):
    number: int
    role: Role
    size: int
    """The elements from one row's first to its last."""
    dtype: torch.dtype = torch.float32

    @property
    def name(self) -> str:
        return f"{self.role.value}{self.number}"


class Access(NamedTuple):
    """One element of a buffer for each point of a nest. A stride may be zero or negative."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]

    def span(self, shape: Sequence[int]) -> tuple[int, int]:
        """The first and the last element that it reaches in a nest of `shape`."""
        ends = [(size - 1) * stride for size, stride in zip(shape, self.strides, strict=True)]
        first = self.offset + sum(end for end in ends if end < 0)
        return first, first + sum(map(abs, ends))

    def overlaps(self, shape: Sequence[int], other: "Access", other_shape: Sequence[int]) -> bool:
        if self.buffer != other.buffer:
            return False
        (first, last), (other_first, other_last) = self.span(shape), other.span(other_shape)
        return first <= other_last and other_first <= last


class Apply(NamedTuple):
    op: str
    """A key of `pointwise.OPS`."""
    operands: tuple["Expression", ...]


Expression = Access | Apply | float


def reads(expression: Expression) -> Iterator[Access]:
    if isinstance(expression, Access):
        yield expression
    elif isinstance(expression, Apply):
        for operand in expression.operands:
            yield from reads(operand)


def with_reads(expression: Expression, change: Callable[[Access], Access]) -> Expression:
    if isinstance(expression, Apply):
        return Apply(expression.op, tuple(with_reads(x, change) for x in expression.operands))
    return change(expression) if isinstance(expression, Access) else expression


class Store(NamedTuple):
    target: Access
    value: Expression
    reduction: str | None = None
    """A key of `pointwise.REDUCTIONS`. It runs along the axes on which the target has no stride."""

    def accesses(self) -> list[Access]:
        return [self.target, *reads(self.value)]

    def with_accesses(self, change: Callable[[Access], Access]) -> "Store":
        return Store(change(self.target), with_reads(self.value, change), self.reduction)


class Nest(NamedTuple):
    """At each point of `shape` the stores run in order. No point reads what another one writes."""

    shape: tuple[int, ...]
    stores: tuple[Store, ...]


class Product(NamedTuple):
    """`sums = left @ weight`, for all rows at once."""

    weight: int
    """Its place among the call's weights. It is `[depth, columns]`, in any of `fxcast.formats`."""
    left: Buffer
    sums: Buffer
    depth: int
    columns: int

    @property
    def height(self) -> int:
        return self.left.size // self.depth

    @property
    def pitch(self) -> int:
        return self.sums.size // self.height


class Stage(NamedTuple):
    """Each row runs the nests in order. Then come the products, none of which waits for another."""

    nests: tuple[Nest, ...]
    products: tuple[Product, ...]


class Lifetime(enum.Enum):
    """How long a temporary's values are needed."""

    POINT = enum.auto()
    """One nest writes and reads each at one point, so a register holds it."""
    STAGE = enum.auto()
    STEP = enum.auto()


@dataclasses.dataclass(frozen=True)
class Program:
    buffers: tuple[Buffer, ...]
    """In the order of their numbers, with the operands first."""
    stages: tuple[Stage, ...]

    @functools.cached_property
    def operands(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role in OPERANDS]

    @functools.cached_property
    def products(self) -> list[Product]:
        return [product for stage in self.stages for product in stage.products]

    @functools.cached_property
    def lifetimes(self) -> dict[Buffer, Lifetime]:
        stages, points = (collections.defaultdict[Buffer, set[object]](set) for _ in range(2))
        for number, stage in enumerate(self.stages):
            for place, nest in enumerate(stage.nests):
                for store in nest.stores:
                    for access in store.accesses():
                        stages[access.buffer].add(number)
                        points[access.buffer].add((place, access))
                    if store.reduction:
                        points[store.target.buffer].add(None)

        def lifetime(buffer: Buffer) -> Lifetime:
            if len(stages[buffer]) > 1:
                return Lifetime.STEP
            return Lifetime.STAGE if len(points[buffer]) > 1 else Lifetime.POINT

        return {x: lifetime(x) for x in self.buffers if x.role is Role.TEMPORARY}


Kernel = Callable[[Sequence[Tensor], Sequence[Tensor], int, bool], None]
"""Runs a program, from its operands, its weights, the length and whether time runs backwards.

Each operand is `[steps, rows, parts, size]`, with a last stride of 1. Each row and each part is a
run of the program on its own. An input has no stride along what it does not depend on, and a state
has one step. A program with products has one part.
"""
