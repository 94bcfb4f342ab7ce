"""MPS, XPU and the like keep torch's own recurrent ops. Here the CPU plays such a device."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fxcast
from fxcast.kernels.reference import rnn as reference
from fxcast.ops import dispatch
from tests.kernels.cuda.cases import compare_after_reuse, make_layer
from tests.programs import assert_same_program, compiled, error, functionalized, net, traced


@pytest.fixture
def no_kernels(monkeypatch):
    def leave_the_cpu():
        monkeypatch.setitem(dispatch.DEVICES, "rnn", ("cuda",))
        monkeypatch.setitem(dispatch.DEVICES, "sru", ("cuda",))
        monkeypatch.setattr(reference, "forward", mock.Mock(side_effect=AssertionError("the loop")))

    return leave_the_cpu


def padded(self, x):
    output, state = self.rnn(x)
    return output.clone().mul_(2), state


def packed(self, x):
    output, state = self.rnn(pack_padded_sequence(x, torch.tensor([5, 4, 2])))
    return pad_packed_sequence(output)[0], state


@pytest.mark.parametrize(
    ("forward", "wrap"),
    [(padded, compiled), (padded, functionalized), (padded, traced), (packed, functionalized)],
)
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_a_sequence_runs_on_torchs_op_in_float32_and_the_report_says_so(
    no_kernels, cls, forward, wrap
):
    no_kernels()
    model = net(forward, rnn=cls(16, 16, 2, bidirectional=True))
    report = assert_same_program(model, (torch.randn(5, 3, 16),), wrap, tolerance=1e-5)
    rows = [(row.dtype, row.kernel) for row in report.rows if row.op == cls.__name__.lower()]
    assert rows == [("float32", "torch")] and not report.lowered_ops
    assert [note for note in report.notes if "no kernels for cpu" in note]


def test_a_transformed_module_that_is_moved_there_leaves_the_loop_too(no_kernels):
    model = net(
        lambda self, x: self.cell(self.rnn(x)[0][-1]), rnn=nn.GRU(16, 16), cell=nn.GRUCell(16, 16)
    )
    module, x = traced(model), torch.randn(5, 3, 16)
    no_kernels()
    assert error(module(x), model(x)) < 2e-3


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn_tanh"])
def test_backward_reads_no_memory_that_autograd_cannot_see(no_kernels, kind):
    no_kernels()
    compare_after_reuse(make_layer(kind, torch.float32, layers=2))


def test_the_report_says_that_an_sru_runs_on_a_loop(no_kernels):
    no_kernels()
    compiled(fxcast.nn.SRU(16, 16, 1))(torch.randn(5, 3, 16))
    report = fxcast.report()
    assert [row.kernel for row in report.rows if row.op == "sru"] == ["fxcast reference"]
    assert [note for note in report.notes if "an SRU on a loop" in note]
