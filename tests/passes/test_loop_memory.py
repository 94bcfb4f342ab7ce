"""A loop that is written to save memory must not get a tensor of all its steps."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fxcast
from tests.passes.loops import is_one_scan, steps
from tests.programs import error, functionalized, net

pytestmark = pytest.mark.generates
LENGTH, CLASSES = 100, 500


def loss_of(self, x, target):
    return F.cross_entropy(self.head(x), target)


def summed_loss(self, inputs, targets):
    total = inputs.new_zeros(())
    for x, target in zip(inputs, targets, strict=True):
        total = total + checkpoint(loss_of, self, x, target, use_reentrant=False)
    return total


def scores(self, inputs, targets):
    pairs = zip(inputs, targets, strict=True)
    return torch.cat([self.head(x).log_softmax(-1).gather(1, y[:, None]) for x, y in pairs])


def last_logits(self, inputs, targets):
    hidden = inputs[0]
    for x in inputs:
        hidden = (self.fc(hidden) + x).tanh()
        logits = self.head(hidden)
    return logits


def observe(call, model, trains, *args):
    with torch.set_grad_enabled(trains):
        output = call(*args)
        return output, *(torch.autograd.grad(output.sum(), model.head.weight) if trains else ())


@pytest.mark.parametrize(
    ("forward", "trains"),
    [
        (summed_loss, False),
        (summed_loss, True),
        (scores, False),
        (last_logits, False),
        (last_logits, True),
    ],
)
def test_the_logits_of_all_steps_are_never_one_tensor(forward, trains):
    model = net(forward, head=nn.Linear(16, CLASSES))
    call, args = functionalized(model), (steps(LENGTH), torch.randint(CLASSES, (LENGTH, 3)))
    found = observe(call, model, trains, *args)
    assert max(map(error, found, observe(model, model, trains, *args))) < 2e-3
    assert is_one_scan()
    with profile(profile_memory=True) as profiler:
        observe(call, model, trains, *args)
    allocations = [x.cpu_memory_usage for x in profiler.events() if x.name.startswith("aten::")]
    assert 0 < max(allocations) < LENGTH * 3 * CLASSES


def discounted(self, inputs):
    hidden, discount = inputs[0], 1.0
    for x in inputs:
        hidden, discount = (self.fc(hidden) + discount * x).tanh(), discount * 0.9
        logits = self.head(hidden)
    return logits


def decaying(self, inputs):
    hidden = inputs[0]
    for step in range(len(inputs)):
        hidden = (self.fc(hidden) + inputs[step] * math.exp(-step)).tanh()
        logits = self.head(hidden)
    return logits


def iterated(self, inputs):
    hidden = inputs[0]
    for _ in range(16):
        hidden = self.fc(hidden).tanh()
        logits = self.head(hidden)
    return logits


@pytest.mark.parametrize("forward", [discounted, decaying, iterated])
@torch.no_grad()
def test_sparing_a_stack_never_costs_a_loop_its_one_scan(forward):
    model = net(forward, head=nn.Linear(16, CLASSES))
    call = torch.compile(model, backend="fxcast", dynamic=True, options={"compiler": "eager"})
    for inputs in (steps(7), steps(9)):
        assert error(call(inputs), model(inputs)) < 2e-3
    assert is_one_scan()


@torch.no_grad()
def test_large_lookups_and_exact_integers_are_still_made_before_the_kernel():
    def forward(self, inputs, bags, ids):
        hidden, differences = inputs[0], []
        for x, bag, id in zip(inputs, bags, ids, strict=True):
            hidden = (self.fc(hidden) + x + self.table(bag).mean(1)).tanh()
            differences.append((id - (x[:, :, None] * x[:, None]).flatten(1).argmax(-1)).float())
        return hidden, torch.stack(differences)

    model = net(forward, table=nn.Embedding(50, 16))
    args = steps(20), torch.randint(50, (20, 3, 12)), torch.randint(256, (20, 3)) + 2**25
    (hidden, differences), expected = functionalized(model)(*args), model(*args)
    assert error(hidden, expected[0]) < 2e-3 and torch.equal(differences, expected[1])
    assert any("generated" in row.kernel for row in fxcast.report().rows)
