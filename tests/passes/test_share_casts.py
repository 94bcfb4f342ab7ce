import pytest
import torch
from torch import nn

from tests.marks import slow
from tests.programs import (
    Casts,
    assert_same_program,
    compiled,
    exported,
    functionalized,
    inductor,
    net,
    report_of,
    rows,
    traced,
)


@pytest.mark.parametrize("wrap", [traced, exported])
@pytest.mark.parametrize("kernels", [True, False])
def test_repeated_weight_and_activation_are_cast_once(wrap, kernels):
    def forward(self, x):
        return [self.fc(x) + x @ self.matrix.t() for _ in range(5)]

    model, x = net(forward, matrix=nn.Parameter(rows(16))), rows()
    wrapped = wrap(model, (x,), weight_cache="off", kernels=kernels)
    with Casts() as casts:
        wrapped(x)
    assert [casts.of(t) for t in (x, wrapped.fc.weight, wrapped.matrix)] == [1, 1, 1]
    assert report_of(wrapped).casts_shared >= 9 + 4 + 4


@pytest.mark.parametrize(("dtype", "uses"), [(torch.bfloat16, 301), slow(torch.float16, 2101)])
@pytest.mark.parametrize("weight_cache", ["off", "auto"])
def test_gradient_of_many_uses_is_their_count(dtype, uses, weight_cache):
    """A sum of ones stops at 256 in bfloat16, and at 2048 in float16."""

    def forward(self, x):
        return torch.stack([self.one(x) for _ in range(uses)]).sum()

    model = net(forward, one=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.one.weight)
    x = torch.ones(1, 1, requires_grad=True)
    traced(model, dtype=dtype, weight_cache=weight_cache)(x).backward()
    assert model.one.weight.grad.item() == x.grad.item() == uses


@pytest.mark.parametrize("kernels", [True, False])
def test_half_activation_with_many_uses_sums_its_gradient_in_float32(kernels):
    def forward(self, x):
        h = self.fc(x)
        return torch.stack([h @ self.eye for _ in range(512)]).sum()

    model = net(forward, eye=torch.eye(16))
    traced(model, dtype="bf16", kernels=kernels)(rows(1)).backward()
    assert model.fc.bias.grad.eq(512).all()


@pytest.mark.parametrize("wrap", [compiled, functionalized, exported])
def test_cast_made_under_no_grad_still_gives_gradients(wrap):
    def forward(self, x):
        with torch.no_grad():
            target = self.fc(x).tanh()
        return self.fc(x) - target

    assert_same_program(net(forward), (rows(requires_grad=True),), wrap, weight_cache="off")


def test_cast_made_in_inference_mode_is_not_saved_for_backward():
    def forward(self, x):
        with torch.inference_mode():
            target = self.fc(x)
        return self.fc(x) - target.clone() / 2

    assert_same_program(net(forward), (rows(requires_grad=True),), weight_cache="off")


def test_inductor_holds_few_gradients_of_a_much_used_weight():
    def forward(self, x):
        for _ in range(12):
            x = self.wide(x).tanh()
        return x

    model, x = net(forward, wide=nn.Linear(200, 200, bias=False)), torch.randn(2, 200)
    assert_same_program(model, (x,), inductor)
    loss = inductor(model)(x).sum()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    live = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live)
    assert 1 <= peak / model.wide.weight.nbytes < 5


def test_cached_weight_is_cast_once_across_calls():
    model = net(lambda self, x: self.fc(x))
    wrapped = traced(model)
    with torch.no_grad(), Casts() as casts:
        for _ in range(3):
            wrapped(rows())
    assert casts.of(model.fc.weight) == 1
