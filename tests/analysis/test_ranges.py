"""A constant outside half's range is followed through the ops that keep its size."""

import pytest
import torch
from torch import nn

from tests.programs import assert_same_program, compiled, dtypes, net, rows

OUT_OF_RANGE = {
    "signs": lambda self, x: (-(x * 1e6)).abs().flip(0),
    "tensor": lambda self, x: x * torch.as_tensor(1e6),
    "for NaN": lambda self, x: x.log().nan_to_num(-1e9),
    "filled": lambda self, x: x.index_fill(1, torch.tensor([0]), 1e6),
    "float64 buffer": lambda self, x: x * self.huge,
    "tiny copies": lambda self, x: torch.cat([(x * 1e-9).float()] * 2),
    "tiny tensor": lambda self, x: x * torch.tensor(1e-9),
}
BACK_IN_RANGE = {
    "added to": lambda self, x: x * 1e-9 + x,
    "beside others": lambda self, x: torch.where(x > 0, x, torch.tensor(1e-9)),
    "a mask that is cut off": lambda self, x: x.masked_fill(x > 0, -1e9).relu() + x,
    "with a bias": lambda self, x: self.fc(x * 1e-9),
}


def last_dtype(operand):
    model = net(
        lambda self, x: self.last(operand(self, x)),
        last=nn.Linear(16, 8, bias=False),
        huge=torch.tensor(1e6, dtype=torch.float64),
    )
    return dtypes(assert_same_program(model, [rows()], compiled), "linear")[-1]


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_layer_that_reads_it_is_float32(name):
    assert last_dtype(OUT_OF_RANGE[name]) == "float32"


@pytest.mark.parametrize("name", BACK_IN_RANGE)
def test_a_layer_that_it_does_not_reach_stays_half(name):
    assert last_dtype(BACK_IN_RANGE[name]) == "float16"
