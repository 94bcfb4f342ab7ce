"""What a scan keeps for its backward, with and without a checkpoint in its step."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxcast
from tests.passes.loops import (
    assert_close,
    elman,
    gradients,
    is_one_scan,
    looping,
    steps,
)
from tests.programs import (
    compiled,
    functionalized,
    inductor,
    net,
)


def saved_bytes(call, input):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _alive = call(input)
    return sum(sizes.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_scan_saves_no_more_than_eager(dtype):
    model, input = elman().to(dtype), steps(200, dtype=dtype)
    assert saved_bytes(functionalized(model), input) <= 1.1 * saved_bytes(model, input)
    assert is_one_scan()


def checkpointing(block, **options):
    def step(self, h, x):
        h = h + checkpoint(self.block, h + self.fc(x), use_reentrant=False, **options).tanh()
        return h, h

    return looping(step, block=block)


def wide(*between):
    return nn.Sequential(nn.Linear(16, 256), *between, nn.Linear(256, 16))


BLOCKS = {
    "products": lambda: wide(nn.GELU()),
    "in place": lambda: wide(nn.Tanh(), nn.Linear(256, 256), nn.SiLU(inplace=True)),
    "sequence": lambda: net(lambda self, x: self.rnn(self.fc(x))[0], rnn=nn.LSTM(16, 16, 3)),
}


@pytest.mark.parametrize(
    "wrap", [compiled, functionalized, pytest.param(inductor, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", BLOCKS)
def test_a_checkpoint_in_a_step_keeps_no_more_than_in_eager(name, wrap):
    model, input = checkpointing(BLOCKS[name]()), steps(20)
    call = wrap(model)
    assert_close(gradients(model, call, input), gradients(model, model, input))
    assert is_one_scan()
    growth = [saved_bytes(x, steps(40)) - saved_bytes(x, input) for x in (call, model)]
    assert 0 < growth[0] <= growth[1]


@torch.library.custom_op("fxcast_tests::untagged_noise", mutates_args=())
def untagged_noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


untagged_noise.register_fake(torch.empty_like)


class Noisy(nn.Module):
    def forward(self, x):
        return x * untagged_noise(x.detach())


class NoisyLoop(nn.Module):
    def forward(self, x):
        h = torch.zeros_like(x[:, :16])
        for part in x.unflatten(1, (16, 16)).unbind(1):
            h = (h * untagged_noise(part.detach()) + part).tanh()
        return x + h.repeat(1, 16)


@pytest.mark.parametrize(("drawing", "loops"), [(nn.Dropout, 1), (Noisy, 1), (NoisyLoop, 2)])
def test_a_checkpoint_in_a_step_keeps_its_draws(drawing, loops):
    model, input = checkpointing(wide(drawing(), nn.Tanh())).double(), steps(20).double()
    found = []
    for call in (functionalized(model), model):
        torch.manual_seed(0)
        found.append(gradients(model, call, input))
    assert_close(*found, 1e-10)
    assert fxcast.report().lowered_ops["loop"] == loops


def test_a_selective_checkpoint_in_a_step_keeps_the_products_that_it_names():
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model, input = checkpointing(wide(nn.GELU()), context_fn=policy).double(), steps(20).double()
    call = functionalized(model)
    assert_close(gradients(model, call, input), gradients(model, model, input), 1e-10)
    assert (
        saved_bytes(call, torch.cat([input, input])) - saved_bytes(call, input) >= 16 * input.nbytes
    )
