import pytest

from fxcast.kernels.scan import interpreter
from fxcast.ops import dispatch


@pytest.fixture
def programs(monkeypatch):
    """Those that have been built, which the interpreter then runs."""
    built, build = [], interpreter.build
    monkeypatch.setattr(dispatch, "generator", lambda device: interpreter)
    monkeypatch.setattr(interpreter, "build", lambda x: built.append(x) or build(x))
    return built
