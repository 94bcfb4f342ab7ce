"""Where Dynamo compiles the start of a frame and leaves the rest to Python, the user is told.

PYTEST_DONT_REWRITE, because Dynamo must see the models' own `assert`s.
"""

import inspect
import warnings

import pytest
import torch

import fxcast
from fxcast.errors import FxcastWarning
from tests.programs import compiled, error, net


class Names:
    """Dynamo cannot resume from a graph break in the instruction that starts a loop."""

    @torch.compiler.disable
    def __iter__(self):
        return iter(["h"])


NAMES = Names()


def inner_loop(x):
    state = {"h": x[0].sin() + 1}
    for step in x:
        for name in NAMES:
            state[name] = state[name] * step
    return state["h"]


def comprehension(x):
    state = {"h": x[0].sin() + 1}
    for step in x:
        state["h"] = sum([state[name] * step for name in NAMES])
    return state["h"]


def after_a_break(x):
    torch._dynamo.graph_break()
    h = x[0].sin() + 1
    for _ in NAMES:
        h = h * x
    return h


def _compiled(function):
    return torch.compile(function, backend="fxcast", options={"compiler": "eager"})


def _source_of_loop(function):
    lines, first = inspect.getsourcelines(function)
    offset = next(i for i, line in enumerate(lines) if line.startswith("    for "))
    return f"{__file__}:{first + offset}"


@pytest.mark.parametrize("function", [inner_loop, comprehension, after_a_break])
def test_the_rest_of_a_frame_is_reported_once_with_its_function_and_first_line(function):
    x = torch.randn(5, 3)
    start = f"Dynamo gave up on the rest of {function.__name__} ({_source_of_loop(function)}): "
    with pytest.warns(FxcastWarning, match="gave up on the rest.*a graph break at line"):
        torch.testing.assert_close(_compiled(function)(x), function(x))
    for report in (fxcast.report(), fxcast.explain(function, (x,))):
        (note,) = (note for note in report.notes if "gave up on" in note)
        assert report.graphs and note.startswith(start)


def test_a_break_that_dynamo_resumes_from_is_not_reported():
    def resumes(x):
        y = x.sin() + 1
        torch._dynamo.graph_break()
        return y.cos()

    _compiled(resumes)(torch.randn(5, 3))
    assert fxcast.report().notes == []


def test_the_rest_of_another_backends_frame_is_not_reported():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        torch.compile(inner_loop, backend="eager")(torch.randn(5, 3))
    assert "gave up on" not in " ".join(fxcast.report().notes)


def refuses(self, x):
    if not len(x):
        raise ValueError("the input is empty")
    return self.fc(x)


def takes_the_last(self, x):
    return [self.fc(step) for step in x][-1]


@pytest.mark.parametrize(("forward", "kind"), [(refuses, ValueError), (takes_the_last, IndexError)])
def test_an_input_that_raises_costs_later_ones_nothing(forward, kind):
    model = net(forward)
    call = compiled(model)
    with pytest.warns(FxcastWarning, match="a call of.*raised an error"), pytest.raises(kind):
        call(torch.randn(0, 3, 16))
    for x in (torch.randn(5, 3, 16), torch.randn(1, 16)):
        assert 0 < error(call(x), model(x)) < 2e-3


def test_a_function_that_keeps_raising_keeps_its_graphs_and_is_traced_no_more():
    model, x = net(refuses), torch.randn(5, 16)
    call = compiled(model)
    call(x)
    frames = torch._dynamo.utils.counters["frames"]
    before = frames["total"]
    with pytest.warns(FxcastWarning) as caught:
        for _ in range(20):
            with pytest.raises(ValueError, match="empty"):
                call(x[:0])
    first, last = (str(x.message) for x in caught if x.category is FxcastWarning)
    assert "a call of" in first and "after 8 failures" in last
    assert any("after 8 failures" in note for note in fxcast.report().notes)
    assert 8 <= frames["total"] - before < 20
    assert 0 < error(call(x), model(x)) < 2e-3


def asserts_a_width(self, x):
    assert x.shape[-1] == 16
    return self.fc(x)


def asserts_in_a_loop(self, x):
    for step in x:
        assert len(step) == 16, f"a step of {len(step)}"
        output = self.fc(step)
    return output


def loops(self, x):
    for step in x:
        output = self.fc(step)
    return output


@pytest.mark.parametrize(
    ("forward", "bad"),
    [(asserts_a_width, torch.ones(3, 7)), (asserts_in_a_loop, torch.ones(3, 7)), (loops, [None])],
)
def test_a_bad_input_after_a_good_one_costs_later_ones_nothing(forward, bad):
    model = net(forward)
    call = compiled(model)
    call(torch.randn(3, 16))
    with pytest.warns(FxcastWarning, match="a call of"), pytest.raises((AssertionError, TypeError)):
        call(bad)
    for x in (torch.randn(3, 16), torch.randn(1, 16)):
        assert 0 < error(call(x), model(x)) < 2e-3


@pytest.mark.filterwarnings("ignore:Dynamo gave up")
def test_diagnoses_that_raise_do_not_count_against_the_compiled_model():
    model, x = net(refuses), torch.randn(5, 16)
    for _ in range(9):
        with pytest.raises(ValueError, match="empty"):
            fxcast.explain(model, x[:0])
    assert 0 < error(compiled(model)(x), model(x)) < 2e-3
