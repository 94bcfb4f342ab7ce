"""Sizes that `fxcast.export` keeps free, and what it says of those that it cannot."""

import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxcast
from fxcast.errors import FxcastWarning
from fxcast.reporting import records
from tests.deploy.exported import (
    BATCH,
    FREE,
    LENGTH,
    MODELS,
    Net,
    X,
    assert_matches,
    exported,
    half_names,
    mlp,
)


def every_third(self, x):
    h = x[0]
    for t in range(x.shape[0]):
        h = self.fc(h) + x[t] if t % 3 else h.tanh()
    return h


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (every_third, "dimension 0 of x cannot stay dynamic.*The loop at .*test_export_sizes.py"),
        (lambda self, x: self.fc(x).reshape(6, -1, 16) + X, "dimension 0 of x cannot stay"),
        (lambda self, x: self.fc(x) if x.shape[0] > 4 else x, r"(?s)min or a max.*length"),
    ],
    ids=["unrolled loop", "constant", "branch"],
)
def test_a_length_that_cannot_stay_free_is_an_error(forward, message):
    with pytest.raises(ValueError, match=message):
        fxcast.export(Net(forward, fc=nn.Linear(16, 16)), X, dynamic_shapes=({0: LENGTH},))


def test_a_size_that_auto_lets_go_gets_a_warning():
    with pytest.warns(FxcastWarning, match="dimension 2 of input cannot stay dynamic"):
        program = fxcast.export(mlp(), X, dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO},))
    assert program.module()(X[:4]).shape == (4, 3, 4)


def test_a_size_that_a_branch_narrows_gets_a_warning():
    model = Net(lambda self, x: self.fc(x) if x.shape[0] < 9 else x, fc=nn.Linear(16, 16))
    with pytest.warns(FxcastWarning, match="every size of dimension 0 of x, such as 9, 10"):
        fxcast.export(model, X, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        program = fxcast.export(model, X, dynamic_shapes=({0: Dim.DYNAMIC(max=8), 1: Dim.AUTO},))
    assert_matches(program.module(), model, [(8, 2), (1, 1)])


def test_a_guard_with_an_alternative_does_not_hide_the_next():
    def forward(self, x):
        x = x.tanh() if (x.shape[0] > x.shape[1]) | (x.shape[0] > 2) else x
        return self.fc(x) if x.shape[1] < 9 else x

    model, shapes = Net(forward, fc=nn.Linear(16, 16)), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    with pytest.warns(FxcastWarning, match="every size of dimension 1 of x, such as 9"):
        program = fxcast.export(model, X, dynamic_shapes=shapes)
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(torch.randn(20, 9, 16))


def test_a_dim_without_a_name_takes_a_loop_of_one_step():
    def forward(self, x):
        h = x[0]
        for step in x[1:]:
            h = self.fc(h).tanh() + step
        return h

    model, before = Net(forward, fc=nn.Linear(16, 16)), len(records.compiled_graphs)
    program = fxcast.export(model, X, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert_matches(program.module(), model)
    assert len(records.compiled_graphs) == before + 1


@pytest.mark.parametrize("first", [0, 2])
def test_items_from_both_ends_of_a_list_put_no_guard_on_its_length(first):
    def forward(self, x):
        h, outputs = x[0], []
        for step in x:
            outputs.append(h := self.fc(h).tanh() + step)
        return outputs[first] + outputs[-1]

    model, shapes = Net(forward, fc=nn.Linear(16, 16)), ({0: Dim("length", min=3)},)
    program = fxcast.export(model, X, dynamic_shapes=shapes)
    assert_matches(program.module(), model, [(3, 3), (9, 3)])


def test_the_square_of_a_steps_number_puts_no_guard_on_the_length():
    def forward(self, x):
        h = x[0]
        for t in range(len(x)):
            h = self.fc(h).tanh() + x[t] * (3 * t * t % 7)
        return h

    model = Net(forward, fc=nn.Linear(16, 16))
    assert_matches(exported(model).module(), model)


def test_the_example_may_have_a_batch_of_one():
    model = MODELS["gru"]()
    assert_matches(fxcast.export(model, X[:, :1], dynamic_shapes=FREE).module(), model)


@pytest.mark.parametrize("dims", [(LENGTH, BATCH), (Dim.DYNAMIC,) * 2], ids=["named", "dynamic"])
def test_an_example_of_one_row_may_be_transposed(dims):
    def forward(self, x):
        return self.fc(self.rnn(x.transpose(0, 1).contiguous())[0])

    model = Net(forward, rnn=nn.GRU(16, 16, batch_first=True), fc=nn.Linear(16, 4))
    with pytest.warns(FxcastWarning, match="repeated the example"):
        program = fxcast.export(model, X[:, :1], dynamic_shapes=(dict(enumerate(dims)),))
    assert_matches(program.module(), model)


def test_a_model_that_dynamo_cannot_trace_keeps_its_length_too():
    def forward(self, x):
        torch._dynamo.graph_break()
        return self.fc(self.rnn(x)[0])

    model = Net(forward, rnn=nn.GRU(16, 16), fc=nn.Linear(16, 4))
    program = exported(model)
    assert {"rnn.weight_hh_l0", "fc.weight"} <= half_names(program)
    assert_matches(program.module(), model)
