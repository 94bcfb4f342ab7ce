"""An op's name means the same in every kind of graph."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxcast
from fxcast.errors import FxcastWarning
from tests.marks import slow
from tests.programs import compiled, error, net


def decomposed(model, args, **fields):
    program = torch.export.export(model, args).run_decompositions()
    return fxcast.transform(program.module(), **fields)


def dispatched(model, args, **fields):
    return fxcast.transform(make_fx(model)(*args), **fields)


@pytest.mark.parametrize("wrap", [compiled, slow(decomposed), dispatched])
@pytest.mark.parametrize(
    ("layer", "op", "other"),
    [
        (lambda: nn.Linear(8, 8), nn.Linear, nn.Conv1d),
        (lambda: nn.Linear(8, 8, bias=False), nn.Linear, nn.Conv1d),
        (lambda: net(lambda self, x: x @ self.fc.weight[:8, :8].t()), torch.matmul, nn.Conv1d),
        (lambda: nn.Conv1d(8, 8, 1), nn.Conv1d, nn.Conv2d),
        (lambda: nn.ConvTranspose1d(8, 8, 1), nn.ConvTranspose1d, nn.Conv1d),
        (lambda: nn.Conv1d(8, 8, 1), torch.ops.aten.convolution, nn.Linear),
    ],
)
def test_the_blacklist_holds_however_a_graph_spells_the_op(wrap, layer, op, other):
    model, x = nn.Sequential(layer()), 1e6 * torch.randn(2, 8, 8)
    assert error(wrap(model, (x,), blacklist=[op])(x), model(x)) < 1e-6
    assert not wrap(model, (x,), blacklist=[other])(x).isfinite().all()


@pytest.mark.parametrize("op", [nn.MultiheadAttention, "nn.MultiheadAttention"])
def test_multi_head_attention_is_named_by_its_class(op):
    model, x = nn.MultiheadAttention(8, 2), 1e6 * torch.randn(3, 8)
    assert error(compiled(model, blacklist=op)(x, x, x)[0], model(x, x, x)[0]) < 1e-5


@pytest.mark.parametrize("name", ["encoder.0.linear", "norm.linear"])
def test_a_modules_name_among_the_ops_warns(name):
    with pytest.warns(FxcastWarning, match="every linear, in any module.*float_modules"):
        fxcast.Policy(blacklist=name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op", ["F.linear", "functional.linear", "Tensor.mm", "linalg.norm"])
def test_torchs_own_prefixes_do_not(op):
    assert fxcast.Policy(blacklist=op) == fxcast.Policy(blacklist=op.partition(".")[2])
