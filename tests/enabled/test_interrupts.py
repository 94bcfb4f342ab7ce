"""Ctrl-C may come at any point of a call, and a notebook goes on afterwards."""

import contextlib
import inspect
import itertools
import os
import sys

import pytest
import torch
from torch import nn

import fxcast
from fxcast.torch_internals import modes
from tests.enabled.helpers import enabled
from tests.programs import compiled, rows

PACKAGE = os.path.dirname(fxcast.__file__)


def is_interrupted(call, point):
    """Python handles a signal as a function starts, or as one that is written in C returns."""
    points = itertools.count()

    def watch(frame, event, _):
        code = frame.f_code
        # A generator that is being closed would swallow the exception.
        if code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR:
            if event in ("call", "c_return") and next(points) == point:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)
    return next(points) > point


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("wrap", [enabled, compiled])
def test_an_interrupt_leaves_nothing_behind(wrap, trains):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).requires_grad_(trains), rows()
    call, query = wrap(model), torch.is_autocast_enabled
    results, product = [call(x)], x @ x.T
    with torch.no_grad():
        model[0].weight.neg_()
    results.append(call(x))
    for point in itertools.count():
        with torch.no_grad():
            model[0].weight.neg_()
        if not is_interrupted(lambda: call(x), point):
            break
        assert not torch._C._len_torch_function_stack() and torch.is_autocast_enabled is query
        assert modes.autocast_depth() == 0
        assert torch.equal(x @ x.T, product) and torch.equal(call(x), results[point % 2])
    assert point > 50
