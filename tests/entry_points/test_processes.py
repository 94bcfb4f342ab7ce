import multiprocessing
import threading
import time

import pytest
import torch
from torch._inductor.async_compile import AsyncCompile

import fxcast
from fxcast.ops.routes import tuning
from fxcast.runtime import cache
from fxcast.torch_internals import patches
from tests.marks import slow
from tests.programs import error


def succeeds_in_a_child(function, *args, method="fork", seconds=20):
    child = multiprocessing.get_context(method).Process(target=function, args=args)
    child.start()
    child.join(seconds)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("lock", [cache._store.lock, patches._lock, tuning._lock])
def test_a_child_can_take_a_lock_that_another_thread_held_at_the_fork(lock):
    is_held = threading.Event()

    def hold():
        with lock:
            is_held.set()
            time.sleep(0.2)

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    assert succeeds_in_a_child(lock.acquire)
    holder.join()


def test_a_child_gets_its_own_threads_to_compile_with():
    def build():
        return AsyncCompile.pool().submit(time.sleep, 0).result()

    with torch._inductor.config.patch(compile_threads=2):
        build()
        time.sleep(0.1)  # The pool starts no new thread while it counts one as idle.
        assert succeeds_in_a_child(build)


def load(model, state):
    model.load_state_dict(state)


@pytest.mark.parametrize("method", ["spawn", slow("forkserver")])
def test_another_process_shares_a_frozen_models_weights(method):
    model, other, x = torch.nn.LSTM(16, 16), torch.nn.LSTM(16, 16), torch.randn(3, 2, 16)
    fxcast.freeze(model, (x,))
    assert succeeds_in_a_child(load, model, other.state_dict(), method=method, seconds=120)
    assert 0 < error(model(x)[0], other(x)[0]) < 2e-3
