"""How many copies the weight cache holds for a model, and for how long."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxcast.runtime import cache
from tests.marks import slow
from tests.runtime.test_cache_models import (
    Computed,
    assert_equal,
    compiled,
    each_route,
    empty_cache,  # noqa: F401
    mlp,
    result_and_gradients,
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
    torch.optim.SGD(model.parameters()).step()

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


def live_tensors():
    return [x for x in gc.get_objects() if type(x) is torch.Tensor]


@each_route
@pytest.mark.parametrize("many", [50, slow(1000)])
def test_memory_is_flat_over_many_steps(route, many):
    # Held, because other tests' garbage can take more than one collection to go.
    of_others = live_tensors()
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
        return cache.statistics().bytes, len(live_tensors()) - len(of_others)

    assert live_tensors_after(2) == live_tensors_after(many)


@each_route
def test_deleting_a_model_frees_its_copies(route):
    with torch.no_grad():
        function = route(mlp())
        function(torch.randn(4, 16))
    assert cache.statistics().bytes >= 2 * 2 * 16 * 32
    del function
    gc.collect()
    assert cache.statistics().bytes == 0


def peak_bytes(action):
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes))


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
    assert 1 <= peak_bytes(lambda: function(x).sum().backward()) / model.weight.nbytes < 5


def train(function, optimizer, micro_batches, x):
    """One optimizer step, and the casts that it took."""
    before = cache.statistics().misses
    for _ in range(micro_batches):
        function(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return cache.statistics().misses - before


@each_route
def test_a_weight_is_cast_once_for_each_optimizer_step(route):
    model, x = mlp(), torch.randn(4, 16, requires_grad=True)
    function, optimizer = route(model), torch.optim.SGD(model.parameters(), 1e-3)
    casts = [train(function, optimizer, count, x) for count in (8, 8, 3, 3, 8, 8, 1, 1)]
    once = casts[0]
    assert 2 <= once <= len(list(model.parameters()))
    # A step that is longer than the one before it has let its copies go too early, once.
    assert casts == [once, once, once, once, 2 * once, once, once, once]


def test_the_last_micro_batch_may_run_in_the_optimizers_closure():
    model, x = mlp(), torch.randn(4, 16, requires_grad=True)
    function, optimizer = transformed(model), torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(3):
        function(x).sum().backward()
        optimizer.step(closure=lambda: function(x).sum().backward())
    assert cache.statistics().hits == cache.statistics().misses > 0


@pytest.mark.parametrize(("micro_batches", "extra"), [(1, 0), (3, 4 * 128 * 128)])
def test_a_training_step_peaks_no_higher_than_under_autocast(micro_batches, extra):
    """But for one new gradient in accumulation, for which autocast makes room by freeing a copy."""

    def peak(prepare):
        model, x = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))), torch.randn(2, 128)
        function, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 1e-3)
        train(function, optimizer, micro_batches, x)
        return peak_bytes(lambda: train(function, optimizer, micro_batches, x))

    assert peak(transformed) <= peak(torch.autocast("cpu", torch.bfloat16)) + extra


class Checkpointed(nn.Module):
    """One layer serves the graph and two checkpoints, and one checkpoint is inside another."""

    def __init__(self):
        super().__init__()
        self.shared, self.cell = nn.Linear(16, 16), nn.GRUCell(16, 16)

    def outer(self, x):
        return self.shared(checkpoint(self.cell, x, use_reentrant=False))

    def forward(self, x):
        x = checkpoint(self.shared, self.shared(x), use_reentrant=False)
        return checkpoint(self.outer, x, use_reentrant=False)


@pytest.mark.parametrize(
    "compiler", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_weights_inside_compiled_checkpoints_are_cast_once(compiler):
    model, x = Checkpointed(), torch.randn(4, 16)
    uncached = compiled(model, compiler, weight_cache="off")
    function, optimizer = compiled(model, compiler), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(function, optimizer, 4, x)
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    assert cache.statistics(matrices)[:2] == (2 * 3 * len(matrices), 2 * len(matrices))
    assert_equal(*(result_and_gradients(f, model, x) for f in (function, uncached)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_graph_recomputes_with_the_same_copies(reentrant):
    model, x = mlp(), torch.randn(4, 16, requires_grad=True)
    function, optimizer = transformed(model), torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        checkpoint(function, x, use_reentrant=reentrant).sum().backward()
    hits, misses, _, size = cache.statistics()
    assert hits == misses > size == 0
