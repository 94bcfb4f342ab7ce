"""A kernel's failure costs only the calls like it, and running out of memory costs nothing."""

import errno
import os
from unittest import mock

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from fxcast.ops import dispatch, fallback
from tests.kernels.native_support import half_arithmetic
from tests.programs import assert_same_program, compiled, error, net, traced

KERNELS = dispatch.implementation("rnn", "cpu")


def two_layers():
    return net(
        lambda self, x: self.wide(self.narrow(x)[0])[0], narrow=nn.GRU(16, 16), wide=nn.GRU(16, 32)
    )


def fail_if(monkeypatch, function, condition):
    """Returns the layers that the kernel has served."""
    served, original = [], getattr(KERNELS, function)

    def run(layer, *args):
        if condition(layer):
            raise RuntimeError("no such tile")
        served.append(layer)
        return original(layer, *args)

    monkeypatch.setattr(KERNELS, function, run)
    return served


@pytest.mark.falls_back
@pytest.mark.parametrize("wrap", [compiled, traced])
@pytest.mark.parametrize("function", ["forward", "backward"])
def test_another_layer_keeps_its_kernel(monkeypatch, function, wrap):
    served = fail_if(monkeypatch, function, lambda layer: layer.hidden_size == 32)
    model, x = two_layers(), torch.randn(5, 3, 16)
    with pytest.warns(FxcastWarning, match="gru with 32 units.*no such tile"):
        assert_same_program(model, (x,), wrap)
    served.clear()
    report = assert_same_program(model, (x,), wrap)
    assert [layer.hidden_size for layer in served] == [16]
    narrow, wide = [row.kernel for row in report.rows if row.op == "gru"][-2:]
    assert narrow.startswith("fxcast C++") and wide == "fxcast reference"
    assert [note for note in report.notes if "gru with 32 units" in note and "no such" in note]


@pytest.mark.falls_back
def test_another_batch_size_keeps_the_kernel(monkeypatch):
    served = fail_if(monkeypatch, "forward", lambda layer: layer.input.shape[1] > 8)
    module = traced(two_layers())
    with pytest.warns(FxcastWarning):
        module(torch.randn(5, 16, 16))
    module(torch.randn(5, 4, 16))
    assert len(served) == 2


@pytest.mark.falls_back
@pytest.mark.parametrize(("op", "function"), [("linear", "matmul"), ("sru", "forward")])
def test_the_report_names_the_layer_that_fell_back(monkeypatch, op, function):
    broken = mock.Mock(side_effect=OSError("no kernel today"))
    monkeypatch.setattr(dispatch.implementation(op, "cpu"), function, broken)
    model = nn.Sequential(nn.Linear(16, 24), fxcast.nn.SRU(24, 24, 1))
    with half_arithmetic(False), pytest.warns(FxcastWarning):
        compiled(model)(torch.randn(5, 3, 16))
    rows = [row for row in fxcast.report().rows if row.family]
    assert {row.family for row in rows if row.kernel == "fxcast reference"} == {op}
    assert all("C++" in row.kernel for row in rows if row.family != op)


def test_an_error_that_the_reference_raises_too_is_the_callers(monkeypatch):
    fail_if(monkeypatch, "forward", lambda layer: True)
    reference = dispatch.implementation("rnn", "reference")
    monkeypatch.setattr(reference, "forward", mock.Mock(side_effect=ValueError("bad input")))
    with pytest.raises(ValueError, match="bad input"):
        traced(two_layers())(torch.randn(5, 3, 16))
    assert not fallback.failures


def failed_allocation():
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError as error:
        return error


def wrapped(cause):
    error = RuntimeError("the launch failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "raised",
    [
        failed_allocation(),
        MemoryError(),
        torch.OutOfMemoryError(),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        RuntimeError("std::bad_alloc"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        wrapped(MemoryError()),
    ],
    ids=lambda error: repr(error)[:40],
)
def test_running_out_of_memory_propagates_and_changes_nothing(raised):
    model, x = two_layers(), torch.randn(5, 3, 16)
    module = traced(model)
    with mock.patch.object(KERNELS, "forward", side_effect=raised), pytest.raises(type(raised)):
        module(x)
    assert error(module(x), model(x)) < 5e-3 and not fallback.failures


def test_too_little_shared_memory_is_a_failure_of_the_route():
    assert not fallback.is_out_of_memory(RuntimeError("out of resource: shared memory"))


def test_a_failed_allocation_in_backward_leaves_the_kernel_in_use(monkeypatch):
    module = traced(two_layers())
    loss = module(torch.randn(5, 3, 16)).sum()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocate memory"):
        patch.setattr(KERNELS, "matmul", lambda *args: torch.empty(2**60, dtype=torch.uint8))
        loss.backward(retain_graph=True)
    served = fail_if(monkeypatch, "backward", lambda layer: False)
    loss.backward()
    assert len(served) == 2
