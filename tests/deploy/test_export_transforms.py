"""`fxcast.export` of a model that takes derivatives: right, or refused with nothing left on."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fxcast
from fxcast.torch_internals import dispatcher, modes
from tests.programs import error, net, rows


def dual_level(self, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(self.fc(forward_ad.make_dual(x, x.cos()))).tangent


def jacfwd(self, x):
    return torch.func.jacfwd(self.fc)(x)


def jacrev_in_autocast(self, x):
    with torch.autocast("cpu"):
        return torch.func.jacrev(self.fc)(x)


def weight_gradient(self, x):
    return torch.func.grad(lambda weight: F.linear(x, weight).square().sum())(self.fc.weight)


def test_a_dual_level_is_refused():
    with pytest.raises(ValueError, match=r"dual_level.*torch\.func\.jvp"):
        fxcast.export(net(dual_level), (rows(),))


@pytest.mark.parametrize("forward", [jacfwd, jacrev_in_autocast, weight_gradient])
def test_a_transform_is_right_or_refused_and_leaves_no_mode_on(forward):
    """Which of them torch can export depends on its version."""
    model, x = net(forward), rows()
    expected = model(x)
    try:
        program = fxcast.export(model, (rows(),))
    except (RuntimeError, ValueError) as refusal:
        assert "torch.func" in str(refusal)
    else:
        assert error(program.module()(x), expected) < 1e-2
    assert not dispatcher.in_function_transform()
    assert not (torch.is_autocast_enabled("cpu") or modes.autocast_depth())
    with torch.autograd.graph.save_on_cpu():
        assert error(dual_level(model, x), F.linear(x.cos(), model.fc.weight)) < 1e-6
