"""A loop that computes with the batch size, or with an int argument, keeps its one graph."""

import functools

import pytest
import torch

import fxcast
from tests.capture.loops.helpers import Captured, Cell, Lowered, assert_same, observe
from tests.marks import slow
from tests.programs import compiled, inductor, net


def counts_tokens(number, cell, x):
    h, total, count = x[0], 0, 0
    for step in x:
        h = cell(step, h)
        count += len(step)
        total = total + h / count
    return total / count, count


def slices_a_flat_sequence(number, cell, x):
    h, flat, batch = x[0], x.flatten(0, 1), x.size(1)
    for t in range(len(x)):
        h = cell(flat[t * batch : (t + 1) * batch], h)
    return h


def writes_a_flat_sequence_backwards(number, cell, x):
    h, batch = x[0], x.size(1)
    flat, end = x.new_zeros(len(x) * batch, 4), len(x) * batch
    for step in x:
        flat[end - batch : end] = h = cell(step, h)
        end -= batch
    return flat


def strides_by_the_batch(number, cell, x):
    h, flat = x[0], x.flatten(0, 1)
    for t in range(len(x)):
        h = cell(flat[t * x.size(1) + 1], h)
    return h


def multiplies_by_the_batch(number, cell, x):
    h = x[0]
    for t in range(len(x)):
        h = cell(x[t] * ((t * x.size(1) + number) % 7), h)
    return h


def follows_a_schedule(number, cell, x):
    h, keep, share = x[0], 1 - number / 100, 1 / x.size(1)
    for step in x:
        h = keep * cell(step, h) + step * share
    return h


def reads_the_middle(number, cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(h := cell(step, h))
    return outputs[len(x) // 2] + outputs[-(len(x) // 3)]


FORMS = [
    counts_tokens,
    slices_a_flat_sequence,
    writes_a_flat_sequence_backwards,
    strides_by_the_batch,
    multiplies_by_the_batch,
    follows_a_schedule,
    reads_the_middle,
]


def _check(function, backend, cases):
    rolled, cell = torch.compile(function, backend=backend, dynamic=True), Cell().double()
    for length, batch, number in cases:
        x = torch.randn(length, batch, 4, dtype=torch.float64)
        calls = (functools.partial(call, number) for call in (rolled, function))
        assert_same(*(observe(call, cell, x, has_gradients=True) for call in calls))
    return backend


@pytest.mark.parametrize("backend", [Captured, slow(Lowered)])
@pytest.mark.parametrize("function", FORMS)
def test_one_graph_serves_them_all(function, backend):
    captured = _check(function, backend(), [(7, 3, 11), (9, 5, 12), (13, 2, 40)])
    assert (len(captured.graphs), captured.loops, captured.notes) == (1, 1, [])


@pytest.mark.parametrize("function", FORMS)
def test_zeros_ones_and_negative_numbers_get_eagers_results(function):
    _check(function, Captured(), [(7, 3, 11), (7, 2, 0), (6, 3, -5), (3, 2, 1)])


@pytest.mark.generates
def test_a_chunk_whose_width_is_an_argument_keeps_its_kernel():
    def forward(x, width):
        h = x[0]
        for t in range(len(x) // width):
            chunk = x[t * width : (t + 1) * width]
            for place in range(width):
                h = (h + chunk[place]).tanh()
        return h

    call = torch.compile(forward, backend="fxcast", dynamic=True, options={"compiler": "eager"})
    x = torch.randn(18, 2, 4)
    torch.testing.assert_close(call(x, 3), forward(x, 3))
    (row,) = (row for row in fxcast.report().rows if row.op == "loop")
    assert "generated" in row.kernel


@pytest.mark.parametrize("number", [lambda t, x: x.size(1) * 3e4, lambda t, x: (t + 1) * 3e4])
def test_a_float_keeps_its_value_and_its_graph_to_the_left_of_a_half_tensor(number):
    def forward(x):
        h = x[0]
        for t, step in enumerate(x):
            count = scaled = number(t, x)
            scaled *= step
            h = h / 2 + count * step + count / (step * 4096) - scaled / 2
        return h

    options = {"compiler": "eager", "kernels": False}
    call = torch.compile(forward, backend="fxcast", dynamic=True, options=options)
    for length, batch in [(6, 3), (7, 5), (9, 2)]:
        x = torch.full((length, batch, 4), 2**-6, dtype=torch.float16)
        torch.testing.assert_close(call(x), forward(x))
    assert fxcast.report().graphs == 1


@pytest.mark.parametrize("wrap", [compiled, slow(inductor)])
def test_a_float_of_sizes_keeps_its_value_beside_a_half_scalar_and_through_min(wrap):
    def forward(self, x):
        count, share = x.size(1) * 30000.0, min(1.0, x.size(1) / 10)
        total, h = x.new_zeros(()), x[0].float()
        for step in x:
            total, h = total + step.sum() / count, h / 2 + step.float() * share
        return total, h

    model = net(forward)
    call = wrap(model)
    for batch in (3, 5):
        x = torch.full((6, batch, 4), 512, dtype=torch.float16)
        torch.testing.assert_close(call(x), model(x))
