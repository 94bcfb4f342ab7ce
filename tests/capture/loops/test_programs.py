import pytest

from tests.capture.loops import programs

pytestmark = pytest.mark.filterwarnings("ignore::fxcast.errors.FxcastWarning")


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 18), marks=pytest.mark.slow)])
def test_random_loops_do_what_eager_code_does(seeds):
    assert any([programs.compare(seed) for seed in seeds])  # noqa: C419
