"""How a program's nests become Triton's tiles, and which of its buffers stay in registers.

A tile has a power of two of lanes along each axis. One that would be too large for the registers is
walked in blocks.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fxcast.kernels.scan.program import Access, Buffer, Nest, Program, Role

_WARP, _MOST_WARPS = 32, 8
"""With eight warps a thread may have all 255 registers."""
_MOST_LANES = 8 * _WARP * _MOST_WARPS


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Axis(NamedTuple):
    size: int
    lanes: int
    start: str = ""
    """The variable of the loop that walks it, if one block does not cover it."""


Tile = tuple[Axis, ...]


def tile_of(shape: tuple[int, ...]) -> Tile:
    axes, room = list[Axis](), _MOST_LANES
    for place, size in reversed(list(enumerate(shape))):
        lanes = min(_power_of_two(size), room)
        axes.insert(0, Axis(size, lanes, f"start{place}" if lanes < size else ""))
        room //= lanes
    return tuple(axes)


def lanes_of(axes: Iterable[Axis]) -> list[int]:
    return [axis.lanes for axis in axes]


class Region(NamedTuple):
    """Uses with the same one reach the same elements, and a reshape turns one into another."""

    buffer: Buffer
    offset: int
    sizes_and_strides: tuple[tuple[int, int], ...]


class Use(NamedTuple):
    tile: Tile
    access: Access

    def squeezed(self) -> "Use":
        """Without the axes along which it stands still."""
        axes = tuple(itertools.compress(self.tile, self.access.strides))
        return Use(axes, self.access._replace(strides=tuple(filter(None, self.access.strides))))

    def is_walked(self) -> bool:
        return any(axis.start for axis in self.squeezed().tile)

    def order(self) -> list[int]:
        """Of its axes, from the outermost in memory."""
        return sorted(range(len(self.tile)), key=lambda axis: -abs(self.access.strides[axis]))

    def region(self) -> Region:
        use, runs = self.squeezed(), list[tuple[int, int]]()
        for axis in use.order():
            (size, lanes, _), stride = use.tile[axis], use.access.strides[axis]
            if runs and size == lanes and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return Region(use.access.buffer, use.access.offset, tuple(runs))

    def overlaps(self, other: "Use") -> bool:
        shape, other_shape = ([axis.size for axis in use.tile] for use in (self, other))
        return self.access.overlaps(shape, other.access, other_shape)


def uses_in(nests: Iterable[Nest]) -> Iterator[Use]:
    for shape, stores in nests:
        tile = tile_of(shape)
        yield from (Use(tile, access) for store in stores for access in store.accesses())


def _nests(program: Program) -> list[Nest]:
    return [nest for stage in program.stages for nest in stage.nests]


def warps(program: Program) -> int:
    """One lane for each thread, as far as that goes, because a step is all latency.

    A tile of some size then falls on the same threads in any program. So backward adds up a sum
    that it computes again in the order in which forward did.
    """
    lanes = (math.prod(lanes_of(tile_of(nest.shape))) for nest in _nests(program))
    return min(max(max(lanes, default=0) // _WARP, 1), _MOST_WARPS)


def registers(uses: Iterable[Use], warps: int) -> int:
    """That each thread needs for these."""
    return sum(-(-math.prod(lanes_of(use.squeezed().tile)) // (_WARP * warps)) for use in uses)


def held(program: Program) -> dict[Region, Use]:
    """The regions that a variable holds, each in the form of its first use.

    A buffer is left in memory if it is read in other pieces than it is written in.
    """
    by_buffer = collections.defaultdict[Buffer, dict[Region, Use]](dict)
    walked = set[Buffer]()
    for use in uses_in(_nests(program)):
        by_buffer[use.access.buffer].setdefault(use.region(), use.squeezed())
        if use.is_walked():
            walked.add(use.access.buffer)
    return {
        region: use
        for buffer, regions in by_buffer.items()
        if buffer.role in (Role.STATE, Role.TOTAL, Role.TEMPORARY) and buffer not in walked
        if not any(
            one.overlaps(other) for one, other in itertools.combinations(regions.values(), 2)
        )
        for region, use in regions.items()
    }
