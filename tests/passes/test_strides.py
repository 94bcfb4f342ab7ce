"""What fxcast opens or lowers gives torch's own strides, so every `view` still works."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fxcast
from tests.programs import compiled, net, traced


def once(self, x):
    return self.layer(x)


def twice(self, x):
    return self.layer(x, x)


def attend(self, x):
    return self.layer(x, x, x)


def attend_without_weights(self, x):
    return self.layer(x, x, x, need_weights=False)


def attend_across(self, x):
    return self.layer(x, x + 1, x + 1, average_attn_weights=False)


def attend_masked(self, x):
    return self.layer(x, x, x, attn_mask=self.mask)


def attend_biased(self, x):
    return self.layer(x, x, x, attn_mask=self.bias)


def layers():
    sequence, first = (5, 3, 16), {"batch_first": True}
    yield nn.Linear(16, 16), once, sequence
    yield nn.Bilinear(16, 16, 16), twice, sequence
    yield nn.PReLU(), once, sequence
    yield nn.LayerNorm(16), once, sequence
    yield nn.Conv1d(3, 4, 3), once, sequence
    yield nn.Conv2d(3, 4, 3), once, (2, 3, 6, 6)
    yield nn.ConvTranspose2d(3, 4, 3), once, (2, 3, 6, 6)
    for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):
        yield cell(16, 16), once, (3, 16)
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        yield kind(16, 16), once, sequence
        yield kind(16, 16, 2, bidirectional=True, **first), once, sequence
    yield nn.LSTM(16, 16, proj_size=8, **first), once, sequence
    for forward in (attend, attend_without_weights, attend_across, attend_masked, attend_biased):
        yield nn.MultiheadAttention(16, 2, **first), forward, sequence
    for options in ({}, {"bias": False, **first}, {"add_zero_attn": True, **first}):
        yield nn.MultiheadAttention(16, 2, **options), attend, sequence
    yield nn.MultiheadAttention(16, 1, **first), attend, sequence
    for options in ({}, first, {"norm_first": True, **first}):
        yield nn.TransformerEncoderLayer(16, 2, 16, 0.0, **options), once, sequence
    yield nn.TransformerDecoderLayer(16, 2, 16, 0.0, norm_first=True, **first), twice, sequence
    yield nn.Transformer(16, 2, 1, 1, 16, 0.0, **first), twice, sequence


def enabled_and_uncompiled(model, args):
    return torch.compiler.set_stance("force_eager")(fxcast.enable(model).forward)


def strides(outputs):
    tensors = (x for x in tree_leaves(outputs) if x is not None)
    return [
        [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        for x in tensors
    ]


@pytest.mark.parametrize(
    "wrap", [traced, enabled_and_uncompiled, pytest.param(compiled, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("layer", "forward", "shape"),
    [pytest.param(*x, id=f"{type(x[0]).__name__}-{x[1].__name__}") for x in layers()],
)
def test_results_have_torchs_strides(layer, forward, shape, wrap):
    masks = {"mask": torch.ones(3, 3).triu(1).bool(), "bias": torch.randn(3, 3)}
    x = torch.randn(shape)
    inputs = [x.transpose(dim, 1).contiguous().transpose(dim, 1) for dim in (1, 0, -1)]
    for trains in (False, True):
        model = net(forward, layer=layer, **masks).train(trains)
        torch._dynamo.reset()
        wrapped = wrap(copy.deepcopy(model), [x])
        if wrap is compiled:  # Dynamo has its own idea of when attention takes the fast path.
            model = torch.compile(model, backend="eager")
        for input in inputs:
            with torch.set_grad_enabled(trains):
                assert strides(wrapped(input)) == strides(model(input)), (trains, input.stride())
