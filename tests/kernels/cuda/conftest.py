import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.kernels.cuda.launches import generate_without_running
from tests.kernels.cuda.stand_ins import use_cuda_code_on_the_cpu


@pytest.fixture
def device(monkeypatch):
    """Where the CUDA code runs: on the GPU if there is one, or else on stand-ins."""
    # torch gives this warning when it does not recognise the flat buffer.
    warnings.filterwarnings("error", "RNN module weights are not part", module="fxcast")
    if torch.cuda.is_available():
        return "cuda"
    use_cuda_code_on_the_cpu(monkeypatch)
    return "cpu"


@pytest.fixture
def fake_cuda(monkeypatch):
    """With no GPU this needs `fake_cuda.cpp`, loaded before torch."""
    warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")
    # torch would ask the driver for a flat layout, and whether autocast can be used.
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    if not torch.cuda.is_available():
        # A CUDA build of torch counts as initialised once Inductor has compiled for fake tensors.
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield


@pytest.fixture
def graphs(monkeypatch):
    yield from generate_without_running(monkeypatch)
