"""The cache itself. test_cache_models.py has it serve transformed and compiled models."""

import gc
import io
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fxcast.runtime import cache
from tests.marks import slow


@pytest.fixture(autouse=True, params=["host", "device"])
def memory(request, monkeypatch):
    """Samples are read in one way on the host and in another on a GPU, which also works here."""
    cache.clear_cache()
    monkeypatch.setattr(cache.sampling, "is_on_host", lambda weight: request.param == "host")
    yield request.param
    cache.clear_cache()


def parameter(*shape, **options):
    return nn.Parameter(torch.randn(*shape), **options)


def infer(weight, mode="auto", dtype=torch.float16):
    with torch.no_grad():
        return cache.half_copies([weight], dtype, mode)[0]


def train(weight):
    return cache.half_copies([weight], torch.float16, "auto")[0]


def is_current(copy, weight):
    return torch.equal(copy, weight.detach().to(copy.dtype))


@pytest.mark.parametrize("mode", ["auto", "frozen"])
def test_a_weight_is_cast_once_per_dtype(mode):
    weight = parameter(20, 30)
    for dtype in (torch.float16, torch.bfloat16):
        first = infer(weight, mode, dtype)
        assert first.dtype == dtype and is_current(first, weight) and not first.requires_grad
        assert infer(weight, mode, dtype) is first
    assert cache.statistics() == (2, 2, 1, 2 * 1200)


@pytest.mark.parametrize(
    "values",
    [
        torch.randn(20, 30).t(),
        torch.randn(8, 6, 3, 3).to(memory_format=torch.channels_last),
        torch.randn(700)[100:].view(20, 30),
        torch.randn(1, 300),
        torch.tensor(1.5),
        torch.randn(0, 4),
    ],
    ids=["transposed", "channels_last", "offset", "one_row", "scalar", "empty"],
)
def test_a_copy_has_the_layout_of_its_weight(values, memory):
    weight = nn.Parameter(values)
    pending = train(weight)
    for copy in (pending, train(weight), infer(weight)):
        assert copy.stride() == weight.stride() and is_current(copy, weight)
    # A copy made for training on a GPU has no sample, without which inference does not trust it.
    assert cache.statistics().misses == (1 if memory == "host" else 2)


def step(weight, **options):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.1, **options).step()


def rebind(weight):
    weight.data = weight.data + 1


def transpose_in_place(weight):
    weight.data = weight.data.t()


def step_in_borrowed_memory(weight):
    weight.data = torch.from_dlpack(weight.detach())
    step(weight, fused=True)


TRACKED_WRITES = {
    "one element": lambda weight: weight.detach()[7, 3].add_(1),
    "plain step": lambda weight: step(weight, foreach=False),
    "foreach step": lambda weight: step(weight, foreach=True),
    "fused step": lambda weight: step(weight, fused=True),
    "fused step of an alias": lambda weight: step(nn.Parameter(weight.data), fused=True),
    "fused step in borrowed memory": step_in_borrowed_memory,
    "rebinding": rebind,
    "rebinding to a view": transpose_in_place,
    "sharing memory": lambda weight: weight.share_memory_().data[7, 3].add_(1),
}


@pytest.mark.parametrize("mode", ["auto", "frozen"])
@pytest.mark.parametrize("write", TRACKED_WRITES)
def test_a_tracked_write_gives_a_new_copy_and_spares_the_old(write, mode):
    weight = parameter(30, 30)
    old, expected = infer(weight, mode), weight.detach().half()
    TRACKED_WRITES[write](weight)
    assert is_current(infer(weight, mode), weight)
    assert torch.equal(old, expected)


def test_a_fused_step_reaches_the_views_in_a_flat_parameter_and_no_others():
    flat = torch.randn(3, 30, 30)
    inside, outside = nn.Parameter(flat[1]), nn.Parameter(flat[2])
    _, untouched = infer(inside, "frozen"), infer(outside, "frozen")
    step(nn.Parameter(flat[:2]), fused=True)
    assert is_current(infer(inside, "frozen"), inside)
    assert infer(outside, "frozen") is untouched


@given(st.integers(1, 700), st.integers(1, 700), st.integers(0, 3), st.booleans(), st.booleans())
def test_an_untracked_write_to_a_quarter_is_seen(rows, columns, quarter, by_rows, transposed):
    values = torch.zeros(columns, rows).t() if transposed else torch.zeros(rows, columns)
    weight = nn.Parameter(values)
    infer(weight)
    weight.data.tensor_split(4, 0 if by_rows else 1)[quarter].add_(1)
    assert is_current(infer(weight), weight)


@pytest.mark.parametrize("is_evaluated", [False, True])
def test_a_step_by_hand_is_seen_where_the_gradient_is_sparse(is_evaluated):
    sparse, dense, frozen = parameter(128, 1000), parameter(18, 128), torch.randn(18, 18)
    weights = [sparse, dense, nn.Parameter(frozen, requires_grad=False)]
    first = cache.half_copies(weights, torch.float16, "auto")[2]
    for column in range(10):
        cache.half_copies(weights, torch.float16, "auto")
        sparse.data[:, column] += 1
        dense.data += 1
        with torch.set_grad_enabled(not is_evaluated):
            copies = cache.half_copies(weights, torch.float16, "auto")
        assert all(map(is_current, copies, weights))
        assert copies[2] is first
        del copies  # As their backward would.


def test_a_step_by_hand_that_one_graph_sees_holds_for_the_others():
    sparse, dense = parameter(128, 1000), parameter(18, 128)
    for column in range(10):
        train(sparse), train(dense)
        sparse.data[:, column] += 1
        dense.data += 1
        infer(dense)
        assert is_current(train(sparse), sparse)


def test_only_the_weight_that_was_written_is_cast_again():
    weights = [parameter(16, 16) for _ in range(3)]
    with torch.no_grad():
        old = cache.half_copies(weights, torch.float16, "auto")
        weights[1].detach().numpy()[:] *= 2
        new = cache.half_copies(weights, torch.float16, "auto")
    assert [after is before for after, before in zip(new, old, strict=True)] == [True, False, True]
    assert is_current(new[1], weights[1])
    assert cache.statistics()[:2] == (2, 4)


def test_a_sparse_untracked_write_needs_clear_cache():
    weight = parameter(300, 300)
    infer(weight)
    weight.data[0, 1] += 1
    assert not is_current(infer(weight), weight)
    cache.clear_cache()
    assert is_current(infer(weight), weight)


def test_frozen_does_not_read_the_weight_but_auto_does():
    weight = parameter(30, 30)
    old = infer(weight, "frozen")
    weight.data.mul_(2)
    assert infer(weight, "frozen") is old
    assert is_current(infer(weight, "auto"), weight)


def test_a_weight_of_nans_still_hits():
    weight = nn.Parameter(torch.full((30, 30), torch.nan))
    assert infer(weight) is infer(weight)


def test_a_weight_made_in_inference_mode_is_cached():
    with torch.inference_mode():
        weight = parameter(30, 30)
        first = infer(weight)
        assert infer(weight) is first
        weight.mul_(2)
        assert is_current(infer(weight), weight)


def test_a_copy_made_in_inference_mode_can_be_saved_for_backward():
    weight, input = parameter(4, 4), torch.ones(4, dtype=torch.float16, requires_grad=True)
    with torch.inference_mode():
        infer(weight)
    (input * train(weight)[0]).sum().backward()
    assert is_current(input.grad, weight[0])
    assert cache.statistics().misses == 1


def test_in_its_last_round_a_copy_lives_as_long_as_a_view_of_it():
    weight = parameter(30, 20)
    train(weight)
    weight.detach().add_(1)
    saved = train(weight).t().detach()
    assert train(weight).data_ptr() == saved.data_ptr()
    del saved
    assert cache.statistics().bytes == 0


@pytest.mark.parametrize("mode", ["auto", "frozen"])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_copy_outlives_a_backward_only_if_writes_are_seen_without_waiting(
    memory, mode, has_optimizer
):
    weight = parameter(30, 20)
    if has_optimizer:
        infer(weight, mode)
        torch.optim.SGD([weight]).step()
    cache.half_copies([weight], torch.float16, mode)
    is_seen = memory == "host" or (mode == "frozen" and has_optimizer)
    assert bool(cache.statistics().bytes) == is_seen


def test_an_untracked_write_between_two_micro_batches_is_seen():
    weight = parameter(30, 20)
    train(weight)
    weight.data.add_(1)
    assert is_current(train(weight), weight)


def test_in_training_the_copy_of_a_frozen_weight_is_kept():
    weight = parameter(30, 20, requires_grad=False)
    train(weight)
    step(parameter(3))
    train(weight)
    assert cache.statistics() == (1, 1, 1, 1200)


def test_a_copy_dies_with_its_weight():
    weight = parameter(30, 20)
    state, copy = weight.detach(), weakref.ref(infer(weight))
    del weight
    assert copy() is None and state.shape == (30, 20)


def test_moving_a_model_frees_its_old_weights_and_their_copies():
    model = nn.Linear(30, 20)
    storage, copy = weakref.ref(model.weight.untyped_storage()), weakref.ref(infer(model.weight))
    model.double()
    assert storage() is None and copy() is None


def test_the_weight_is_left_as_it_was():
    def saved():
        torch.save(weight, file := io.BytesIO())
        return file.getvalue(), weight._version, weight.data_ptr()

    weight = parameter(30, 20)
    before = saved()
    infer(weight)
    assert saved() == before
    weight.untyped_storage().resize_(0)


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (torch.randn(4, 4, requires_grad=True), "not a parameter"),
        (Tagged(torch.randn(4, 4)), "subclass"),
        (nn.Parameter(torch.randn(4, 8)[:, :4]), "not dense"),
        (nn.Parameter(torch.empty(4, 4, device="meta")), "meta"),
    ],
)
def test_what_cannot_be_cached_is_cast_afresh(weight, reason):
    copy = infer(weight)
    assert copy.dtype == torch.float16 and not copy.requires_grad
    assert reason in cache.why_not_cached(weight)
    assert cache.statistics() == (0, 0, 0, 0)


def test_a_sparse_weight_is_left_alone():
    assert infer(nn.Parameter(torch.eye(4).to_sparse())).dtype == torch.float32
    assert cache.statistics() == (0, 0, 0, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_weight_that_is_not_float32_keeps_its_dtype(dtype):
    weight = nn.Parameter(torch.randn(4, dtype=dtype))
    assert train(weight).data_ptr() == weight.data_ptr()
    assert not train(weight).requires_grad


def test_tracers_see_the_cast_and_never_a_copy():
    weight = parameter(4, 4)
    infer(weight)
    traced = make_fx(lambda x: x + infer(weight))(torch.zeros(4))
    with FakeTensorMode(allow_non_fake_inputs=True):
        infer(weight)
    weight.detach().add_(1)
    assert torch.equal(traced(torch.zeros(4)), weight.half().float())
    assert cache.statistics()[:2] == (0, 1)


def test_threads_that_miss_together_share_one_cast():
    weight, copies, barrier = parameter(512, 512), [], threading.Barrier(4)

    def serve():
        barrier.wait()
        copies.append(infer(weight))

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(copies) == 4 and all(copy is copies[0] for copy in copies)


def test_a_new_weight_never_gets_the_copy_of_a_dead_one():
    for _ in range(50):
        weight = parameter(4, 4)
        assert is_current(infer(weight, "frozen"), weight)
        del weight
    gc.collect(0)
    assert cache.statistics() == (0, 50, 0, 0)


@pytest.mark.parametrize(
    "shape", [(768, 768), (64, 1000), slow((3072, 768)), (7, 4096), (100, 147)]
)
def test_a_write_to_any_block_of_over_a_twentieth_is_seen(shape):
    weight = parameter(*shape)
    for dim, size in enumerate(shape):
        width = size // 20 + 1
        for start in range(0, size - width + 1, max(width // 4, 1)):
            infer(weight)
            weight.data.narrow(dim, start, width).add_(1)
            assert is_current(infer(weight), weight), (dim, start)
