"""How many copies the weight cache holds for a model, and for how long."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast.runtime import cache
from tests.runtime.test_cache_models import (
    Computed,
    compiled,
    each_route,
    empty_cache,  # noqa: F401
    mlp,
    transformed,
)


@pytest.mark.parametrize(
    ("compiler", "kind"),
    [("eager", nn.Linear), ("aot_eager", nn.GRUCell), ("inductor", nn.Linear)],
)
def test_100_calls_before_one_backward_hold_one_copy(compiler, kind):
    model, x = kind(64, 64), torch.randn(2, 64, requires_grad=True)
    function, saved = compiled(model, compiler), set()
    function(x).sum().backward()

    def note(tensor):
        if tensor.dtype == torch.float16 and tensor.numel() >= 64 * 64:
            saved.add(tensor.untyped_storage().data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = sum(function(x).sum() for _ in range(100))
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    assert len(saved) == len(matrices) <= cache.statistics().weights
    loss.backward()
    assert cache.statistics().bytes == 0


@each_route
def test_memory_is_flat_over_1000_steps(route):
    model, x = mlp(), torch.randn(4, 16)
    function, optimizer = route(model), torch.optim.SGD(model.parameters(), 1e-3, fused=True)

    def live_tensors_after(steps):
        for _ in range(steps):
            function(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                function(x)
        gc.collect()
        return cache.statistics().bytes, sum(type(x) is torch.Tensor for x in gc.get_objects())

    assert live_tensors_after(2) == live_tensors_after(1000)


@each_route
def test_deleting_a_model_frees_its_copies(route):
    with torch.no_grad():
        function = route(mlp())
        function(torch.randn(4, 16))
    assert cache.statistics().bytes >= 2 * 2 * 16 * 32
    del function
    gc.collect()
    assert cache.statistics().bytes == 0


class Reuses(Computed):
    def __init__(self, uses):
        super().__init__()
        self.weight, self.uses = nn.Parameter(torch.randn(256, 256) / 16), uses

    def forward(self, x):
        for _ in range(self.uses):
            x = F.linear(x, self.weight).tanh()
        return x


@pytest.mark.parametrize(
    "route", [transformed, pytest.param(lambda m: compiled(m, "inductor"), marks=pytest.mark.slow)]
)
def test_backward_holds_no_weight_sized_tensor_per_use(route):
    model = Reuses(24)
    function, x = route(model), torch.randn(1, 256)
    function(x).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        function(x).sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert 1 <= max(itertools.accumulate(changes)) / model.weight.nbytes < 5
