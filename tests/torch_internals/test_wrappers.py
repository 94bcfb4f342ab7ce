"""Calls go around AOTAutograd's wrappers only where those do nothing."""

import sys

import pytest
import torch

from tests.programs import inductor


def files_entered(function, *args):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename.rpartition("/")[2]))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return files


def warm(function, *args, **options):
    compiled = torch.compile(function, backend="fxcast", **options)
    for _ in range(2):
        compiled(*args)
    return compiled


def product(x, y):
    return x @ y


def operand(**options):
    """In float64, for which Inductor calls torch's product and builds nothing."""
    return torch.randn(3, 3, dtype=torch.float64, **options)


@torch.no_grad()
def test_a_plain_graph_runs_without_them_unless_it_is_watched():
    x, y = operand(), operand()
    function = warm(product, y, x)
    assert "runtime_wrappers.py" not in files_entered(function, x, y)
    assert torch.equal(function(x, y), x @ y)
    with torch.profiler.profile():
        assert "runtime_wrappers.py" in files_entered(function, x, y)


def test_a_result_keeps_its_history():
    x, y = operand(requires_grad=True), operand()
    warm(product, x, y)(x, y).sum().backward()
    torch.testing.assert_close(x.grad, y.sum(1).expand(3, 3))


@torch.no_grad()
def test_a_view_of_an_input_shares_its_version():
    x, y = operand(), operand()
    _, view = warm(lambda x, y: (x @ y, x[1:]), x, y)(x, y)
    view.add_(1)
    assert x._version == 1


@pytest.mark.slow
@torch.no_grad()
def test_a_write_to_an_input_is_counted():
    x, y = operand(), operand()
    function = warm(lambda x, y: x.add_(y) @ y, x, y)
    before = x._version
    function(x, y)
    assert x._version > before


def test_a_graph_that_switches_off_gradients_does_so_on_every_call():
    def forward(x, y):
        torch.set_grad_enabled(False)
        return x @ y

    function = inductor(forward)
    for _ in range(3):
        with torch.enable_grad():
            function(operand(), operand())
            assert not torch.is_grad_enabled()
