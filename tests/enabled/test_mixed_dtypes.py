"""Half parts and float32 parts in one model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.enabled.helpers import enabled
from tests.programs import HALVES, error, net, rows

HEADS = {
    "linear": lambda self, x: self.fc(self.backbone(x)),
    "functional": lambda self, x: self.backbone(x) @ self.fc.weight.T,
    "norm": lambda self, x: self.fc(self.norm(self.backbone(x))),
    "lstm": lambda self, x: self.lstm(self.backbone(x))[0],
    "half again": lambda self, x: self.fc(self.backbone(self.fc(x))),
    "cell": lambda self, x: self.cell(self.backbone(x))[0],
    "loss": lambda self, x: F.binary_cross_entropy(self.backbone(x).sigmoid(), x.sigmoid()),
    "attention": lambda self, x: F.scaled_dot_product_attention(x, *[self.backbone(x)] * 2),
}


@pytest.mark.parametrize("skip", [lambda x: x, torch.compiler.disable], ids=["compiled", "skipped"])
@pytest.mark.parametrize(("head", "dtype"), list(zip(HEADS, HALVES[::-1] * 4, strict=True)))
def test_a_half_backbone_runs_under_a_float32_head(head, dtype, skip):
    backbone = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()).to(dtype)
    model = net(skip(HEADS[head]), backbone=backbone, norm=nn.LayerNorm(16), lstm=nn.LSTM(16, 16))
    model.cell = nn.LSTMCell(16, 16)
    reference, x = copy.deepcopy(model).double(), rows()
    expected, output = reference(x.double()), enabled(model, "aot_eager")(x)
    assert output.dtype == torch.float32 and error(output, expected) < 2e-2
    for each in (output, expected):
        each.square().sum().backward()
    found, wanted = (each.backbone[1].weight.grad for each in (model, reference))
    assert found.dtype == dtype and error(found, wanted) < 3e-2


def test_a_half_input_reaches_torchs_functional_gru():
    def forward(self, x):
        weights, state = list(self.gru.parameters()), x.new_zeros(1, 1, 16)
        return torch.gru(x[:, None], state, weights, True, 1, 0.0, False, False, False)[0]

    model, x = net(forward, gru=nn.GRU(16, 16)), rows().bfloat16()
    expected, output = model(x.float()), enabled(model)(x)
    assert output.dtype == torch.float32 and 1e-5 < error(output, expected) < 2e-3


def test_float64_beside_float32_is_still_refused():
    with pytest.raises(RuntimeError, match="dtype"):
        enabled(nn.Linear(16, 16))(rows().double())
