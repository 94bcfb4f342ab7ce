import gc
import logging
import logging.handlers
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from fxcast.kernels.scan.program import Unsupported
from fxcast.ops import dispatch, fallback
from fxcast.ops.routes import tuning
from fxcast.ops.scan import registry

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# By default, Dynamo's many small objects keep the collector busy for a sixth of the time.
gc.set_threshold(50_000, 20, 20)

# Or each of the many Pythons that the tests start would compile fxcast and hypothesis again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, and so would the processes that they start.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_start():
    # All bare torch.nn modules share one Dynamo frame, and so one recompile limit.
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_fallback(request, monkeypatch):
    """Or a broken kernel would pass its tests on the route that took over from it."""

    def fail(calls, route, successor, error):
        raise pytest.fail.Exception(f"{route.describe()} fell back on {calls}") from error

    for module, name in ((fallback, "failures"), (fallback, "detours"), (tuning, "winners")):
        monkeypatch.setattr(module, name, {})
    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr(fallback, "record", fail)
        monkeypatch.setenv("PYTHONWARNINGS", "error:fxcast cannot run its")


@pytest.fixture(autouse=True)
def no_generated_kernels(request, monkeypatch):
    def decline(device):
        raise Unsupported("this test builds no kernel")

    if request.node.get_closest_marker("generates"):
        # A step that an earlier test registered would keep that test's routes.
        monkeypatch.setattr(registry, "_entries", {})
    else:
        monkeypatch.setattr(dispatch, "generator", decline)


@pytest.fixture
def messages():
    logger, handler = logging.getLogger("fxcast"), logging.handlers.BufferingHandler(10_000)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield lambda name: [x.getMessage() for x in handler.buffer if x.name == f"fxcast.{name}"]
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()
