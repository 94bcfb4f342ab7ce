import multiprocessing
import threading
import time

import pytest

from fxcast.ops.routes import tuning
from fxcast.runtime import cache
from fxcast.torch_internals import patches


@pytest.mark.parametrize("lock", [cache._store.lock, patches._lock, tuning._lock])
def test_a_child_can_take_a_lock_that_another_thread_held_at_the_fork(lock):
    is_held = threading.Event()

    def hold():
        with lock:
            is_held.set()
            time.sleep(0.2)

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    child = multiprocessing.get_context("fork").Process(target=lock.acquire)
    child.start()
    child.join(20)
    child.kill()
    holder.join()
    assert child.exitcode == 0
