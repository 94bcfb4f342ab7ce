"""Training a convolution over a dynamic length takes one graph."""

import pytest
import torch
from torch import nn

import fxcast
from tests.marks import sweep
from tests.programs import error, net

LAYERS = {
    "depthwise": lambda: nn.Conv1d(16, 16, 4, groups=16, padding=3),
    "strided": lambda: nn.Conv1d(16, 8, 3, stride=2),
    "transposed": lambda: nn.ConvTranspose1d(16, 8, 4, stride=2),
    "2d": lambda: nn.Conv2d(16, 8, 3),
    "3d": lambda: nn.Conv3d(16, 8, 3),
}


@pytest.mark.parametrize("name", sweep(LAYERS, quick_every=len(LAYERS)))
def test_one_graph_trains_every_length(name):
    model = net(lambda self, x: self.conv(self.fc(x).movedim(-1, 1)), conv=LAYERS[name]())
    call = torch.compile(model, backend="fxcast")
    for length in (19, 23, 31):
        x = torch.randn(3, length, *[5] * (model.conv.weight.dim() - 3), 16, requires_grad=True)
        torch._dynamo.maybe_mark_dynamic(x, 1)
        found = [
            torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])
            for run in (call, model)
        ]
        assert max(map(error, *found)) < 3e-3
    assert fxcast.report().graphs == 1
