import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast import Policy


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
        ({"kernels": "no"}, "True or False"),
    ],
)
def test_bad_field_names_the_way_out(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Policy(**fields)
