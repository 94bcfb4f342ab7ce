"""Scans on a GPU, or on the CPU in a rehearsal. Their products are torch's own."""

import pytest
import torch

from tests.passes.loops import assert_close, elman, gradients, is_one_scan, steps
from tests.programs import net


def decaying(self, x, decay):
    h, outputs = torch.zeros_like(x[0]), []
    for row in x:
        outputs.append(h := (decay * h + row).tanh())
    return torch.stack(outputs)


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


def test_a_compiled_step_takes_rows_that_are_not_aligned(device):
    def forward_algorithm(scores, transitions):
        total, totals = scores[0], []
        for t in range(1, len(scores)):
            total = (total[:, :, None] + transitions).logsumexp(1) + scores[t]
            totals.append(total)
        return torch.stack(totals)

    call = torch.compile(forward_algorithm, backend="fxcast", dynamic=True)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    for length in (6, 40):
        given = torch.randn(length, 3, 9, **options), torch.randn(9, 9, **options)
        actual, expected = (
            [output, *torch.autograd.grad(output.sin().sum(), given)]
            for output in (call(*given), forward_algorithm(*given))
        )
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    assert is_one_scan()


def test_cuda_graphs_see_each_new_value_of_a_cpu_scalar(device):
    model, input = net(decaying), steps(20).to(device)
    call = torch.compile(model, backend="fxcast", mode="reduce-overhead")
    for decay in torch.linspace(0.1, 0.9, 5):
        torch.testing.assert_close(call(input, decay.clone()), model(input, decay))
    assert is_one_scan()
