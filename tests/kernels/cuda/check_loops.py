"""Scans on a GPU, or on the CPU in a rehearsal. Their products are torch's own."""

import pytest
import torch

from tests.passes.loops import elman, is_one_scan, steps
from tests.passes.test_lower_loops import assert_close, gradients


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_one_scan_trains_at_any_length_under_a_small_loss(device, compiler, dtype):
    model, options = elman().to(device), {"compiler": compiler, "dtype": dtype}
    call = torch.compile(model, backend="fxcast", dynamic=True, options=options)
    for length in (5, 40):
        input = steps(length).to(device)
        actual, expected = (
            gradients(model, f, input, lambda output, _: output.sum() * 1e-12)
            for f in (call, model)
        )
        assert_close(actual, expected, 5 * torch.finfo(dtype).eps)
    assert is_one_scan()
