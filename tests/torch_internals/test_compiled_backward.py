"""A second derivative through a graph that AOTAutograd compiled."""

import warnings

import pytest
import torch

from fxcast.errors import FxcastWarning
from tests.programs import compiled, functionalized, net, rows


def slope(wrap, forward, create_graph):
    x = rows(requires_grad=True)
    result = wrap(net(forward), dtype="bf16")(x)
    return torch.autograd.grad(result.sum(), x, create_graph=create_graph)


@pytest.mark.parametrize(
    "forward", [lambda self, x: self.fc(x).tanh(), lambda self, x: self.fc(x).tanh()[:, 0]]
)
def test_a_recorded_backward_warns_and_names_the_way_out(forward):
    with pytest.warns(FxcastWarning, match='no second derivative.*compiler="eager"'):
        slope(functionalized, forward, create_graph=True)


@pytest.mark.parametrize(("wrap", "create_graph"), [(functionalized, False), (compiled, True)])
def test_no_other_does(wrap, create_graph):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        [found] = slope(wrap, lambda self, x: self.fc(x).tanh(), create_graph)
    assert found.requires_grad == create_graph
