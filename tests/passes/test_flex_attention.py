"""Torch has no backward for it on a CPU, but the op's unfused form runs there all the same."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex

import fxcast
from tests.programs import HALVES, compiled, error, net

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def biased(self):
    slopes = self.slopes * 2
    return lambda score, batch, head, query, key: score + slopes[head] * (query - key) / 8


def masked(self):
    return lambda score, batch, head, query, key: torch.where(query > key, score, -1e9)


def attending(score_mod=biased, reads_statistics=False):
    def forward(self, x):
        operands = self.project(x).unflatten(-1, (6, 16)).transpose(1, 2).chunk(3, 1)
        wanted = flex.AuxRequest(lse=reads_statistics)
        mixed, more = flex.flex_attention(*operands, score_mod(self), return_aux=wanted)
        mixed = mixed * more.lse[..., None] if reads_statistics else mixed
        return self.head(mixed.transpose(1, 2).flatten(2))

    model = net(forward, project=nn.Linear(8, 96), head=nn.Linear(32, 8))
    model.slopes = nn.Parameter(torch.randn(2))
    return model


def planned():
    (row,) = (x for x in fxcast.report().rows if x.op == "flex_attention")
    return row


@pytest.fixture(autouse=True)
def backward_on_a_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *operands: None)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_it_trains_in_half_under_a_small_loss(dtype):
    model, x = attending(), torch.randn(2, 12, 8)
    reference = copy.deepcopy(model).double()
    output, expected = compiled(model, "aot_eager", dtype=dtype)(x), reference(x.double())
    for each in (output, expected):
        (each.sin().sum() * 1e-12).backward()
    assert planned().reason == "whitelist" and planned().flops == 2 * 2 * 2 * 12 * 12 * 32
    assert error(output, expected) < 2 * torch.finfo(dtype).eps
    for name in ("project.weight", "slopes", "head.weight"):
        found, wanted = (each.get_parameter(name).grad for each in (model, reference))
        assert error(found, wanted) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"score_mod": masked}, "constant outside half's range"),
        ({"reads_statistics": True}, "its log-sum-exp or maximum is read"),
    ],
)
@torch.no_grad()
def test_what_keeps_it_float32_is_reported_and_counted(options, reason):
    model, x = attending(**options), torch.randn(2, 12, 8)
    assert error(compiled(model)(x), model(x)) < 2e-3
    assert planned().reason == reason and fxcast.report().half_flops_share < 0.7
