"""Locks that a forked child can take."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A fork waits for it. A child has one thread, so none there could release it or finish."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
