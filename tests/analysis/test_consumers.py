"""Angles and masked scores keep their digits, however the ops after the product are spelt."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fxcast
from tests.programs import compiled, dtypes, error, net, rows

WAVES = {
    "interleaved": lambda a: a.repeat_interleave(2, -1).cos(),
    "complex": lambda a: torch.view_as_real((1j * a).exp()),
    "wrapped": lambda a: (torch.hstack([a, a]) % (2 * math.pi)).sin(),
    "many views": lambda a: a[None].expand(2, -1, -1).mT.contiguous().flatten(0, 1).T.clone().cos(),
}
SCORES = {
    "cast": lambda s: s.type_as(s).clamp(max=50).softmax(-1),
    "logarithm": lambda s: s.log_softmax(-1).exp(),
    "by hand": lambda s: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
}


def assert_close(function, *args, tolerance=1e-6):
    assert error(compiled(function)(*args), function(*args)) < tolerance


@pytest.mark.parametrize("name", WAVES)
def test_a_table_of_late_positions_is_exact(name):
    positions = torch.arange(4001.0, 4009.0)[:, None]
    assert_close(lambda p, f: WAVES[name](p @ f), positions, torch.rand(1, 16))


@pytest.mark.parametrize("equation", ["i,j->ij", "i,j", "...,j->j..."])
def test_an_einsum_that_sums_nothing_is_exact(equation):
    assert_close(lambda a, b: torch.einsum(equation, a, b), *torch.rand(2, 8) * 1000)


@pytest.mark.parametrize("equation", ["i,i", "i,j->i", "...,j->j"])
def test_an_einsum_that_sums_is_half(equation):
    compiled(lambda a, b: torch.einsum(equation, a, b))(*torch.rand(2, 8))
    assert dtypes(fxcast.report(), "einsum") == ["float16"]


@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (3, "float16")])
def test_a_convolution_gives_angles_only_of_a_few_coordinates(width, dtype):
    compiled(lambda x, w: F.conv1d(x, w).sin())(torch.rand(1, 2, 8), torch.randn(16, 2, width))
    assert dtypes(fxcast.report(), "conv1d") == [dtype]


@pytest.mark.parametrize(
    "scores",
    [lambda x, mask: torch.baddbmm(mask, x, x.mT), lambda x, mask: F.linear(x[0], x[0], mask[0])],
    ids=["baddbmm", "linear"],
)
@pytest.mark.parametrize("name", SCORES)
def test_a_row_that_a_mask_hides_is_not_nan(name, scores):
    mask = torch.full((1, 4, 4), -1e9).triu()
    x = rows()[None] / 4
    assert_close(lambda *args: SCORES[name](scores(*args)), x, mask, tolerance=1e-3)


def test_a_mask_is_split_off_in_a_graph_of_real_tensors():
    def attend(mask, x):
        return torch.baddbmm(mask, x, x.mT).softmax(-1)

    args = torch.full((1, 4, 4), -1e9).triu(), rows()[None] / 4
    assert 0 < error(fxcast.transform(make_fx(attend)(*args))(*args), attend(*args)) < 1e-3


def test_a_head_that_is_written_with_addmm_stays_half():
    def forward(self, x):
        return torch.addmm(self.fc.bias[None], x, 2 * self.fc.weight).log_softmax(-1)

    compiled(net(forward))(rows())
    assert dtypes(fxcast.report(), "addmm") == ["float16"]


def test_a_layer_with_a_computed_weight_stays_half_before_a_softmax():
    compiled(net(lambda self, x: F.linear(x, 2 * self.fc.weight, self.fc.bias).softmax(-1)))(rows())
    assert dtypes(fxcast.report(), "linear") == ["float16"]
