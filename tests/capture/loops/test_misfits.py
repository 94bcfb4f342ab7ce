"""A loop that does not fit is unrolled with the same results, and the report says why."""

import collections
import inspect

import pytest
import torch
from torch import nn

import fxcast
from fxcast.capture import loops
from fxcast.capture.loops import worth
from fxcast.reporting.unrolled import Reason
from fxcast.torch_internals import patches
from tests.capture.loops.helpers import Captured, Cell, check
from tests.capture.loops.misfits import (
    MISFITS,
    OTHERS,
    every_third_step,
    layers_by_index,
    layers_by_name,
)


def _model():
    cell = Cell()
    cell.norm, cell.layers = nn.BatchNorm1d(4), nn.ModuleList(Cell() for _ in range(5))
    cell.stacked = nn.Parameter(torch.randn(5, 4, 4) / 2)
    cell.calls, cell.log = 0, []
    return cell


def _source_of_loop(function):
    lines, first = inspect.getsourcelines(function)
    offset = next(i for i, line in enumerate(lines) if line.startswith(("    for ", "    while ")))
    return f"{inspect.getfile(function)}:{first + offset}"


@pytest.mark.parametrize(("function", "expected"), MISFITS)
def test_a_misfit_is_unrolled_with_its_reason_and_line(function, expected):
    captured = check(function, _model(), lengths=(5,))
    (note,) = captured.notes
    assert captured.loops == 0
    assert note.startswith(f"The loop at {_source_of_loop(function)} ")
    assert expected["reason"].because in note and expected["reason"].way_out in note


@pytest.mark.parametrize(("function", "expected"), OTHERS)
def test_what_is_no_loop_over_time_is_unrolled_in_silence(function, expected):
    captured = check(function, _model(), lengths=(5,), dynamic=False)
    assert (captured.loops, captured.notes) == (0, [])


def _generates(cell, x):
    h, outputs = x[0], []
    for t in range(5):
        outputs.append(h := cell(h, h) if t % 2 else -h)
    return torch.stack(outputs)


def _sums_in_place(cell, x):
    total = torch.zeros_like(x[0])
    for t, step in enumerate(x.unbind()):
        total.add_(step if t % 2 else -step)
    return total


@pytest.mark.parametrize("function", [every_third_step, _generates, _sums_in_place])
def test_a_short_loop_has_its_note_if_it_shows_a_state_and_a_sequence_after_the_misfit(function):
    (note,) = check(function, _model(), lengths=(5,), dynamic=False).notes
    assert Reason.BRANCH.because in note


def test_large_steps_with_no_state_are_unrolled_in_silence_though_they_misfit(monkeypatch):
    def over_a_batch(cell, x):
        return torch.stack([cell(x[i], x[i] if i % 2 else -x[i]) for i in range(len(x))])

    monkeypatch.setattr(worth, "_MOST_NODES_OF_A_CELL", 3)
    assert check(over_a_batch, _model(), lengths=(5,)).notes == []


@pytest.mark.parametrize("function", [layers_by_index, layers_by_name])
def test_a_loop_over_layers_costs_no_second_trace(function):
    check(function, _model(), lengths=(5,), dynamic=False)
    assert not torch._dynamo.utils.get_compilation_metrics()[-1].restart_reasons


def test_an_exhausted_iterator_stays_exhausted():
    def twice(cell, x):
        h, steps = x[0], enumerate(x)
        for _, step in steps:
            h = cell(step, h)
        for _, step in steps:
            h = h + step
        return h

    check(twice, _model(), lengths=(5,))


def test_an_iterator_is_emptied_by_the_first_step_alone():
    def nested(cell, x):
        total, rows = torch.zeros(3, 4, dtype=x.dtype), iter(x)
        for step in x:
            for row in rows:
                total.add_(row * step)
        return total

    check(nested, _model(), lengths=(5,), has_gradients=False)


def _count(store):
    store["n"] = store.get("n", 0) + 1


@pytest.mark.parametrize(
    ("store", "change"),
    [
        (collections.OrderedDict(), _count),
        (collections.defaultdict(int), _count),
        (collections.deque(), lambda store: store.append(1)),
    ],
)
def test_a_container_on_the_module_is_changed_at_every_step(store, change):
    def changing(cell, x):
        h = x[0]
        for step in x:
            h = cell(step, h)
            change(cell.store)
        return h

    cell = _model()
    cell.store = store
    check(changing, cell, lengths=(5,))


def test_the_last_row_of_a_view_is_still_a_view():
    def clears_it(cell, x):
        h = x[0].clone()
        for t in range(len(x)):
            step = x.transpose(0, 1)[:, t]
            h = h + step
        step.zero_()
        return h

    check(clears_it, _model(), lengths=(5,))


def test_an_item_taken_without_gradients_keeps_its_history():
    def first_output(cell, x):
        h, outputs = x[0], []
        for step in x:
            outputs.append(h := cell(step, h))
        with torch.no_grad():
            first = outputs[0]
        return first

    check(first_output, _model(), lengths=(5,))


def test_a_tensor_whose_value_dynamo_knows_is_read_at_each_step():
    def counting(cell, x):
        h, count = x[0], torch.tensor(0)
        for step in x:
            count += 1
            h = cell(step, h) * count.item()
        return h

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(counting, _model(), lengths=(5,))


@pytest.mark.filterwarnings("ignore::fxcast.errors.FxcastWarning")
def test_an_index_out_of_range_raises_as_in_eager_code():
    def too_far(x):
        h = x[0]
        for t in range(len(x)):
            h = h + x[t + 1]
        return h

    with pytest.raises(Exception, match="out of bounds"):
        torch.compile(too_far, backend=Captured())(torch.randn(5, 2))


def test_the_report_and_explain_give_the_reason():
    cell, x = _model(), torch.randn(5, 3, 4)
    torch.compile(every_third_step, backend="fxcast", options={"compiler": "eager"})(cell, x)
    for report in (fxcast.report(), fxcast.explain(every_third_step, (cell, x))):
        assert sum(Reason.BRANCH.because in note for note in report.notes) == 1


def _recurrence(cell, x):
    h = x[0]
    for step in x:
        h = cell(step, h)
    return h


def test_another_backend_gets_the_loop_unrolled():
    other = Captured()
    del other.compiler_fn
    assert check(_recurrence, _model(), (5,), backend=other).loops == 0
    assert check(_recurrence, _model(), (5,)).loops == 1


def test_without_a_hook_point_loops_are_unrolled(monkeypatch, request):
    request.addfinalizer(lambda: patches.install(loops.PATCH))
    loops.PATCH.remove()
    with monkeypatch.context() as patch:
        patch.setattr(loops.PATCH, "obstacle", "")
        patch.delattr(torch._dynamo.symbolic_convert.SpeculationLog, "clear")
        with pytest.warns(fxcast.errors.FxcastWarning, match="handwritten loops are unrolled"):
            patches.install(loops.PATCH)
        assert check(_recurrence, _model(), (5,)).loops == 0
