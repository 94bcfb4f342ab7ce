"""Run the CUDA code on CPU tensors. It needs TRITON_INTERPRET=1 from the start of the process."""

import pytest
import torch
import triton
import triton.language as tl

from fxcast.kernels import dispatch
from fxcast.selfcheck import check_device
from tests.kernels.cuda.cases import use_cuda_code_on_the_cpu
from tests.kernels.cuda.comparisons import TestLayer, TestScan  # noqa: F401
from tests.kernels.cuda.interpreter import make_strict


@pytest.fixture(autouse=True)
def device(monkeypatch):
    make_strict(monkeypatch)
    use_cuda_code_on_the_cpu(monkeypatch)
    return "cpu"


@triton.jit
def _fill(pointer, COUNT: tl.constexpr):
    tl.store(pointer + tl.arange(0, COUNT), 1.0)


def test_the_interpreter_catches_a_stray_store():
    with pytest.raises(Exception, match="no element of the kernel's arguments"):
        _fill[(1,)](torch.zeros(8)[::2], 4)


@pytest.mark.slow
def test_the_self_check_passes_on_every_route(monkeypatch):
    monkeypatch.setitem(dispatch.DEVICES, "linear", ())
    outcomes = list(check_device(torch.device("cpu")))
    assert [outcome for outcome in outcomes if not outcome.matches] == []
    kernels = {"Triton", "cuDNN", "Triton on-chip", "Triton per-step"}
    assert {outcome.kernel for outcome in outcomes} == kernels
