"""What keeps a product in float32 is seen across the border of a subgraph."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxcast
from tests.programs import compiled, dtypes, error, net, rows

BORDERS = {
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "cond": lambda function, x: torch.cond(x.isfinite().all(), function, torch.sin, (x,)),
    "else": lambda function, x: torch.cond(x.isnan().any(), torch.sin, function, (x,)),
}


def masked(x):
    return x.masked_fill(x > 1, -1e9)


PROGRAMS = {
    "logarithm outside": lambda self, x, inside: inside(self.fc, x).abs().log(),
    "logarithm inside": lambda self, x, inside: inside(torch.log, self.fc(x).abs()),
    "constant outside": lambda self, x, inside: inside(self.fc, masked(x)),
    "constant inside": lambda self, x, inside: self.fc(inside(masked, x)),
    "both inside": lambda self, x, inside: inside(self.fc, inside(masked, x)),
}


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_product_stays_in_float32(name, border):
    model, args = net(PROGRAMS[name]), (rows(), BORDERS[border])
    assert error(compiled(model)(*args), model(*args)) < 1e-6
    assert fxcast.report().graphs == 1


@pytest.mark.parametrize("border", BORDERS)
def test_a_harmless_one_runs_in_half(border):
    model = net(lambda self, x: BORDERS[border](self.fc, self.fc(x)).softmax(-1).log())
    compiled(model)(rows())
    assert dtypes(fxcast.report(), "linear") == ["float16"] * 2


def test_an_exported_region_is_a_border_too_and_the_program_gets_no_marks():
    def forward(self, x):
        with torch.no_grad():
            product = self.fc(x)
        return product.abs().log()

    model, x = net(forward), rows()
    program = torch.export.export(model, (x,)).module()
    assert error(fxcast.transform(program)(x), model(x)) < 1e-6
    bodies = [x for x in program.children() if isinstance(x, torch.fx.GraphModule)]
    assert bodies and not any("fxcast_use" in x.meta for body in bodies for x in body.graph.nodes)
