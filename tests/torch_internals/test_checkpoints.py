"""A checkpoint in a graph that no compiler gets."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint

import fxcast
from tests.programs import compiled, error, net, rows

SELECTIVE = functools.partial(
    checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.tanh.default]
)
KINDS = [{"use_reentrant": False}, {"use_reentrant": True}]
KINDS += [{"use_reentrant": False, "context_fn": SELECTIVE}]


def checkpointed(options):
    def forward(self, x):
        return checkpoint(self.block, self.fc(x), **options).square().mean()

    layers = nn.Linear(16, 16), nn.Dropout(), nn.Tanh(), nn.Linear(16, 16)
    return net(forward, block=nn.Sequential(*layers))


@pytest.mark.parametrize("options", KINDS)
def test_a_dropout_is_recomputed_with_its_mask(options):
    model, x, grads = checkpointed(options), rows(), []
    for call in (compiled(model), model):
        torch.manual_seed(1)
        model.zero_grad()
        call(x).backward()
        grads.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert error(*grads) < 5e-3


@pytest.mark.parametrize("options", KINDS)
def test_compare_looks_inside_with_gradients_on(options):
    model = checkpointed(options)
    gradients = fxcast.compare(model, rows(), gradients=True).gradients
    assert max(gradients.error, gradients.scaled_error) < 5e-3
    model.block[0].weight.data *= 1e6
    assert fxcast.compare(model, rows(), gradients=True).first_problem.op.module == "block.0"
