"""Hand a call that one route cannot serve to the next, and remember that for calls like it.

Nothing is remembered unless a later route succeeds, since only that shows that the route was at
fault and not the call. Running out of memory is no fault of a route.
"""

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch

from fxcast.errors import warn

_log = logging.getLogger(__name__)

# Only CUDA's caching allocator raises a type of its own.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|not enough memory|can(no|')t allocate memory|bad_alloc|alloc(ation)?_failed",
    re.IGNORECASE,
)


class Described(Protocol):
    def describe(self) -> str: ...


Route = TypeVar("Route", bound=Described)
Result = TypeVar("Result")


class Calls(NamedTuple):
    """A class of calls that a route is taken to serve alike."""

    op: str
    device: str
    layer: str
    """What is called, in the words of the report."""
    details: Hashable
    """Dtypes, options and sizes. Lengths and batches count to the nearest power of two."""


class Failure(NamedTuple):
    route: str
    successor: str
    cause: str


failures: dict[tuple[Calls, Described], Failure] = {}

detours: dict[Calls, str] = {}
"""The route that took over, after a failure or a timing."""


def is_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or _OUT_OF_MEMORY.search(str(error)) is not None
        or is_out_of_memory(error.__cause__)
    )


def record(calls: Calls, route: Described, successor: Described, error: Exception) -> None:
    failure = Failure(route.describe(), successor.describe(), f"{type(error).__name__}: {error}")
    is_new = all(known.cause != failure.cause for known in list(failures.values()))
    failures[calls, route], detours[calls] = failure, failure.successor
    _log.info("%s on %s fell back from %s to %s: %s", calls.layer, calls.device, *failure)
    if is_new:
        warn(
            f"fxcast cannot run its {calls.device} kernel for {calls.layer}. Calls like this one "
            f"take the slower {failure.successor} route instead. `python -m fxcast` checks every "
            f"kernel. Cause: {failure.cause}"
        )


def first_that_works(
    routes: Sequence[Route], run: Callable[[Route], Result], classify: Callable[[], Calls]
) -> Result:
    """`run` the routes in turn. The last is the reference, whose errors are the caller's."""
    errors = []
    for route in routes:
        is_last = route is routes[-1]
        if failures and not is_last and (classify(), route) in failures:
            continue
        try:
            result = run(route)
            break
        except Exception as error:
            if is_last or is_out_of_memory(error):
                raise
            errors.append((route, error))
    while errors:
        failed, cause = errors.pop(0)
        record(classify(), failed, route, cause)
    return result
