"""Derivatives and maps that a program takes inside its own forward."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fxcast
from fxcast.analysis.decision import ROUNDED
from tests.passes.loops import looping, steps
from tests.programs import assert_same_program, compiled, functionalized, net, rows


def by_dual_level(function, primals, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents)))


def by_vmap(function, primals, tangents):
    return torch.func.vmap(function)(*primals), tangents[0]


@pytest.mark.parametrize("wrap", [compiled, functionalized])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear, nn.GRUCell])
def test_a_dual_level_gives_its_tangents(layer, trains, wrap):
    model = net(lambda self, x: by_dual_level(self.layer, (x,), (x.cos(),)), layer=layer(16, 16))
    with torch.set_grad_enabled(trains):
        assert_same_program(model, (rows(),), wrap)


@pytest.mark.generates
@pytest.mark.parametrize("transform", [torch.func.jvp, by_dual_level, by_vmap])
def test_a_weight_inside_a_transform_in_a_step_gets_its_gradient(transform):
    def step(self, h, x):
        value, slope = transform(lambda h: self.fc(h).tanh(), (h + x,), (x,))
        return value, slope + self.fc(h)

    notes = assert_same_program(looping(step), (steps(),), functionalized).notes
    assert any("runs as one scan" in note for note in notes)
    assert any("not scaled inside torch.func" in note for note in notes)
    assert fxcast.report().gradients_scaled is False


def test_a_backward_inside_forward_is_not_compiled_as_the_users_code():
    def forward(self, x):
        score = self.fc(self.gru(x)[0]).sum()
        return torch.autograd.grad(score, x, create_graph=True)[0].square()

    assert_same_program(net(forward, gru=nn.GRU(16, 16)), (steps(requires_grad=True),))
    assert all(row.source.startswith(__file__) for row in fxcast.report().rows)


def test_a_transform_with_no_half_op_in_it_gets_no_note():
    model = net(lambda self, x: torch.vmap(torch.sin)(self.fc(x)))
    assert not assert_same_program(model, (rows(),)).notes


def test_one_with_a_half_op_in_a_branch_gets_it():
    def forward(self, x):
        return torch.vmap(lambda row: torch.cond(row.sum() > 0, self.fc, torch.sin, (row,)))(
            self.fc(x)
        )

    compiled(net(forward))(rows())
    assert any("not scaled inside torch.func" in note for note in fxcast.report().notes)
    assert fxcast.report().gradients_scaled is False


def kernels_of_layers():
    return [row.kernel for row in fxcast.report().rows if row.op == "linear"]


def test_the_report_names_no_kernel_of_ours_inside_a_transform():
    model = net(lambda self, x: torch.vmap(self.fc)(self.fc(x)[None]))
    compiled(model)(rows())
    outside, inside = kernels_of_layers()
    assert inside == (ROUNDED if outside.startswith("fxcast") else outside)


def test_nor_any_rounding_of_a_cell_that_stays_float32():
    model = net(lambda self, x: by_dual_level(self.cell, (x,), (x.cos(),)), cell=nn.GRUCell(16, 16))
    compiled(model, float_modules=["cell"])(rows())
    (cell,) = (row for row in fxcast.report().rows if row.op == "gru_cell")
    assert (cell.dtype, cell.kernel) == ("float32", "torch")


def test_nor_a_scale_where_an_enabled_model_is_mapped():
    torch.vmap(fxcast.enable(net(lambda self, x: self.fc(x))))(rows()[None])
    assert kernels_of_layers() in ([ROUNDED], ["torch"])
    assert fxcast.report().gradients_scaled is False


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cells_that_are_rolled_up_inside_a_transform_have_a_row(dtype):
    def total(x):
        hidden = x
        for _ in range(3):
            hidden = cell(x, hidden)
        return hidden.sum()

    cell = nn.GRUCell(16, 16, dtype=dtype)
    compiled(torch.func.grad(total))(rows(dtype=dtype))
    (row,) = (row for row in fxcast.report().rows if row.op == "gru")
    assert (row.dtype, row.kernel) == ("float16" if dtype == torch.float32 else "bfloat16", ROUNDED)
