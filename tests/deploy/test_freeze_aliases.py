"""Every way by which a model reaches a weight leads to the frozen one."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

import fxcast
from fxcast.torch_internals import regions
from tests.deploy.frozen import frozen_names, quick_collections  # noqa: F401
from tests.marks import needs_torchscript
from tests.programs import error, net, rows

Held = collections.namedtuple("Held", "weight")


def listing():
    model = net(lambda self, x: F.linear(x, self.held[0]))
    model.held = [model.fc.weight]
    return model


def nesting():
    model = net(lambda self, x: F.linear(x, self.held["layers"][0][1]))
    model.held = {"layers": [("fc", model.fc.weight)]}
    model.held["itself"] = model.held
    return model


def subclassing():
    model = net(lambda self, x: F.linear(x, self.held["fc"].weight))
    model.held = collections.OrderedDict(fc=Held(model.fc.weight))
    return model


def read_only():
    model = net(lambda self, x: F.linear(x, self.held["fc"][0]))
    model.held = immutable_dict(fc=immutable_list([model.fc.weight]))
    return model


class Mirrored(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


def mirroring():
    model = net(lambda self, x: F.linear(x, self.held.fc))
    model.held = Mirrored()
    model.held["fc"] = model.fc.weight
    return model


class Renaming(nn.Module):
    """As opacus' recurrent layers do, it registers a child's weight anew at each assignment."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16, bias=False)

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        self.register_parameter("weight", self.fc.weight)

    def forward(self, x):
        return self.fc(x)


@pytest.mark.parametrize("make", [listing, nesting, subclassing, read_only, mirroring, Renaming])
def test_a_state_dict_reaches_the_weight_that_is_read(make):
    x, other = rows(), make()
    model = fxcast.freeze(make(), (x,))
    program = fxcast.export(model, (x,)).module()
    assert error(program(x), model(x)) < 2e-3
    assert frozen_names(model) and sum(x.dim() == 2 for x in model.parameters()) == 1
    model.load_state_dict(other.state_dict())
    assert 0 < error(model(x), other(x)) < 2e-3


@needs_torchscript
def test_a_weight_that_is_tied_into_a_script_stays_float32():
    model, twin, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), nn.Linear(16, 16), rows()
    twin.weight = model[0].weight
    model[0].head = torch.jit.script(twin)
    expected = twin(x)
    assert list(frozen_names(fxcast.freeze(model, (x,)))) == ["1.weight"]
    assert torch.equal(model[0].head(x), expected)


READS = {
    "op": lambda weight: weight * 2,
    "data": lambda weight: weight.data * 2,
    "view": lambda weight: weight.t()[1:].exp(),
    "list": lambda weight: torch.tensor(weight.tolist()),
    "array": lambda weight: torch.from_numpy(weight.numpy()),
}


@pytest.mark.parametrize("name", READS)
def test_code_that_dynamo_skips_reads_a_frozen_weight_as_eager_code_does(name):
    weight = fxcast.freeze(nn.Linear(16, 16), (rows(),)).weight
    read, graphs = regions.never_a_frame(READS[name]), []
    call = torch.compile(read, backend=lambda gm, _: graphs.append(gm) or gm)
    assert torch.equal(call(weight), read(weight)) and not graphs
