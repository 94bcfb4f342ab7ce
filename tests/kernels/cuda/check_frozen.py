"""Frozen weights on a GPU, or on the CPU in a rehearsal."""

import copy

import pytest
import torch
from torch import nn

import fxcast
from fxcast.kernels.cpu import native
from fxcast.ops import fallback
from tests.deploy.frozen import assert_equal, compiled, frozen_names


@pytest.fixture
def cpu_may_lack_kernels():
    """`.ci/gpu` builds none."""
    yield
    failed = {calls.device for calls, _ in fallback.failures}
    assert failed <= (set() if native.is_loaded() else {"cpu"})


@pytest.mark.falls_back
@pytest.mark.usefixtures("cpu_may_lack_kernels")
@pytest.mark.parametrize("moves", [False, True], ids=["frozen there", "moved there"])
@torch.no_grad()
def test_a_frozen_lstm_has_one_copy_and_the_same_results(device, moves):
    model, input = nn.LSTM(24, 32, 2).eval(), torch.randn(6, 3, 24, device=device)
    reference = copy.deepcopy(model).to(device)
    if moves:
        fxcast.freeze(model, input.cpu()).to(device)
    else:
        fxcast.freeze(model.to(device), input)
    assert len(frozen_names(model)) == 4
    assert_equal(compiled(model)(input), compiled(reference)(input))
    torch.testing.assert_close(model(input), reference(input), atol=2e-3, rtol=0)
    storages = {model.get_parameter(x).rounded.untyped_storage() for x in frozen_names(model)}
    assert len(storages) == 1
    found, expected = (compiled(x.cpu())(input.cpu()) for x in (model, reference))
    torch.testing.assert_close(found, expected)
