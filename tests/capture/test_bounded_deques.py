"""A deque from outside the frame has its `maxlen` while compiled code uses it."""

import collections
import copy

import pytest
import torch

from tests.capture.helpers import Compiled


def appends(window, x):
    window.append(x * 2)
    return torch.stack(list(window)), window[0]


def prepends(window, x):
    window.appendleft(x * 2)
    return torch.stack(list(window)), window[-1]


def extends_and_pops(window, x):
    window.extend([x + 1, x + 2])
    return window.popleft(), len(window)


def appends_to_a_copy(window, x):
    window.append(x * 2)
    (longer := window.copy()).append(x)
    return sum(longer)


def waits_until_it_is_full(window, x):
    window.append(x * 2)
    return sum(window) if len(window) == window.maxlen else x


def appends_at_each_step(window, x):
    window.append(x[0] * 2)
    for step in x:
        window.append((window[0] + window[-1]).tanh() + step)
    return window[0] * 2


def appends_around_a_graph_break(window, x):
    window.append(x * 2)
    torch._dynamo.graph_break()
    window.append(x + window[0])
    return sum(window)


@pytest.mark.parametrize(
    "use",
    [
        appends,
        prepends,
        extends_and_pops,
        appends_to_a_copy,
        waits_until_it_is_full,
        appends_at_each_step,
        appends_around_a_graph_break,
    ],
)
def test_a_window_drops_its_oldest_item_at_once(use):
    window = collections.deque(maxlen=3)
    reference = copy.copy(window)
    call = Compiled(use, fullgraph=use is not appends_around_a_graph_break)
    for x in torch.randn(5, 6, 2):
        torch.testing.assert_close(call(window, x), use(reference, x))
        torch.testing.assert_close(list(window), list(reference))
    assert call.graphs


def test_windows_that_differ_only_in_their_bounds_share_no_graph():
    call, x = Compiled(appends_to_a_copy), torch.randn(2)
    for maxlen in (None, 0, 2, 3):
        window = collections.deque(torch.randn(2, 2), maxlen)
        expected = appends_to_a_copy(copy.copy(window), x)
        torch.testing.assert_close(call(window, x), expected)
