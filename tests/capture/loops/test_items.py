"""An item that outlives the graph shares with other tensors just what it does in eager code."""

import pytest
import torch

from fxcast.reporting.unrolled import Reason
from tests.capture.loops.helpers import Cell, Lowered, check


def _lowered(function):
    return check(function, Cell(), (6,), has_gradients=False, backend=Lowered())


@pytest.mark.parametrize("take", [lambda x: x[0], lambda x: x[:3][0][1], lambda x: x.pop(0)])
def test_the_first_item_is_still_the_first_state(take):
    def run(cell, x):
        first = h = x[0].clone()
        outputs = []
        for step in x:
            outputs.append(h)
            h = cell(step, h)
        item = take(outputs)
        del outputs
        torch._dynamo.graph_break()
        first.mul_(2)
        return item

    assert _lowered(run).loops == 1


def _rows(cell, x):
    h, outputs = x[0], []
    for step in x:
        h = cell(step, h)
        outputs.append(step)
    return h, outputs[2]


def test_a_row_in_the_list_is_still_a_view():
    def run(cell, x):
        h, row = _rows(cell, x)
        torch._dynamo.graph_break()
        x.mul_(2)
        return h, row

    (note,) = _lowered(run).notes
    assert Reason.ITEM.because in note


def test_a_shared_item_that_stays_in_the_graph_costs_no_scan():
    assert _lowered(lambda cell, x: torch.add(*_rows(cell, x))).loops == 1


def test_the_last_state_is_still_an_item_wherever_that_stands():
    def run(cell, x):
        h, backward, pairs, forward = x[0], [], [], []
        for step in x:
            h = cell(step, h)
            backward.insert(0, h), pairs.extend([h, -h]), forward.append(h)
        forward.reverse()
        items = backward[0], pairs[-2], forward[0]
        del backward, pairs, forward
        torch._dynamo.graph_break()
        h.mul_(2)
        return items

    assert _lowered(run).loops == 1


def test_a_write_to_one_item_leaves_the_gradient_of_another():
    def run(cell, x):
        h, outputs = x[0], []
        for step in x:
            outputs.append(h := (h + step).sin())
        one, same, other = outputs[1], outputs[-5], outputs[1:][1]
        del outputs
        torch._dynamo.graph_break()
        square = other**2
        torch._dynamo.graph_break()
        one.mul_(2)
        return square, same

    assert check(run, Cell(), (6,), backend=Lowered()).loops == 1


@pytest.mark.parametrize(
    "row",
    [lambda x, t: x[:, t], lambda x, t: x[:, t, :], lambda x, t: x[..., t, :2].repeat(1, 2)],
    ids=["last", "middle", "from the end"],
)
def test_a_last_step_apart_keeps_a_batch_first_length_dynamic(row):
    def run(cell, x):
        h, outputs, x = x[0], [], x.transpose(0, 1)
        for t in range(x.shape[1]):
            h = cell(row(x, t), h)
            outputs.append(h[:, :2])
        return outputs[-1], h

    lowered = check(run, Cell(), (6, 9), backend=Lowered())
    assert (lowered.loops, len(lowered.graphs)) == (1, 1)


def test_a_last_step_apart_writes_its_column_at_any_length():
    def run(cell, x):
        h, columns = x[0], torch.zeros_like(x).transpose(0, 1)
        for t in range(len(x)):
            h = cell(x[t], h) if t < len(x) - 1 else -h
            columns[:, t] = h
        columns[1:, t, 0] += 1
        return columns, columns[[0, 2], t, [1, 3]], columns[None, ..., t, :]

    lowered = check(run, Cell(), (6, 9), backend=Lowered())
    assert (lowered.loops, len(lowered.graphs)) == (1, 1)
