"""Each form of loop is traced once for all lengths, and gives what eager code does."""

import pytest
import torch
from torch import nn

from tests.capture.loops.forms import FORMS, Indexed, range_and_append
from tests.capture.loops.helpers import Cell, Lowered, check


def _model():
    cell = Cell()
    cell.h, cell.indexed = torch.zeros(3, 4, dtype=torch.float64), Indexed()
    cell.schedule = nn.Buffer(torch.rand(20, dtype=torch.float64))
    return cell


@pytest.mark.parametrize(("function", "expected"), FORMS)
def test_one_graph_serves_every_length(function, expected):
    captured = check(function, _model(), expected.get("lengths", (6, 3, 11)))
    assert captured.notes == []
    assert (len(captured.graphs), captured.loops) == (1, expected.get("loops", 1))


@pytest.mark.slow
@pytest.mark.parametrize(("function", "expected"), FORMS)
def test_a_fixed_length_rolls_too_and_the_passes_keep_the_results(function, expected):
    lowered = check(function, _model(), (17,), dynamic=False, backend=Lowered())
    assert lowered.loops == expected.get("loops", 1)


def test_the_graph_does_not_grow_with_a_fixed_length():
    captured = check(range_and_append, _model(), (5, 200), has_gradients=False, dynamic=False)
    short, long = (len(graph.graph.nodes) for graph in captured.graphs)
    assert (captured.loops, short) == (2, long)


def test_a_list_that_outlives_the_graph_has_eager_codes_aliases():
    def writes(cell, x):
        h, outputs = x[0], []
        same = {"outputs": outputs}
        for step in x:
            outputs.append(h := cell(step, h) + 1)
        torch._dynamo.graph_break()
        h.add_(1), outputs[0].add_(1), outputs.append(h)
        return same

    captured = check(writes, _model(), (5,), has_gradients=False)
    (note,) = captured.notes
    assert captured.loops == 1 and "Stack the list before the break" in note


def test_a_first_state_may_be_written_after_the_graph():
    def writes(cell, x):
        first = h = x[0] * 2
        for step in x:
            h = cell(step, h + 1)
        torch._dynamo.graph_break()
        return h, first.add_(1)

    assert check(writes, _model(), (5,), backend=Lowered()).loops == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell])
def test_a_stock_layer_is_called_for_one_step(kind):
    def run(layer, x):
        state = None
        for step in x:
            state = layer(step[None], state)[1] if kind is nn.LSTM else layer(step, state)
        return state

    captured = check(run, kind(4, 4))
    assert (len(captured.graphs), captured.loops) == (1, 1)
