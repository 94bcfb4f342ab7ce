"""`fxcast.export`: the states that a program carries, and those that it warns of."""

import collections
import io
import warnings

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from tests.deploy.exported import (
    Net,
    X,
)
from tests.programs import error


def test_a_state_in_a_buffer_is_carried_and_one_elsewhere_gets_a_warning():
    def forward(self, x):
        output, self.state = self.rnn(x, self.state)
        return output

    model = Net(forward, rnn=nn.GRU(16, 8), state=torch.zeros(1, 3, 8))
    with pytest.warns(FxcastWarning, match="sets state.*buffer"):
        fxcast.export(model, X)
    del model.state
    model.register_buffer("state", torch.zeros(1, 3, 8))
    run = fxcast.export(model, X).module()
    assert all(error(run(x), model(x)) < 2e-3 for x in (X, X[:1].expand_as(X), X * 0))


@pytest.mark.parametrize("start", [{}, {"state": None}])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_state_that_starts_as_nothing_gets_the_warning_and_a_kept_output_none(layer, start):
    def forward(self, x):
        self.kept, self.state = self.rnn(x, getattr(self, "state", None))
        return self.kept

    model = Net(forward, rnn=layer(16, 8), kept=None, **start)
    with pytest.warns(FxcastWarning, match=r"sets state(\[0], state\[1])?, but"):
        fxcast.export(model, X)


@pytest.mark.parametrize("is_of_the_class", [False, True])
@pytest.mark.parametrize("start", [0.0, [], None])
def test_a_state_may_start_as_any_value_under_another_modules_name(start, is_of_the_class):
    class Model(nn.Module):
        def forward(self, x):
            self.eps = self.norm(self.fc(x)) + (self.eps or 0)
            return self.eps.tanh()

    model = Model()
    model.fc, model.norm = nn.Linear(16, 8), nn.LayerNorm(8)
    (Model if is_of_the_class else model).eps = start
    with pytest.warns(FxcastWarning, match="sets eps, but"):
        fxcast.export(model, X)


@pytest.mark.parametrize(("kind", "key"), [(dict, "h"), (collections.deque, 0)])
def test_a_state_in_a_dict_or_a_deque_gets_the_warning(kind, key):
    def forward(self, x):
        self.state[key] = self.fc(x) + self.state[key]
        return self.state[key].tanh()

    start = torch.zeros(8)
    model = Net(forward, fc=nn.Linear(16, 8), state=kind({key: start} if kind is dict else [start]))
    with pytest.warns(FxcastWarning, match=rf"sets state\[{key!r}], but"):
        fxcast.export(model, X)


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_delay_line_gets_the_warning(kind):
    def forward(self, x):
        self.line.append(self.fc(x) + self.line[0])
        del self.line[0]
        return self.line[-1].tanh()

    model = Net(forward, fc=nn.Linear(16, 8), line=kind([torch.zeros(8), torch.zeros(8)]))
    with pytest.warns(FxcastWarning, match=r"sets line\[1], but"):
        fxcast.export(model, X)


def test_a_state_in_nested_containers_gets_the_warning():
    def forward(self, x):
        state = self.layers[0]["cell"]
        state["h"] = self.fc(x) + state["h"]
        return state["h"].tanh()

    model = Net(forward, fc=nn.Linear(16, 8), layers=[{"cell": {"h": torch.zeros(8)}}])
    model.layers[0]["all"] = model.layers
    with pytest.warns(FxcastWarning, match=r"sets layers\[0]\['cell']\['h'], but"):
        fxcast.export(model, X)


@pytest.mark.parametrize("start", [{}, {"eps": None}])
def test_a_table_that_is_built_once_and_a_logged_value_are_no_states(start):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(x.size(-1)).cos()
        self.eps = self.log["mean"] = x.mean()  # The norm reads an attribute of that name.
        return self.norm(self.fc(x + self.table))

    model = Net(forward, fc=nn.Linear(16, 8), norm=nn.LayerNorm(8), table=None, log={}, **start)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        assert 0 < error(fxcast.export(model, X).module()(X), model(X)) < 2e-3


@pytest.mark.parametrize(
    ("start", "refusal"),
    [
        (None, pytest.warns(FxcastWarning, match="gives state a first value.*call the model once")),
        (torch.zeros(0), pytest.raises(ValueError, match=r"state, of shape \[0\].*model once")),
    ],
)
def test_a_buffer_that_gets_its_shape_in_the_first_call_needs_that_call(start, refusal):
    def forward(self, x):
        is_unset = self.state is None or not self.state.numel()
        self.state = self.fc(x) + (0 if is_unset else self.state / 2)
        return self.state.tanh()

    model = Net(forward, fc=nn.Linear(16, 8))
    model.register_buffer("state", start)
    with refusal:
        fxcast.export(model, X)
    with torch.no_grad():
        model(X)
    run = fxcast.export(model, X).module()
    assert all(error(run(X), model(X)) < 2e-3 for _ in range(3))


def test_a_buffer_of_one_value_may_be_replaced_by_a_scalar():
    def forward(self, x):
        self.peak = (output := self.fc(x) + self.peak).max()
        return output

    model = Net(forward, fc=nn.Linear(16, 8))
    model.register_buffer("peak", torch.zeros(1))
    run = fxcast.export(model, X).module()
    assert all(error(run(X), model(X)) < 2e-3 for _ in range(3))


def test_a_buffer_of_one_row_may_not_lose_its_first_dimension():
    def forward(self, x):
        self.mean = (output := self.fc(x) + self.mean[0]).flatten(0, -2).mean(0)
        return output

    model = Net(forward, fc=nn.Linear(16, 8))
    model.register_buffer("mean", torch.zeros(1, 8))
    with pytest.raises(ValueError, match="keeps its shape"):
        fxcast.export(model, X)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_loop_may_read_tensors_that_are_plain_attributes(kernels):
    def forward(self, x):
        h = self.first
        for step in x:
            h = self.fc(step * self.gain + h + self.held[0]).tanh()
        for row in self.table:
            h = self.fc(h * row).tanh()
        return h

    model, x = Net(forward, fc=nn.Linear(16, 16)), torch.randn(20, 4, 16)
    model.first, model.gain = torch.randn(4, 16), torch.tensor(0.5)
    model.held, model.table = [torch.randn(16)], torch.randn(6, 16)
    program = fxcast.export(
        model, x, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], kernels=kernels
    )
    torch.export.save(program, file := io.BytesIO())
    run = torch.export.load(file).module()
    assert all(0 < error(run(x[:length]), model(x[:length])) < 2e-3 for length in (20, 7))
