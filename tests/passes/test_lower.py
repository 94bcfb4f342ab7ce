import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fxcast
from tests.programs import (
    EVERY_TRACER,
    assert_same_program,
    compiled,
    exported,
    net,
    rows,
    traced,
)

CELLS = {
    "lstm_cell": lambda **options: nn.LSTMCell(16, 12, **options),
    "gru_cell": lambda **options: nn.GRUCell(16, 12, **options),
    "rnn_tanh_cell": lambda **options: nn.RNNCell(16, 12, **options),
    "rnn_relu_cell": lambda **options: nn.RNNCell(16, 12, nonlinearity="relu", **options),
}


def state_for(name, *shape):
    return (torch.randn(shape), torch.randn(shape)) if "lstm" in name else torch.randn(shape)


@pytest.mark.parametrize("wrap", EVERY_TRACER)
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(("bias", "batch", "given"), [(True, (3,), True), (False, (), False)])
def test_cell_is_lowered(wrap, name, bias, batch, given):
    forward = (lambda self, x, s: self.cell(x, s)) if given else (lambda self, x: self.cell(x))
    args = (torch.randn(*batch, 16, requires_grad=True), state_for(name, *batch, 12))[: 1 + given]
    report = assert_same_program(net(forward, cell=CELLS[name](bias=bias)), args, wrap)
    assert report.lowered_ops == {name: 1}


def test_traced_cell_takes_a_state_or_none_at_run_time():
    model = net(lambda self, x, state=None: self.cell(x, state), cell=nn.LSTMCell(16, 12))
    wrapped, x, state = traced(model), rows(), state_for("lstm", 4, 12)
    for args in ((x,), (x, state), (x[0], (state[0][0], state[1][0]))):
        torch.testing.assert_close(wrapped(*args), model(*args), atol=2e-3, rtol=0)


def test_cell_in_a_float_module_is_lowered_in_float32():
    model = net(lambda self, x: self.cell(x), cell=nn.GRUCell(16, 12))
    report = assert_same_program(model, (rows(),), tolerance=1e-5, float_modules=[nn.GRUCell])
    assert report.lowered_ops == {"gru_cell": 1}


SEQUENCES = {
    "lstm": lambda: nn.LSTM(16, 8, 2, bidirectional=True, proj_size=5),
    "gru": lambda: nn.GRU(16, 8, 2, batch_first=True, bias=False),
    "rnn_tanh": lambda: nn.RNN(16, 8, 2, dropout=0.5).eval(),
    "rnn_relu": lambda: nn.RNN(16, 8, nonlinearity="relu"),
}


@pytest.mark.parametrize("wrap", [traced, exported])
@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("shape", [(5, 3, 16), (5, 16)])
def test_sequence_is_lowered(wrap, name, shape):
    model = net(lambda self, x: self.rnn(self.fc(x)), rnn=SEQUENCES[name]())
    assert assert_same_program(model, (torch.randn(shape),), wrap).lowered_ops[name] == 1


@pytest.mark.parametrize("kernels", [True, False])
def test_traced_sequence_takes_packed_input_and_a_state(kernels):
    model = net(lambda self, x, state: self.rnn(x, state), rnn=nn.LSTM(16, 8, bidirectional=True))
    packed = pack_sequence([rows(2), rows(5), rows(3)], enforce_sorted=False)
    assert_same_program(model, (packed, state_for("lstm", 2, 3, 8)), traced, kernels=kernels)


def test_traced_sequence_follows_train_and_eval():
    wrapped = traced(net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(16, 8, 2, dropout=0.5)))
    x = rows()
    assert not torch.equal(wrapped(x), wrapped(x))
    wrapped.eval()
    assert torch.equal(wrapped(x), wrapped(x))


@pytest.mark.parametrize("wrap", EVERY_TRACER)
@pytest.mark.parametrize("half_output", [False, True])
def test_sru_state_is_float32_whatever_its_output(wrap, half_output):
    def forward(self, x):
        hidden, cell = self.sru(x)
        return self.fc(hidden), self.fc(cell)

    model = net(forward, sru=fxcast.nn.SRU(16, 16, amp_recurrence_fp16=half_output))
    assert assert_same_program(model, (torch.randn(5, 3, 16),), wrap).lowered_ops["sru"] == 2


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_without_kernels_no_fxcast_op_runs(wrap):
    def forward(self, x):
        x = self.sru(self.rnn(x)[0])[0]
        return self.cell(x[1], self.cell(x[0]))

    model = net(forward, rnn=nn.GRU(16, 16), sru=fxcast.nn.SRU(16, 16), cell=nn.LSTMCell(16, 8))
    args = (torch.randn(3, 2, 16),)
    report = assert_same_program(model, args, wrap, kernels=False)
    assert not report.lowered_ops
    wrapped = wrap(model, args, kernels=False)
    wrapped(*args)
    with torch.profiler.profile() as profile:
        wrapped(*args)
    assert [event.name for event in profile.events() if "fxcast::" in event.name] == []


def test_a_zero_state_that_is_written_is_kept():
    def forward(self, x):
        state = x.new_zeros(1, 16)
        state[:, :8] = 1
        return self.rnn(x, state)

    assert_same_program(net(forward, rnn=nn.GRU(16, 16)), (torch.randn(5, 16),))


@pytest.mark.parametrize("through_the_view", [False, True])
def test_a_zero_state_that_is_written_beside_its_view_is_kept(through_the_view):
    def forward(self, x):
        zeros = x.new_zeros(16)
        state = zeros.unsqueeze(0)
        (state if through_the_view else zeros).add_(1)
        return self.rnn(x, state)

    assert_same_program(net(forward, rnn=nn.GRU(16, 16)), (torch.randn(5, 16),))


def test_integers_given_to_a_cell_in_a_loop_get_torchs_error():
    def forward(self, x):
        h = torch.zeros(3, 8)
        for step in x:
            h = self.cell(step, h)
        return h

    with pytest.raises(RuntimeError, match="same dtype"):
        compiled(net(forward, cell=nn.GRUCell(8, 8)))(torch.ones(20, 3, 8, dtype=torch.int64))
