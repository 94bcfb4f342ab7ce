"""Blocks that share one `nested_compile_region`, of which only the second overflows."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from tests.marks import slow
from tests.programs import compiled, error, functionalized, inductor, net, rows


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 16)

    def plain(self, x):
        return self.up(x).tanh()

    forward = torch.compiler.nested_compile_region(plain)


class Bare(nn.Linear):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return nn.functional.linear(x, self.weight)


apply = torch.compiler.nested_compile_region(lambda block, x: block.plain(x))


def as_modules(self, x):
    return self.blocks[1](self.blocks[0](x))


def as_function(self, x):
    return apply(self.blocks[1], apply(self.blocks[0], x))


def checkpointed(self, x):
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def guarded(self, x):
    x = self.blocks[0](x)
    with torch.autocast("cpu", enabled=False):
        return self.blocks[1](x)


def model_of(forward):
    model = net(forward, blocks=nn.ModuleList([Block(), Block()]))
    model.blocks[1].up.weight.data *= 1e7
    return model


def linears():
    return [(x.module, x.dtype) for x in fxcast.report().rows if x.op == "linear"]


@pytest.mark.parametrize("wrap", [compiled, slow(functionalized), slow(inductor)])
@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (as_modules, {"float_modules": "blocks.1"}),
        (as_function, {"pins": [("blocks.1.up", "linear")]}),
        (checkpointed, {"float_modules": "blocks.1"}),
        (guarded, {}),
    ],
)
def test_each_call_gets_its_own_precision(wrap, forward, options):
    model, x = model_of(forward), rows(requires_grad=True)
    assert error(wrap(model, **options)(x), model(x)) < 1e-3
    assert [dtype for _, dtype in linears()] == ["float16", "float32"]


def test_only_the_call_before_a_logarithm_stays_in_float32():
    model = net(lambda self, x: as_modules(self, x).abs().log(), blocks=nn.ModuleList())
    model.blocks.extend(Bare(16, 16) for _ in range(2))
    compiled(model)(rows(requires_grad=True))
    assert linears() == [("blocks.0", "float16"), ("blocks.1", "float32")]


@pytest.mark.parametrize("forward", [as_modules, checkpointed])
def test_calibrate_pins_the_block_that_overflows(forward):
    policy = fxcast.calibrate(model_of(forward), [rows()])
    assert [pin.module for pin in policy.pins] == ["blocks.1.up"]


def test_inductor_gets_one_body_where_the_calls_are_alike():
    with mock.patch("fxcast.compilers._inductor", lambda _, module, __: module):
        inductor(model_of(as_modules))(rows(requires_grad=True))
    assert linears() == [("blocks.0.up", "float16")]
