"""Torch has no backward for it on a CPU, but the op's unfused form runs there all the same."""

import copy
import operator

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex

import fxcast
from tests.programs import HALVES, compiled, error, exported, functionalized, net

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def biased(self):
    slopes = self.slopes * 2
    return lambda score, batch, head, query, key: score + slopes[head] * (query - key) / 8


def masked(self):
    return lambda score, batch, head, query, key: torch.where(query > key, score, -1e9)


def blended(self):
    return lambda score, batch, head, query, key: torch.lerp(score, self.slopes[head], 0.25)


def attending(score_mod=biased, reads_statistics=False):
    def forward(self, x):
        operands = self.project(x).unflatten(-1, (6, 16)).transpose(1, 2).chunk(3, 1)
        wanted = flex.AuxRequest(lse=True)
        mixed, more = flex.flex_attention(*operands, score_mod(self), return_aux=wanted)
        lse = more.lse.to(mixed.dtype)
        mixed = mixed * lse[..., None] if reads_statistics else mixed
        return self.head(mixed.transpose(1, 2).flatten(2))

    model = net(forward, project=nn.Linear(8, 96), head=nn.Linear(32, 8))
    model.slopes = nn.Parameter(torch.randn(2))
    return model


def planned(model=None):
    (row,) = (x for x in fxcast.report(model).rows if x.op == "flex_attention")
    return row


@pytest.fixture(autouse=True)
def backward_on_a_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *operands: None)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_it_trains_in_half_under_a_small_loss(dtype):
    model, x = attending(), torch.randn(2, 12, 8)
    reference = copy.deepcopy(model).double()
    output, expected = compiled(model, dtype=dtype)(x), reference(x.double())
    for each in (output, expected):
        (each.sin().sum() * 1e-12).backward()
    assert planned().reason == "whitelist" and planned().flops == 2 * 2 * 2 * 12 * 12 * 32
    assert error(output, expected) < 2 * torch.finfo(dtype).eps
    for name in ("project.weight", "slopes", "head.weight"):
        found, wanted = (each.get_parameter(name).grad for each in (model, reference))
        assert error(found, wanted) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("score_mod", [masked, blended])
@pytest.mark.parametrize("way_in", [functionalized, exported])
@torch.no_grad()
def test_scores_are_modified_in_float32(score_mod, way_in):
    model, x = attending(score_mod), torch.randn(2, 12, 8)
    rewritten = way_in(model, [x], dtype=torch.bfloat16)
    assert error(rewritten(x), model(x)) < 2 * torch.finfo(torch.bfloat16).eps
    assert planned(rewritten if way_in is exported else None).reason == "whitelist"


@torch.no_grad()
def test_reading_its_statistics_keeps_it_float32_and_is_counted():
    model, x = attending(reads_statistics=True), torch.randn(2, 12, 8)
    assert error(compiled(model)(x), model(x)) < 2e-3
    assert planned().reason == "its log-sum-exp or maximum is read"
    assert fxcast.report().half_flops_share < 0.7


@pytest.mark.parametrize(
    "write", [torch.Tensor.mul_, operator.imul, lambda total, lse: torch.mul(lse, 2, out=total)]
)
@torch.no_grad()
def test_a_statistic_that_is_written_somewhere_is_read(write):
    def attend(x, total):
        mixed, more = flex.flex_attention(x, x, x, return_aux=flex.AuxRequest(lse=True))
        write(total, more.lse)
        return mixed

    x, found, expected = torch.randn(1, 2, 12, 16), torch.ones(1, 2, 12), torch.ones(1, 2, 12)
    compiled(attend, dtype=torch.bfloat16)(x, found)
    attend(x, expected)
    torch.testing.assert_close(found, expected)


def test_explain_takes_a_learned_bias():
    found = fxcast.explain(attending(), torch.randn(2, 12, 8))
    assert [x.reason for x in found.rows if x.op == "flex_attention"] == ["whitelist"]
