"""Find a small set of ops to pin, in far fewer runs than there are ops.

Roundings are close to independent, so the square of the error is about the sum of the squares that
each op gives when it alone runs in half. Groups of ops are measured that way, and only those that
must go are split. The sum is just a guide: what is returned has been run.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)

# Enough to bisect down to three separate ops. Further ones are pinned with their neighbours.
_STEPS_PER_LEVEL = 3


class Group(NamedTuple):
    members: tuple[int, ...]
    error: float
    """With these alone in half."""


class Search(Generic[Item]):
    def __init__(
        self, costs: Mapping[Item, float], error_with: Callable[[list[Item]], float], goal: float
    ) -> None:
        """`error_with` runs the model with some items pinned. Alike items should be neighbours."""
        self._items, self._costs = list(costs), list(costs.values())
        self._error_with, self._goal = error_with, goal
        self._budget = _STEPS_PER_LEVEL * len(costs).bit_length()

    def _cost(self, group: Group) -> float:
        return sum(self._costs[index] for index in group.members)

    def _alone(self, members: tuple[int, ...]) -> Group:
        others = [item for index, item in enumerate(self._items) if index not in members]
        return Group(members, self._error_with(others))

    def _split(self, group: Group) -> list[Group]:
        middle = len(group.members) // 2
        first, rest = self._alone(group.members[:middle]), group.members[middle:]
        # A difference is reliable only when it is most of the whole.
        if len(rest) > 1 and first.error < group.error / 2:
            return [first, Group(rest, math.sqrt(group.error**2 - first.error**2))]
        return [first, self._alone(rest)]

    def _expected_count(self, ranked: Sequence[Group]) -> int:
        errors = [group.error for group in ranked]
        return next(n for n in range(1, len(ranked) + 1) if math.hypot(*errors[n:]) <= self._goal)

    def _rank(self, error: float) -> list[Group]:
        """Groups that cover the items, with those that give most error for their cost first."""
        ranked = [Group(tuple(range(len(self._items))), error)]
        for _ in range(self._budget):
            to_pin = ranked[: self._expected_count(ranked)]
            largest = max(to_pin, key=lambda group: len(group.members))
            if len(largest.members) == 1:
                break
            ranked.remove(largest)
            ranked += self._split(largest)
            ranked.sort(key=lambda group: -group.error / math.sqrt(self._cost(group)))
        return ranked

    def run(self, error: float) -> dict[Item, Group]:
        """The items to pin, given the error with none pinned. All of them, if nothing less does."""
        ranked = self._rank(error)

        def first(count: int) -> dict[Item, Group]:
            return {self._items[i]: group for group in ranked[:count] for i in group.members}

        too_few, enough = 0, len(ranked)
        expected = self._expected_count(ranked)
        guesses = [expected, expected - 1, expected + 1]
        while enough - too_few > 1:
            count = next((n for n in guesses if too_few < n < enough), (too_few + enough) // 2)
            if self._error_with(list(first(count))) <= self._goal:
                enough = count
            else:
                too_few = count
        return self._shrink(first(enough)) if enough > expected else first(enough)

    def _shrink(self, pins: dict[Item, Group]) -> dict[Item, Group]:
        """Where ops fail only together the sum misleads, so try leaving out ever smaller parts."""
        size, runs = len(pins), 0
        while size := size // 2:
            items = list(pins)
            for start in range(0, len(items), size):
                if runs == self._budget:
                    return pins
                kept = {x: pins[x] for x in pins if x not in items[start : start + size]}
                runs += 1
                if kept and self._error_with(list(kept)) <= self._goal:
                    pins = kept
        return pins
