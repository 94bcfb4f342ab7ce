"""What a model assigns to a tensor's `data` outlasts the call."""

import copy

import pytest
import torch
from torch import nn

from tests.marks import slow
from tests.programs import error, inductor, net


def keeps_its_last_state(self, x):
    h, outputs = self.h, []
    for step in x:
        h = self.mix(torch.cat([step, h], -1)).tanh()
        outputs.append(h)
    self.h.data = h.data
    return self.fc(torch.stack(outputs))


@pytest.mark.parametrize("length", [2, slow(6)])
def test_a_state_that_is_also_stacked_keeps_its_value(length):
    model = net(keeps_its_last_state, mix=nn.Linear(32, 16), h=torch.zeros(3, 16))
    reference, call = copy.deepcopy(model).double(), inductor(model)
    for x in torch.randn(2, length, 3, 16):
        assert 0 < error(call(x), reference(x.double())) < 2e-3
        assert error(model.h, reference.h) < 2e-3
