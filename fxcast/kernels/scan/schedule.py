"""Put each statement as early as it may run, and into another's nest where that is safe."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fxcast.kernels.scan.lowering import Statement
from fxcast.kernels.scan.program import Access, Nest, Product, Stage, Store, reads


class _Use(NamedTuple):
    access: Access
    shape: tuple[int, ...]
    writes: bool
    reduces: bool = False

    def conflicts(self, other: "_Use") -> bool:
        one_writes = self.writes or other.writes
        return one_writes and self.access.overlaps(self.shape, other.access, other.shape)

    def is_at_one_point_with(self, other: "_Use") -> bool:
        is_same = (self.access, self.shape) == (other.access, other.shape)
        return is_same and not (self.reduces or other.reduces)


def _uses(statement: Statement) -> list[_Use]:
    if isinstance(statement, Product):
        pairs = (statement.left, False), (statement.sums, True)
        return [_Use(Access(x, 0, (1,)), (x.size,), writes) for x, writes in pairs]
    shape, (store,) = statement
    written = _Use(store.target, shape, writes=True, reduces=store.reduction is not None)
    return [written, *(_Use(access, shape, False) for access in set(reads(store.value)))]


class _Group:
    """A nest that is being filled, or with no shape the products that end a stage."""

    def __init__(self, shape: tuple[int, ...] | None) -> None:
        self.shape, self.uses = shape, list[_Use]()
        self.stores, self.products = list[Store](), list[Product]()

    def conflicts(self, uses: Iterable[_Use]) -> list[tuple[_Use, _Use]]:
        return [(new, old) for new in uses for old in self.uses if new.conflicts(old)]

    def takes(self, shape: tuple[int, ...] | None, uses: Iterable[_Use]) -> bool:
        pairs = self.conflicts(uses)
        return shape == self.shape and all(new.is_at_one_point_with(old) for new, old in pairs)


def _group_for(groups: list[_Group], shape: tuple[int, ...] | None, uses: list[_Use]) -> _Group:
    waits_for = (i for i in reversed(range(len(groups))) if groups[i].conflicts(uses))
    first = next(waits_for, -1)
    for place in range(max(first, 0), len(groups)):
        if groups[place].takes(shape, uses):
            return groups[place]
        if groups[place].shape is None and place > first:
            break
    else:
        place = len(groups)
    groups.insert(place, _Group(shape))
    return groups[place]


def _merged(shape: Sequence[int], stores: Sequence[Store]) -> Nest:
    """With one axis for neighbours that every access runs through in one stride."""
    accesses = [access.strides for store in stores for access in store.accesses()]
    inner = [
        axis
        for axis in range(len(shape))
        if axis + 1 == len(shape)
        or any(strides[axis] != shape[axis + 1] * strides[axis + 1] for strides in accesses)
    ]

    def merge(access: Access) -> Access:
        return access._replace(strides=tuple(access.strides[axis] for axis in inner))

    runs = zip([-1, *inner], inner, strict=False)
    sizes = tuple(math.prod(shape[outer + 1 : axis + 1]) for outer, axis in runs)
    return Nest(sizes, tuple(store.with_accesses(merge) for store in stores))


def schedule(statements: Iterable[Statement]) -> tuple[Stage, ...]:
    groups = list[_Group]()
    for statement in statements:
        uses = _uses(statement)
        group = _group_for(groups, statement.shape if isinstance(statement, Nest) else None, uses)
        group.uses += uses
        if isinstance(statement, Nest):
            group.stores += statement.stores
        else:
            group.products.append(statement)
    stages, nests = list[Stage](), list[Nest]()
    for group in groups:
        if group.shape is not None:
            nests.append(_merged(group.shape, group.stores))
        else:
            stages.append(Stage(tuple(nests), tuple(group.products)))
            nests.clear()
    return (*stages, Stage(tuple(nests), ()))
