"""A model that is stored in half keeps its dtype, and gets the kernels that are faster."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from fxcast.kernels.cpu import native
from tests.marks import slow
from tests.programs import (
    EVERY_TRACER,
    HALVES,
    assert_same_program,
    compiled,
    error,
    inductor,
    net,
    rows,
)


def forward(self, x):
    h = self.conv(self.rnn(self.fc(x))[0])[None]
    mask = torch.zeros(4, 4)
    h = F.scaled_dot_product_attention(h, h, h, mask)[0]
    return torch.addmm(self.fc.bias, h, self.fc.weight) @ h.T


def model_in(dtype):
    return net(forward, rnn=nn.GRU(16, 16), conv=nn.Conv1d(4, 4, 1)).to(dtype)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("wrap", [*EVERY_TRACER, slow(inductor)])
@pytest.mark.parametrize("dtype", HALVES)
def test_it_is_the_same_program_on_faster_kernels(dtype, wrap):
    x, tolerance = rows(dtype=dtype, requires_grad=True), 8 * torch.finfo(dtype).eps
    report = assert_same_program(model_in(dtype), [x], wrap, tolerance)
    kernels = {row.op: row.kernel for row in report.rows if row.op in ("linear", "addmm")}
    is_ours = native.outruns_torch(dtype)
    assert [name.startswith("fxcast") for name in kernels.values()] == [is_ours] * 2


@pytest.mark.parametrize("dtype", HALVES)
def test_results_are_as_close_to_float64_as_rounding_allows(dtype):
    model, x = nn.Linear(300, 70).to(dtype), torch.randn(33, 300, dtype=dtype)
    expected = copy.deepcopy(model).double()(x.double())
    assert error(compiled(model)(x), expected) < torch.finfo(dtype).eps


def test_without_kernels_and_under_autocast_torch_runs_it():
    model, x = nn.Linear(16, 16).bfloat16(), rows(dtype=torch.bfloat16)
    compiled(model, kernels=False)(x)
    with torch.autocast("cpu"):
        compiled(model)(x)
    assert [row.kernel for row in fxcast.report().rows] == ["torch"] * 2


@pytest.mark.parametrize("records", [True, False])
def test_a_traced_sru_may_be_halved_after_transform(records):
    model = net(lambda self, x: self.sru(x)[0], sru=fxcast.nn.SRU(16, 16, layer_norm=True))
    x = torch.randn(5, 3, 16)
    expected = model(x)
    with torch.set_grad_enabled(records):
        found = fxcast.transform(torch.fx.symbolic_trace(model)).half()(x.half())
    assert found.dtype == torch.float16 and error(found, expected) < 3e-3
