"""What a frozen model's policy keeps in float32 stays so wherever its modules run."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fxcast
from tests.deploy.exported import Net
from tests.deploy.frozen import compiled, frozen_names, quick_collections  # noqa: F401
from tests.programs import error

pytestmark = pytest.mark.filterwarnings("ignore:freeze found no float32 parameter")

INPUT = 300 * torch.linspace(-1, 1, 4 * 32).view(4, 32)
PINNED = {"pins": [("0.0", "linear")]}


def overflowing(**rule):
    """A frozen model whose first product passes float16's maximum, and its float64 twin."""
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)), nn.Linear(32, 32))
    model[0][0].weight.data *= 1000
    reference = copy.deepcopy(model).double()
    return fxcast.freeze(model, INPUT, **rule), reference


def wrapped(model):
    return Net(lambda self, x: self.model(x), model=model).eval()


def called(model):
    """With a second module in sight, a function has no model."""
    other = nn.Identity()
    return lambda x: other(model(x))


def exported(model):
    return fxcast.export(model, INPUT).module()


ROUTES = {
    "compiled wrapper": lambda model: compiled(wrapped(model)),
    "compiled function": lambda model: compiled(called(model)),
    "copy in a function": lambda model: compiled(called(pickle.loads(pickle.dumps(model)))),
    "enabled wrapper": lambda model: fxcast.enable(wrapped(model), compiler="eager"),
    "frozen wrapper": lambda model: compiled(fxcast.freeze(wrapped(model), INPUT)),
    "exported wrapper": lambda model: exported(wrapped(model)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_pin_holds_around_the_model(route):
    model, reference = overflowing(**PINNED)
    assert error(ROUTES[route](model)(INPUT), reference(INPUT.double())) < 2e-3
    assert frozen_names(model) == {"1.weight"}


@pytest.mark.parametrize(
    "rule", [PINNED, {"float_modules": ["0"]}, {"blacklist": ["linear"]}], ids=str
)
def test_a_rule_holds_in_a_copy_of_a_part(rule):
    model, reference = overflowing(**rule)
    output = compiled(copy.deepcopy(model[0]))(INPUT)
    assert error(output, reference[0](INPUT.double())) < 1e-5


def test_a_pin_does_not_spread_to_the_wrappers_own_layers():
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32)), overflowing(**PINNED)[0])
    rows = [x for x in fxcast.explain(model, INPUT).rows if x.op == "linear"]
    assert [x.dtype for x in rows] == ["float16", "float32", "float16"]


class Scores(nn.Module):
    def forward(self, x):
        return x @ x.t()


@pytest.mark.parametrize("policy", [{"pins": [("1", "matmul")]}, {"dtype": "bf16"}], ids=str)
def test_a_part_without_weights_keeps_its_range_in_a_graph_that_it_shares(policy):
    model = fxcast.freeze(nn.Sequential(Scores(), Scores()), INPUT / 300, **policy)
    compiled(model[0])(INPUT)
    assert error(compiled(model[1])(INPUT), INPUT.double() @ INPUT.double().t()) < 1e-2
