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


def gradient_error(model, compiler="eager"):
    x, grads = rows(), []
    for call in (compiled(model, compiler=compiler), model):
        torch.manual_seed(1)
        model.zero_grad()
        call(x).backward()
        grads.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    return error(*grads)


@pytest.mark.parametrize("options", KINDS)
def test_a_dropout_is_recomputed_with_its_mask(options):
    assert gradient_error(checkpointed(options)) < 5e-3


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_so_it_is_under_a_compiler_that_is_given_as_a_function(name):
    assert gradient_error(checkpointed(KINDS[0]), torch._dynamo.lookup_backend(name)) < 5e-3


def test_and_in_a_checkpoint_inside_another():
    model = net(
        lambda self, x: checkpoint(self.inner, self.fc(x), **KINDS[0]), inner=checkpointed(KINDS[0])
    )
    assert gradient_error(model) < 5e-3


def test_a_selective_checkpoint_keeps_its_policy():
    asked = []

    def policy(context, op, *args, **kwargs):
        asked.append(op)
        return checkpoints.CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, policy)
    wrapped = compiled(checkpointed({"use_reentrant": False, "context_fn": contexts}))
    wrapped(rows())
    asked.clear()
    wrapped(rows())
    assert torch.ops.aten.tanh.default in asked


@pytest.mark.parametrize("options", KINDS)
def test_compare_looks_inside_with_gradients_on(options):
    model = checkpointed(options)
    gradients = fxcast.compare(model, rows(), gradients=True).gradients
    assert max(gradients.error, gradients.scaled_error) < 5e-3
    model.block[0].weight.data *= 1e6
    assert fxcast.compare(model, rows(), gradients=True).first_problem.op.module == "block.0"
