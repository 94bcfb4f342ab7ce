"""Whether two cores share a cache. A virtual machine's host can change that at any time."""

import time

from benchmarks.native import c_function

_PAUSE_SECONDS = 0.2
_PATIENCE_SECONDS = 600


def latency() -> float:
    """The nanoseconds that a cache line takes to pass between two cores."""
    return c_function("latency.c", "nanoseconds_per_pass")()


def wait_for(max_latency: float) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := latency()) <= max_latency:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"the cores stayed over {max_latency:g} ns apart, and are now at {found:.0f}. "
                "Raise --max-latency, or leave it out"
            )
        time.sleep(_PAUSE_SECONDS)
