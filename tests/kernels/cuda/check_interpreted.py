"""Run the CUDA code on CPU tensors. It needs TRITON_INTERPRET=1 from the start of the process."""

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.cuda.comparisons import TestLayer, TestScan  # noqa: F401

pytestmark = pytest.mark.usefixtures("device")


@triton.jit
def _fill(pointer, COUNT: tl.constexpr):
    tl.store(pointer + tl.arange(0, COUNT), 1.0)


def test_the_interpreter_catches_a_stray_store():
    with pytest.raises(Exception, match="no element of the kernel's arguments"):
        _fill[(1,)](torch.zeros(8)[::2], 4)
