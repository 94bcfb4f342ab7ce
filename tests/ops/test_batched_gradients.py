"""A vectorized Jacobian hands each backward a whole batch of gradients."""

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian

import fxcast
from tests.passes.loops import elman
from tests.programs import compiled, error


@pytest.mark.parametrize(
    "build", [lambda: nn.GRU(16, 4), lambda: nn.LSTM(16, 4), lambda: fxcast.nn.SRU(16, 4, 1), elman]
)
def test_it_is_the_jacobian_of_one_row_at_a_time(build):
    model, x = build(), torch.randn(5, 2, 16)
    wrapped = compiled(model)
    found = jacobian(lambda x: wrapped(x)[0], x, vectorize=True)
    assert error(found, jacobian(lambda x: model(x)[0], x)) < 5e-3
