"""The weight cache behind `transform` and the backend, against `weight_cache="off"`."""

import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.runtime import cache
from fxcast.torch_internals import inductor
from tests.programs import assert_same_program, dtypes, net, rows


@pytest.fixture(autouse=True)
def empty_cache():
    fxcast.clear_cache()


def transformed(model, **fields):
    return fxcast.transform(torch.fx.symbolic_trace(model), **fields)


def compiled(model, compiler="aot_eager", **fields):
    return torch.compile(model, backend="fxcast", options={"compiler": compiler, **fields})


each_route = pytest.mark.parametrize("route", [transformed, compiled])


class MLP(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))


def mlp(width=32):
    return MLP(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 16))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def result_and_gradients(function, model, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("weight_cache", ["auto", "frozen"])
def test_one_copy_serves_every_graph_and_call(mode, weight_cache):
    model, x = mlp(), torch.randn(4, 16)
    with mode():
        expected = transformed(model, weight_cache="off")(x)
        assert cache.statistics() == (0, 0, 0, 0)
        for route in (transformed, compiled):
            function = route(model, weight_cache=weight_cache)
            function(x)
            torch.testing.assert_close(function(x), expected, rtol=2e-3, atol=2e-3)
    hits, misses, weights, _ = cache.statistics()
    assert misses == weights >= 2 and hits >= 3 * 2


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 8), nn.Linear(8, 32, bias=False)
        self.head.weight = self.embedding.weight
        self.packed = nn.Parameter(torch.randn(24, 8) / 4)

    def forward(self, tokens):
        x = self.embedding(tokens)
        query, key, _ = self.packed.chunk(3)
        x = F.linear(x, query) @ key.T @ self.packed[16:].t() @ self.packed.view(3, 8, 8)[1]
        return self.head(x @ self.packed.detach()[:8].mT) @ self.embedding.weight


@each_route
def test_tied_weights_and_views_share_the_parameters_copy(route):
    model, tokens = Views(), torch.arange(5)
    expected = result_and_gradients(route(model, weight_cache="off"), model, tokens)
    function = route(model)
    assert_equal(result_and_gradients(function, model, tokens), expected)
    fxcast.clear_cache()
    with torch.no_grad():
        function(tokens)
        assert_equal(function(tokens), expected[0])
    assert cache.statistics() == (2, 2, 2, (32 + 24) * 8 * 2)


class Computed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return F.linear(x, F.dropout(self.weight)) @ F.normalize(self.weight)


class Writes(Computed):
    def forward(self, x):
        before = x @ self.weight
        self.weight.data[0, 1].add_(1)
        return torch.cat([before, x @ self.weight])


@pytest.mark.parametrize("kind", [Computed, Writes])
@each_route
def test_a_weight_that_the_graph_computes_or_writes_is_never_reused(route, kind):
    def run(**fields):
        torch.manual_seed(0)
        function = route(kind(), **fields)
        with torch.no_grad():
            return [function(torch.eye(16)) for _ in range(3)]

    assert_equal(run(), run(weight_cache="off"))
    assert cache.statistics() == (0, 0, 0, 0)


@each_route
def test_training_after_evaluating_gives_every_parameter_its_gradient(route):
    model, x = mlp(), torch.randn(4, 16)
    function = route(model)
    with torch.inference_mode():
        function(x)
    actual = result_and_gradients(function, model, x)
    assert_equal(actual, result_and_gradients(route(model, weight_cache="off"), model, x))


@pytest.mark.parametrize(
    ("route", "dtype"), [(transformed, torch.float16), (compiled, torch.bfloat16)]
)
def test_a_weight_used_3000_times_gets_gradient_3000(route, dtype):
    layer, x = nn.Linear(1, 1), torch.ones(1, 1, requires_grad=True)
    function = route(nn.Sequential(layer), dtype=dtype)
    torch.cat([function(x) for _ in range(3000)]).sum().backward()
    assert layer.weight.grad.item() == layer.bias.grad.item() == 3000


def test_one_graph_serves_two_models_with_their_own_copies():
    first, second, x = mlp(), mlp(), torch.randn(4, 16)
    function, uncached = compiled(lambda m: m(x)), compiled(lambda m: m(x), weight_cache="off")
    with torch.no_grad():
        for model in (first, second, first):
            assert_equal(function(model), uncached(model))


@each_route
def test_threads_serve_a_model_while_another_saves_it(route):
    model, x = mlp(), torch.randn(4, 16)
    function = torch.no_grad()(route(model).__call__)
    expected = function(x)

    def save_and_load():
        for _ in range(20):
            torch.save(model.state_dict(), file := io.BytesIO())
            fxcast.clear_cache()
        return torch.load(io.BytesIO(file.getvalue()))

    with ThreadPoolExecutor(4) as pool:
        loaded = pool.submit(save_and_load)
        results = list(pool.map(function, [x] * 200))
    assert_equal(results, [expected] * 200)
    assert_equal(loaded.result(), model.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_gets_the_same_gradients(reentrant):
    def gradients(**fields):
        torch.manual_seed(0)
        model, x = mlp(), torch.randn(4, 16, requires_grad=True)
        checkpoint(compiled(model, **fields), x, use_reentrant=reentrant).sum().backward()
        return [weight.grad for weight in model.parameters()]

    assert_equal(gradients(), gradients(weight_cache="off"))


def test_arithmetic_on_a_dynamic_size_does_not_count_as_a_write_to_a_weight():
    def pieces(x):
        return torch.cat([checkpoint(model, piece, use_reentrant=False) for piece in x.split(4)])

    model, x = mlp(), torch.randn(10, 16)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    compiled(pieces)(x)
    assert fxcast.report().cache_misses and not fxcast.report().notes


def export(gm, x):
    return torch.export.export(gm, (x,)).module()


@pytest.mark.parametrize(
    "reprocess",
    [
        export,
        lambda gm, x: pickle.loads(pickle.dumps(gm)),
        lambda gm, x: copy.deepcopy(gm),
        lambda gm, x: fxcast.transform(gm),
        lambda gm, x: torch.compile(gm, backend="aot_eager", fullgraph=True),
    ],
    ids=["export", "pickle", "deepcopy", "transform", "compile"],
)
def test_no_copy_is_baked_into_what_is_made_from_a_transformed_module(reprocess):
    model, x = mlp(), torch.randn(4, 16)
    gm = transformed(model)
    with torch.no_grad():
        gm(x)
    made, reference = reprocess(gm, x), mlp()
    with torch.no_grad():
        for weight, new in zip(made.parameters(), reference.parameters(), strict=True):
            weight.copy_(new)
    expected = result_and_gradients(transformed(reference, weight_cache="off"), reference, x)
    torch.testing.assert_close(result_and_gradients(made, made, x), expected, rtol=4e-3, atol=4e-3)


def test_a_transformed_module_leaves_its_weights_to_the_callers_autocast():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.GRUCell(16, 16)), torch.randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(transformed(model)(x), transformed(model, weight_cache="off")(x))


def test_dynamic_shapes_need_one_graph_and_one_copy():
    model = mlp()
    options = {"compiler": "aot_eager"}
    function = torch.compile(model, backend="fxcast", options=options, dynamic=True)
    with torch.no_grad():
        results = {size: function(torch.ones(size, 16)) for size in (3, 5, 9)}
        assert fxcast.report().graphs == 1 and cache.statistics().hits >= 4
        torch.testing.assert_close(results[9], model(torch.ones(9, 16)), rtol=4e-3, atol=4e-3)


def test_the_report_gives_hits_misses_and_bytes_of_its_own_model():
    gm, other = (transformed(nn.Sequential(nn.Linear(125, 80, bias=False))) for _ in range(2))
    with torch.no_grad():
        for module in (gm, gm, gm, other):
            module(torch.ones(125))
    assert "1 weights, 20.0 kB; 2 hits, 1 misses, 20.0 kB held" in str(fxcast.report(gm))


@pytest.mark.parametrize(
    ("kind", "reason"), [(Computed, "computed on each call"), (Writes, "may write to it")]
)
def test_the_report_says_why_a_weight_is_not_cached(kind, reason):
    compiled(nn.Sequential(kind()), "eager")(torch.eye(16))
    assert [note for note in fxcast.report().notes if "not cached in 0" in note and reason in note]


@pytest.mark.parametrize("clear", [torch.zeros_like, torch.Tensor.zero_])
def test_a_state_in_a_buffer_is_not_reported_as_a_weight(clear):
    model = net(lambda self, x: self.fc(clear(self.state)) + x)
    model.register_buffer("state", torch.ones(16, 16))
    compiled(model, "eager")(torch.eye(16))
    assert fxcast.report().cached_weights == 2 and fxcast.report().notes == []


def test_cuda_graphs_keep_their_casts_inside():
    with torch.no_grad():
        compiled(mlp(), "cudagraphs")(torch.ones(4, 16))
    assert cache.statistics() == (0, 0, 0, 0)
    assert "CUDA graph" in str(fxcast.report())
    assert inductor.option("triton.cudagraphs", "reduce-overhead", None)
    assert not inductor.option("triton.cudagraphs", "max-autotune-no-cudagraphs", None)


@pytest.mark.slow
def test_pretrained_weights_are_cached_as_they_are_loaded():
    from transformers import AutoModelForCausalLM

    model, tokens = (
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        torch.arange(8)[None],
    )
    function = compiled(model, "eager")
    with torch.inference_mode():
        expected = compiled(model, "eager", weight_cache="off")(tokens).logits
        function(tokens)
        assert_equal(function(tokens).logits, expected)
    hits, misses, weights, size = cache.statistics()
    assert hits == misses == weights >= 6 * 4 + 1
    assert size > 0.98 * 2 * model.num_parameters()


def test_a_compiled_fused_step_is_seen():
    model, x = nn.Linear(16, 16), torch.randn(4, 16)
    options = {"compiler": "eager", "weight_cache": "frozen"}
    wrapped = torch.compile(model, backend="fxcast", options=options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    step = torch.compile(optimizer.step, backend="eager")
    wrapped(x).sum().backward()
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(wrapped(x), model(x), atol=1e-2, rtol=0)
            step()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="fxcast", options={"compiler": "aot_eager"}),
        lambda model: fxcast.enable(model, compiler="aot_eager"),
    ],
)
def test_weights_can_be_swapped_once_the_cache_is_cleared(wrap):
    model, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(4, 16)
    with torch.no_grad():
        wrap(model)(x)
    fxcast.clear_cache()
    gc.collect()
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(16, 16)))
    assert not model[0].weight.any()


WRITES = {
    "in place": lambda weight: weight.detach()[3, 5].add_(1),
    "through data": lambda weight: weight.data[:, -4:].add_(1),
    "other memory": lambda weight: setattr(weight, "data", weight.data.clone().fill_diagonal_(1)),
    "to the copy": lambda weight: cache.half_copies([weight], torch.float16, "auto")[0].zero_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@torch.no_grad()
def test_a_warm_call_needs_no_lookup_in_python_and_still_sees_each_write(write, monkeypatch):
    model, x = MLP(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(4, 16)
    function = compiled(model, "eager")
    function(x)
    with monkeypatch.context() as patch:
        patch.delattr(cache, "half_copies")
        function(x)
    write(model[0].weight)
    assert_equal(function(x), transformed(model, weight_cache="off")(x))
    assert cache.statistics([model[2].weight])[:2] == (2, 1)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize(
    "part", [lambda x: x.bias[4:8], lambda x: x.weight[3], lambda x: x.weight.t()]
)
def test_a_forward_may_write_to_a_view_of_a_parameter(part, records):
    def forward(self, x):
        with torch.no_grad():
            part(self.fc).add_(1)
        return self.fc(x)

    with torch.set_grad_enabled(records):
        report = assert_same_program(net(forward), (rows(),))
    assert dtypes(report, "linear") == ["float16"]
