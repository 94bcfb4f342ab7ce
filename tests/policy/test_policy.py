import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast import Policy
from fxcast.errors import FxcastWarning
from fxcast.policy import Pin


@pytest.mark.parametrize("name", ["bf16", "bfloat16", "torch.bfloat16", " BF16 ", torch.bfloat16])
def test_dtype_has_many_spellings(name):
    assert Policy(dtype=name).dtype is torch.bfloat16


@pytest.mark.parametrize(
    "op",
    [
        *("softmax", "torch.softmax", "aten::softmax", "aten.softmax.int", "nn.Softmax"),
        *(torch.softmax, F.softmax, torch.Tensor.softmax, nn.Softmax),
        *(torch.ops.aten.softmax, torch.ops.aten.softmax.int),
    ],
)
def test_op_has_many_spellings(op):
    assert Policy(whitelist=[op]) == Policy(whitelist=op) == Policy(whitelist=("softmax",))


def test_policy_is_frozen_and_hashable():
    policy = Policy(blacklist=["mm"], float_modules=[nn.Linear, "head"])
    assert {policy: 1}[Policy(blacklist={torch.mm}, float_modules=(nn.Linear, "head"))] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.dtype = torch.bfloat16


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "flaot16"}, "Did you mean 'float16'.*bfloat16"),
        ({"dtype": torch.float32}, "Valid choices.*bf16"),
        ({"whitelist": ["sofmax"]}, "Did you mean 'softmax'"),
        ({"whitelist": [lambda x: x]}, "not a torch op.*half_function"),
        ({"whitelist": ["mm"], "blacklist": [torch.mm]}, "both whitelist and blacklist"),
        ({"weight_cache": "of"}, "Did you mean 'off'.*auto, frozen, off"),
        ({"float_modules": [nn.ReLU()]}, "subclass of nn.Module or a glob"),
        ({"dtype": "float32"}, "half dtype.*To run in float32"),
        ({"blacklist": "linear, sofmax"}, "Did you mean 'softmax'"),
        ({"blacklist": "aten::sofmax"}, "Did you mean 'softmax'"),
        ({"blacklist": "::"}, "not the name of one op"),
        ({"blacklist": "a::b::c"}, "not the name of an op"),
        ({"pins": [("fc", "linear, mm")]}, "not the name of one op"),
        ({"pins": [("fc",)]}, "pairs, such as"),
        ({"pins": [{"module": "fc", "opp": "mm"}]}, "pairs, such as"),
        ({"pins": ("fc", "linear")}, "pairs, such as"),
        ({"kernels": "no"}, "True or False"),
    ],
)
def test_bad_field_names_the_way_out(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Policy(**fields)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"blacklist": "nn.Linear, nn.Softmax"}, {"blacklist": ["linear", "softmax"]}),
        ({"blacklist": ["mm;bmm", " gelu relu,"]}, {"blacklist": ["mm", "bmm", "gelu", "relu"]}),
        ({"blacklist": ["torch::mm", "fxcast::linear"]}, {"blacklist": ["mm", "linear"]}),
        ({"whitelist": "torch.ops.prims.add.default"}, {"whitelist": torch.ops.prims.add}),
        ({"whitelist": "prims::add.default"}, {"whitelist": torch.ops.prims.add}),
        (dict.fromkeys(["pins", "whitelist", "blacklist", "half_modules", "float_modules"]), {}),
        ({"pins": {"module": "fc", "op": nn.Linear}}, {"pins": [("fc", "linear")]}),
        ({"pins": Pin("fc", "linear")}, {"pins": [("fc", "linear")]}),
        ({"weight_cache": False}, {"weight_cache": "off"}),
        ({"weight_cache": True}, {}),
        ({"weight_cache": " Frozen"}, {"weight_cache": "frozen"}),
    ],
)
def test_a_field_gives_what_was_meant(typed, meant):
    assert Policy(**typed) == Policy(**meant)


def test_a_custom_op_that_does_not_exist_warns():
    with pytest.warns(FxcastWarning, match="no op 'library::typo'.*import"):
        assert Policy(blacklist="library::typo").blacklist == ("library::typo",)
