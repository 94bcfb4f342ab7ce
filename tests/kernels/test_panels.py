import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxcast
from fxcast import cache
from fxcast.kernels.cpu import native, panels
from tests.kernels.native_support import (
    as_double,
    assert_accurate,
    dtypes,
    kernel_threads,
    laid_out,
    layouts,
    no_fallback,  # noqa: F401
    thread_counts,
)
from tests.kernels.test_rnn import MODULES, run_fxcast, run_torch
from tests.programs import compiled, inductor, net, traced

SIZES = st.sampled_from((2, 7, 16, 17, 50, 130))


@pytest.fixture
def packings():
    fxcast.clear_cache()
    library = native.library()
    with mock.patch.object(library, "pack_gates", wraps=library.pack_gates) as spy:
        yield spy


@settings(max_examples=60)
@given(st.data(), st.sampled_from(sorted(MODULES)), SIZES, SIZES, dtypes, layouts)
def test_kept_panels_match_float64_on_any_threads(data, kind, input_size, size, dtype, layout):
    options = {"bidirectional": data.draw(st.booleans())}
    if kind == "lstm":
        options["proj_size"] = data.draw(st.sampled_from((0, size // 2)))
    module = MODULES[kind](input_size, size, **options).to(dtype).float().requires_grad_(False)
    input = torch.randn(*data.draw(st.sampled_from(((40, 1), (5, 9), (25, 13)))), input_size)
    copies = {x: laid_out(x.to(dtype), layout) for x in module.parameters() if x.dim() == 2}
    for weight in copies.values():
        panels.keep_for(weight)

    for threads in (data.draw(thread_counts), data.draw(thread_counts)):
        with kernel_threads(threads):
            results = run_fxcast(module, input, None, [], round=copies.get)
            packed_per_call = run_fxcast(module, input, None, [], round=lambda x: copies[x].clone())
        if layout in ("contiguous", "transposed"):
            torch.testing.assert_close(results, packed_per_call, rtol=0, atol=0)
    assert all(panels.bytes_kept(weight) >= weight.nbytes for weight in copies.values())
    for pair in zip(results, run_torch(module.double(), as_double(input), None, []), strict=True):
        assert_accurate(*pair)


def test_the_kernel_reads_the_panels_until_the_weight_is_written():
    module, input = nn.GRU(20, 20).requires_grad_(False), torch.randn(50, 1, 20)
    copies = {x: x.half() for x in module.parameters()}
    weight = copies[module.weight_hh_l0]
    panels.keep_for(weight)

    def run():
        return run_fxcast(module, input, None, [], round=copies.get)[0]

    first = run()
    weight.data.mul_(2)
    assert torch.equal(run(), first)
    weight.mul_(1)
    assert not torch.equal(run(), first)


def lstm_model():
    return net(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(16, 32))


@pytest.mark.parametrize("route", [traced, compiled, inductor])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cached_weight_is_packed_once_for_each_value(route, mode, packings):
    model, x = lstm_model(), torch.randn(50, 2, 16)
    cached, uncached = route(model), route(model, weight_cache="off")
    for packed in (2, 3):
        with mode():
            for _ in range(3):
                assert torch.equal(cached(x), uncached(x))
        assert packings.call_count == packed
        model.lstm.weight_hh_l0.data.mul_(0.5)


def test_panels_are_counted_and_freed_with_their_copy(packings):
    function = traced(lstm_model())
    with torch.no_grad():
        function(torch.randn(2, 2, 16))
        copies_alone = cache.statistics().bytes
        function(torch.randn(50, 2, 16))
    made = [weakref.ref(call.args[1]) for call in packings.call_args_list]
    packings.reset_mock()
    assert len(made) == 2
    assert cache.statistics().bytes == copies_alone + sum(ref().nbytes for ref in made)
    del function
    gc.collect()
    assert [ref() for ref in made] == [None, None]


def test_training_keeps_no_panels(packings):
    function, x = traced(lstm_model()), torch.randn(50, 2, 16)
    with torch.no_grad():
        function(x[:1])
    (function(x) + function(x)).sum().backward()
    assert not packings.called
