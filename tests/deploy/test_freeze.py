"""What `freeze` converts, and that the model then runs as it did."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from fxcast.runtime import cache, frozen
from tests.deploy.frozen import (
    Attention,
    Checkpointed,
    Loop,
    Paths,
    Tied,
    assert_equal,
    compiled,
    frozen_names,
    inference,  # noqa: F401
    matrices,
    mlp,
    quick_collections,  # noqa: F401
    with_rounded,
)

pytestmark = pytest.mark.filterwarnings("error::fxcast.errors.FxcastWarning")

MODELS = {
    "mlp": (mlp, (5, 24)),
    "lstm": (lambda: nn.LSTM(24, 20, 2, bidirectional=True), (4, 3, 24)),
    "gru": (lambda: nn.GRU(24, 20), (4, 3, 24)),
    "cell": (lambda: nn.LSTMCell(24, 20), (3, 24)),
    "sru": (lambda: fxcast.nn.SRU(24, 20, 1, projection_size=16), (4, 3, 24)),
    "loop": (Loop, (9, 3, 24)),
    "attention": (Attention, (4, 3, 32)),
    "convolution": (lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), (2, 3, 6, 6)),
    "checkpoint": (Checkpointed, (5, 24)),
}


@pytest.fixture
def never_unpacked(monkeypatch):
    """From the call on, a weight must be read where it lies."""

    unpacked = frozen.unpacked

    def only_fakes(rounded, *args):
        assert type(rounded) is not torch.Tensor, "a frozen weight was unpacked"
        return unpacked(rounded, *args)

    def start():
        monkeypatch.setattr(frozen, "unpacked", only_fakes)
        monkeypatch.setattr(frozen, "widened", lambda *args: pytest.fail("a weight was widened"))

    return start


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "name",
    ["mlp", "lstm", *slow("gru", "cell", "sru", "loop", "attention", "convolution", "checkpoint")],
)
def test_results_stay_the_same_with_one_copy_of_each_weight(name, never_unpacked):
    build, shape = MODELS[name]
    model, input = build().eval(), torch.randn(shape)
    reference, run = with_rounded(model, matrices(model)), compiled(model)
    before, notes = run(input), fxcast.report().notes
    originals = [weakref.ref(model.get_parameter(x).untyped_storage()) for x in matrices(model)]
    assert fxcast.freeze(model, input) is model
    assert frozen_names(model) == matrices(model)
    assert not any(original() for original in originals)
    torch.testing.assert_close(model(input), reference(input))
    with torch.inference_mode():
        torch.testing.assert_close(model(input), reference(input))
    torch.compiler.reset()
    never_unpacked()
    assert_equal(run(input), before)
    assert fxcast.report().notes == notes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "cell"])
def test_under_inductor(name, never_unpacked):
    build, shape = MODELS[name]
    model, input = build().eval(), torch.randn(shape)
    run = compiled(model, "inductor")
    before = run(input)
    fxcast.freeze(model, input)
    never_unpacked()
    for _ in range(3):
        assert_equal(run(input), before)


@pytest.mark.parametrize(
    "options", [{"dtype": "bf16"}, *slow({"weight_cache": "off"}, {"kernels": False})], ids=str
)
def test_a_model_is_compiled_with_the_policy_that_it_was_frozen_with(options, never_unpacked):
    model, input = mlp(), torch.randn(5, 24)
    before = compiled(model, **options)(input)
    fxcast.freeze(model, input, **options)
    never_unpacked()
    assert_equal(compiled(model)(input), before)


@pytest.mark.parametrize(
    "rule", [{"pins": [("0", "linear")]}, *slow({"float_modules": ["0"]})], ids=str
)
def test_a_pinned_layer_stays_as_it_is(rule):
    model, input, policy = mlp(), torch.randn(5, 24), fxcast.Policy(**rule)
    before, pinned = compiled(model, policy=policy)(input), model[0].weight
    fxcast.freeze(model, input, policy=policy)
    assert frozen_names(model) == {"3.weight"} and model[0].weight is pinned
    assert_equal(compiled(model)(input), before)
    assert_equal(fxcast.enable(model, compiler="eager")(input), before)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_weight_that_is_also_read_in_float32_stays(is_compiled):
    def scale(weight):
        return weight.t()[0].norm()

    class Scaled(nn.Sequential):
        def forward(self, input):
            read = scale if is_compiled else torch.compiler.disable(scale)
            return super().forward(input) * read(self[0].weight)

    assert frozen_names(fxcast.freeze(Scaled(*mlp()), torch.randn(5, 24))) == {"3.weight"}


@pytest.mark.parametrize(
    "path", ["float", *slow("transposed", "sliced", "lookup", "break", "other")]
)
def test_paths_that_the_example_did_not_take(path):
    model, input = Paths(), torch.randn(5, 32)
    reference = with_rounded(model, ["layer.weight"])
    with pytest.warns(FxcastWarning, match="other.weight in float32, which the example did not"):
        fxcast.freeze(model, input)
    torch.testing.assert_close(model(input, path), reference(input, path))
    found, expected = (compiled(x, "aot_eager", True)(input, path) for x in (model, reference))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.slow
def test_a_write_to_an_argument_is_no_write_to_a_weight(never_unpacked):
    class Caching(nn.Sequential):
        def forward(self, input, cache):
            return cache.copy_(super().forward(input))

    model, args = Caching(*mlp()), (torch.randn(5, 24), torch.zeros(5, 20))
    fxcast.freeze(model, args)
    assert not args[1].any()
    expected = model(*args).clone()
    never_unpacked()
    torch.testing.assert_close(compiled(model)(*args), expected, atol=3e-3, rtol=0)


@pytest.mark.slow
def test_another_example_freezes_more():
    model, input = Paths(), torch.randn(5, 32)
    with pytest.warns(FxcastWarning, match="did not reach"):
        fxcast.freeze(model, input, dtype="bf16")
    fxcast.freeze(model, (input,), {"path": "other"})
    assert {x.dtype for x in model.state_dict().values() if x.dim() > 1} == {torch.bfloat16}


@pytest.mark.parametrize("is_enabled_first", [True, *slow(False)])
def test_under_enable_with_code_that_is_not_compiled(is_enabled_first, never_unpacked):
    class Partly(nn.Sequential):
        @torch.compiler.disable
        def last(self, hidden):
            return hidden @ self[3].weight.t()

        def forward(self, input):
            return self.last(self[0](input))

    model, input = Partly(*mlp()), torch.randn(5, 24)
    before = fxcast.enable(model, compiler="eager")(input)
    if is_enabled_first:
        fxcast.freeze(model, input)
    else:
        fxcast.enable(fxcast.freeze(fxcast.disable(model), input), compiler="eager")
    assert frozen_names(model) == {"0.weight", "3.weight"}
    never_unpacked()
    assert_equal(model(input), before)


@pytest.mark.parametrize("name", ["mlp", "gru", "convolution"])
@pytest.mark.parametrize("tracer", ["symbolic_trace", *slow("export")])
def test_a_module_from_transform(name, tracer, never_unpacked):
    build, shape = MODELS[name]
    plain, input = nn.Sequential(build()).eval(), torch.randn(shape)
    if tracer == "export":
        model = fxcast.transform(torch.export.export(plain, (input,)).module())
    else:
        model = fxcast.transform(torch.fx.symbolic_trace(plain))
    before = model(input)
    fxcast.freeze(model, input)
    assert frozen_names(model) == matrices(model) == matrices(plain)
    twin = copy.deepcopy(model)
    assert all(type(x) is torch.Tensor for x in twin.state_dict().values())
    never_unpacked()
    assert_equal((model(input), twin(input)), (before, before))
    if name == "mlp":
        assert_equal(compiled(model)(input), before)


@pytest.mark.slow
def test_a_compiled_model_is_frozen_with_its_own_policy():
    model, input = compiled(mlp(), dtype="bf16"), torch.randn(5, 24)
    before = model(input)
    assert fxcast.freeze(model, input) is model
    assert model.state_dict()["_orig_mod.0.weight"].dtype == torch.bfloat16
    assert_equal(model(input), before)


@pytest.mark.slow
def test_other_backends_and_autocast():
    model, input = mlp(), torch.randn(5, 24)
    reference = with_rounded(model, matrices(model))
    fxcast.freeze(model, input)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(input), reference(input))
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(model(input), reference(input))


@pytest.mark.parametrize("name", ["mlp", "gru", "cell", *slow("loop", "checkpoint")])
def test_the_callers_autocast_decides_for_a_compiled_model(name):
    build, shape = MODELS[name]
    model, input = build().eval(), torch.randn(shape)
    reference = with_rounded(model, matrices(model))
    fxcast.freeze(model, input)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (compiled(x, "aot_eager")(input) for x in (model, reference))
    assert_equal(found, expected)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(24, 20), nn.Linear(20, 20)
        self.register_buffer("state", torch.zeros(3, 20))

    @torch.compiler.disable
    def gains(self):
        return self.head.weight.T.contiguous()[0]

    def forward(self, input):
        return self.head(self.state.copy_(self.cell(input, self.state))) * self.gains()


def test_a_model_with_a_state_is_frozen_in_inference_mode():
    with torch.inference_mode():
        model, input = Streaming(), torch.randn(3, 24)
        reference = with_rounded(model, halved := {"cell.weight_ih", "cell.weight_hh"})
        assert frozen_names(fxcast.freeze(model, input)) == halved
        for _ in range(2):
            torch.testing.assert_close(model(input), reference(input))


@pytest.mark.slow
def test_gradients_reach_the_input():
    model, input = mlp(), torch.randn(5, 24, requires_grad=True)
    reference = with_rounded(model, matrices(model))
    fxcast.freeze(model, input)
    with torch.enable_grad():
        runs = model, reference, compiled(model), compiled(reference)
        grads = [torch.autograd.grad(run(input).square().sum(), input) for run in runs]
    torch.testing.assert_close(grads[0], grads[1])
    assert_equal(grads[2], grads[3])


@pytest.mark.slow
def test_a_small_table_stays_exact_and_tied():
    model, words = Tied(), torch.tensor([[3, 49, 0]])
    before = compiled(model)(words)
    fxcast.freeze(model, words)
    assert frozen_names(model) == {"mix.weight"} and model.head.weight is model.embed.weight
    assert_equal(compiled(model)(words), before)


def test_a_table_whose_rows_are_rounded_anyway_is_frozen_and_exact():
    class Words(Tied):
        def forward(self, words):
            return self.head(self.mix(self.embed(words).transpose(0, 1)).tanh())

    model, words = Words(), torch.tensor([[3, 49, 0]])
    before = compiled(model)(words)
    fxcast.freeze(model, words)
    assert frozen_names(model) == matrices(model) and model.head.weight is model.embed.weight
    assert_equal(compiled(model)(words), before)


def test_a_large_table_is_rounded_and_stays_tied(never_unpacked):
    model, words = Tied(8200, 32), torch.tensor([[3, 8199, 0]])
    reference = with_rounded(model, matrices(model))
    half_bytes = sum(x.nbytes for x in model.parameters()) / 2
    with pytest.warns(FxcastWarning, match="rounds the embedding embed.weight to float16"):
        fxcast.freeze(model, words)
    assert model.head.weight is model.embed.weight
    never_unpacked()
    torch.testing.assert_close(model(words), reference(words))
    assert_equal(compiled(model)(words), compiled(reference)(words))
    held = sum(getattr(x, "rounded", x).nbytes for x in model.parameters())
    assert held + cache.statistics(model.parameters()).bytes < 1.01 * half_bytes
    for word in (8200, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([[word]]))


@pytest.mark.slow
def test_inductor_looks_up_rows_in_the_panels(never_unpacked):
    model, words = Tied(8200, 32), torch.tensor([[3, 8199, 17]])
    expected = compiled(with_rounded(model, matrices(model)))(words)
    with pytest.warns(FxcastWarning, match="rounds the embedding"):
        fxcast.freeze(model, words)
    never_unpacked()
    torch.testing.assert_close(compiled(model, "inductor")(words), expected, atol=2e-2, rtol=2e-3)


def test_a_float_rule_keeps_a_large_table():
    model = fxcast.freeze(Tied(8200, 32), torch.tensor([[3]]), float_modules=[nn.Embedding])
    assert frozen_names(model) == {"mix.weight"}


def test_weights_that_share_only_their_memory_share_a_copy():
    model = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24))
    model[1].weight.data = model[0].weight.data
    fxcast.freeze(model, torch.randn(5, 24))
    assert model[0].weight.rounded is model[1].weight.rounded


def test_a_bias_does_not_keep_a_flat_buffer_alive():
    model = nn.Linear(24, 24)
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    buffer, bias = weakref.ref(flat.untyped_storage()), model.bias.clone()
    del flat
    fxcast.freeze(model, torch.randn(5, 24))
    assert buffer() is None and torch.equal(model.bias, bias)


@pytest.mark.parametrize("scale", [1e7, 1e-7])
def test_a_weight_outside_the_range_stays_with_a_note(scale):
    model, input = mlp(), torch.randn(5, 24)
    values = model[3].weight.mul_(scale).clone()
    with pytest.warns(FxcastWarning, match="3.weight in float32, outside the range of float16"):
        fxcast.freeze(model, input)
    assert frozen_names(model) == {"0.weight"} and torch.equal(model[3].weight, values)
    assert compiled(model)(input).isfinite().all()
    assert "outside the range" in str(fxcast.report())


def test_a_model_with_nothing_to_freeze_gets_a_note():
    with pytest.warns(FxcastWarning, match="found no float32 parameter"):
        fxcast.freeze(mlp().double(), torch.randn(5, 24).double())


@pytest.mark.slow
def test_a_frozen_model_can_be_collected():
    model, input = mlp(), torch.randn(5, 24)
    compiled(fxcast.freeze(model, input))(input)
    copy_of_weight = weakref.ref(model[0].weight.rounded.untyped_storage())
    del model
    gc.collect()
    assert copy_of_weight() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("default::fxcast.errors.FxcastWarning")
def test_generate_and_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=32)
    model, words = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 5, 8]])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    before = fxcast.enable(model, compiler="eager").generate(words, **options).logits
    fxcast.freeze(model, words)
    assert len(frozen_names(model)) == 4 and model.dtype == torch.float32
    assert_equal(model.generate(words, **options).logits, before)
    eager = fxcast.disable(model).generate(words, **options).logits
    torch.testing.assert_close(eager, before, atol=1e-3, rtol=0)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(loaded(words).logits, model(words).logits)
