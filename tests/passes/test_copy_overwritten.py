"""A streaming layer overwrites what it has just read, with gradients on."""

import copy

import pytest
import torch
from torch import nn

import fxcast
from tests.marks import slow
from tests.programs import error, functionalized, inductor, net


def keeps_its_state(self, x, read):
    output, state = self.layer(x, read(self.state))
    self.state.copy_(state.detach())
    return output


def keeps_both_states(self, x, read):
    output, states = self.layer(x, (read(self.state), read(self.window[:1])))
    for buffer, state in zip((self.state, self.window[:1]), states, strict=True):
        buffer.copy_(state.detach())
    return output


def shifts_its_window(self, x, read):
    output = self.layer(read(self.window))[0]
    self.window.copy_(self.window.roll(1, 0))[0].copy_(x[0])
    return output


def takes_one_step(self, x, read):
    output = self.layer(x[0], read(self.state[0]))
    self.state.copy_(output.detach())
    return output


@pytest.mark.parametrize("wrap", [functionalized, slow(inductor)])
@pytest.mark.parametrize(
    ("forward", "layer"),
    [
        (keeps_its_state, nn.GRU),
        (keeps_its_state, fxcast.nn.SRU),
        (keeps_both_states, nn.LSTM),
        (shifts_its_window, nn.RNN),
        (takes_one_step, nn.GRUCell),
    ],
)
def test_backward_reads_what_forward_read(forward, layer, wrap):
    layer = layer(16, 16, 1)
    model = net(forward, layer=layer, state=torch.randn(1, 3, 16), window=torch.randn(4, 3, 16))
    reference, call = copy.deepcopy(model).double(), wrap(model)
    for x in torch.randn(2, 4, 3, 16):
        found, expected = call(x, lambda kept: kept), reference(x.double(), torch.clone)
        assert 0 < error(found, expected) < 2e-3
        for output in (found, expected):
            output.square().sum().backward()
    for found, expected in zip(layer.parameters(), reference.layer.parameters(), strict=True):
        assert error(found.grad, expected.grad) < 3e-3
