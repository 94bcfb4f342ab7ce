import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_start():
    # All bare torch.nn modules share one Dynamo frame, and so one recompile limit.
    torch._dynamo.reset()
    torch.manual_seed(0)
