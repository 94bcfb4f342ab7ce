"""Real models against float32, with autocast's error as the yardstick."""

import copy
import functools

import pytest
import torch

import fxcast
from fxcast.analysis.sensitivity import Use
from tests.programs import compiled, error

pytestmark = pytest.mark.slow

TEXTS = ["Mixed precision fails by giving a finite, wrong answer.", "A short one."]


def load(name, kind="AutoModel", **options):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options).eval()


def tokens(name, **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def minilm(**depth):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return load(name, **depth), tokens(name)


def distilgpt2(attention, **depth):
    name = "distilbert/distilgpt2"
    inputs = {**tokens(name, padding_side="left"), "use_cache": False}
    return load(name, "AutoModelForCausalLM", attn_implementation=attention, **depth), inputs


def t5(**depth):
    inputs = tokens("google-t5/t5-small")
    inputs |= {"decoder_input_ids": inputs["input_ids"][:, :4], "use_cache": False}
    return load("google-t5/t5-small", "AutoModelForSeq2SeqLM", **depth), inputs


def whisper(**depth):
    return load("openai/whisper-tiny", **depth).encoder, {
        "input_features": torch.randn(1, 80, 3000)
    }


def image_model(name, **depth):
    return load(name, **depth), {"pixel_values": torch.randn(1, 3, 112, 112)}


MODELS = {
    "minilm": minilm,
    "distilgpt2-eager": functools.partial(distilgpt2, "eager"),
    "distilgpt2-sdpa": functools.partial(distilgpt2, "sdpa"),
    "t5": t5,
    "resnet": functools.partial(image_model, "microsoft/resnet-50"),
    "whisper": whisper,
    "dinov2": functools.partial(image_model, "facebook/dinov2-small"),
}
SEPARATE_PROJECTIONS = {"minilm", "t5", "whisper", "dinov2"}
FIRST_LAYERS = {
    "distilgpt2-eager": {"n_layer": 2},
    "t5": {"num_layers": 2, "num_decoder_layers": 2},
    "resnet": {"depths": [2, 1, 1, 1]},
    "whisper": {"encoder_layers": 1},
    "dinov2": {"num_hidden_layers": 2},
}
"""Compiling takes seconds a layer, and the later layers have the same ops."""


class ProductInputCasts(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts casts to half of anything but the model's parameters."""

    def __init__(self, model):
        super().__init__()
        self.weights, self.count = {p.untyped_storage().data_ptr() for p in model.parameters()}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.dtype == torch.float16:
            self.count += args[0].untyped_storage().data_ptr() not in self.weights
        return result


def counted(mode):
    def compiler(gm, example_inputs):
        def run(*args):
            with mode:
                return gm(*args)

        return run

    return compiler


def assert_as_accurate_as_autocast(model, inputs, compiler):
    """Returns how many inputs of products autocast has cast."""
    expected = model(**inputs)[0]
    with torch.autocast("cpu", torch.float16), ProductInputCasts(model) as by_autocast:
        limit = 2 * error(model(**inputs)[0], expected)
    assert error(compiled(model, compiler=compiler)(**inputs)[0], expected) <= limit
    report = fxcast.report()
    assert report.half_flops_share >= 0.95
    assert {row.reason for row in report.rows}.isdisjoint(use.value for use in Use)
    return by_autocast.count


def assert_no_more_graphs_than_torch_makes(model, inputs):
    if (graphs := fxcast.report().graphs) > 1:
        stock_graphs = []
        torch.compile(model, backend=lambda gm, _: stock_graphs.append(gm) or gm)(**inputs)
        assert graphs <= len(stock_graphs)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_whole_model_is_as_accurate_as_under_autocast(name):
    model, inputs = MODELS[name]()
    assert_as_accurate_as_autocast(model, inputs, "eager")
    assert_no_more_graphs_than_torch_makes(model, inputs)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_so_is_it_under_inductor(name):
    model, inputs = MODELS[name](**FIRST_LAYERS.get(name, {}))
    casts_by_autocast = assert_as_accurate_as_autocast(model, inputs, "inductor")
    assert_no_more_graphs_than_torch_makes(model, inputs)
    if name in SEPARATE_PROJECTIONS:
        # Without kernels, so that the count is that of a device with half arithmetic.
        by_fxcast = ProductInputCasts(model)
        compiled(model, compiler=counted(by_fxcast), kernels=False)(**inputs)
        assert 0 < by_fxcast.count < casts_by_autocast


def test_fine_tuning_follows_the_float32_loss():
    model, inputs = minilm()
    target = torch.randn(2, 384)

    def losses(model, wrap):
        wrapped, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
        for _ in range(10):
            loss = (wrapped(**inputs)[0][:, 0] - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(copy.deepcopy(model), lambda model: model))
    assert expected[-1] < 0.95 * expected[0]
    assert list(losses(model, compiled)) == pytest.approx(expected, rel=2e-3)
