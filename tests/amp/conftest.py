import pytest

from fxcast import amp


@pytest.fixture(autouse=True)
def no_rules():
    amp.reset()
    yield
    amp.reset()
