"""However a hidden Markov model's step is spelt, unlikely states are not rounded away."""

import pytest
import torch
import torch.nn.functional as F

import fxcast
from tests.programs import compiled, dtypes, error, net, rows


def by_sum(p):
    return p / p.sum(-1, keepdim=True)


STEPS = {
    "emission last": lambda p, a, e: by_sum(p @ a * e),
    "emission first": lambda p, a, e: by_sum(e * (p @ a)),
    "normalize": lambda p, a, e: F.normalize(e * (p @ a), p=1, dim=-1),
    "norm": lambda p, a, e: (u := p @ a * e) / u.norm(1, -1, keepdim=True),
    "vector_norm": lambda p, a, e: (u := p @ a * e) / torch.linalg.vector_norm(u, 1, -1, True),
    "linear": lambda p, a, e: by_sum(F.linear(p, a.T) * e),
    "bmm": lambda p, a, e: by_sum(torch.bmm(p[:, None], a.expand(len(p), -1, -1))[:, 0] * e),
}
CASES = [(name, 2) for name in STEPS] + [(name, 70) for name in list(STEPS)[:5]]


@pytest.mark.parametrize(("name", "states"), CASES)
def test_a_state_that_was_unlikely_can_come_back(name, states):
    def posterior(transitions, emissions):
        belief = torch.ones_like(emissions[0])
        for emission in emissions:
            belief = STEPS[name](belief, transitions, emission)
        return belief

    transitions, emissions = torch.eye(states), torch.ones(16, 3, states)
    emissions[:6, :, 0] = emissions[6:, :, 1:] = 0.01
    expected = posterior(transitions.double(), emissions.double())
    assert error(compiled(posterior)(transitions, emissions), expected) < 1e-5


@pytest.mark.parametrize(
    "step",
    [lambda a, v: v @ a.T, lambda a, v: (a @ v.T).T, lambda a, v: torch.einsum("ij,bj->bi", a, v)],
    ids=["rows", "columns", "einsum"],
)
def test_a_backward_pass_is_scaled_by_the_sums_of_the_forward_pass(step):
    def betas(transitions, emissions, sums):
        beta = torch.ones_like(emissions[0])
        for t in reversed(range(len(emissions))):
            beta = step(transitions, beta * emissions[t]) / sums[t]
        return beta

    args = torch.rand(4, 4), torch.rand(8, 3, 4) * 1e-9, torch.full((8, 3, 1), 1e-9)
    assert error(compiled(betas)(*args), betas(*(x.double() for x in args))) < 1e-5


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, scale: x @ self.fc.weight / 4,
        lambda self, x, scale: x @ self.fc.weight / scale[0, 0],
        lambda self, x, scale: F.normalize(x @ self.fc.weight),
        lambda self, x, scale: F.linear(x, self.fc.weight, self.fc.bias) / scale,
        lambda self, x, scale: (y := x @ self.fc.weight) / y.square().mean(-1, True).sqrt(),
        lambda self, x, scale: x.repeat(4, 1) @ self.fc.weight.repeat(1, 9) / scale[:1],
    ],
    ids=["constant", "temperature", "L2 norm", "bias", "own RMS", "square batch"],
)
def test_other_scaled_products_stay_half(forward):
    compiled(net(forward))(rows(), torch.rand(4, 1) + 1)
    report = fxcast.report()
    assert dtypes(report, "matmul") + dtypes(report, "linear") == ["float16"]


def test_a_jagged_divisor_is_no_obstacle():
    def forward(self, x):
        return F.linear(x, self.fc.weight) / (x.abs() + 1)

    model, x = net(forward), torch.nested.nested_tensor([rows(3), rows(5)], layout=torch.jagged)
    torch.testing.assert_close(compiled(model)(x).values(), model(x).values())
