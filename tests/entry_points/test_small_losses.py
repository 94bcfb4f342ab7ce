"""Training curves with a loss so small that float16 needs a scale, and no GradScaler."""

import copy
import functools
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from tests.entry_points.test_pretrained import load, tokens
from tests.programs import compiled, inductor

pytestmark = pytest.mark.slow

# What a mean over a billion tokens does to the gradient of each.
WEIGHT = 1e-9


def curve(model, wrap, loss_of, batches, rate):
    model = copy.deepcopy(model)
    wrapped, losses = wrap(model), []
    optimizer = torch.optim.Adam(model.parameters(), rate, eps=1e-8 * WEIGHT, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(wrapped, batch)
        (loss * WEIGHT).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_only_scaled_gradients_learn(model, wrap, *training):
    expected = curve(model, lambda model: model, *training)
    unscaled = curve(model, functools.partial(compiled, scale_gradients=False), *training)
    assert unscaled[-1] > 1.2 * expected[-1]
    assert curve(model, wrap, *training) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("name", ["sru", "lstm"])
def test_the_language_model(name):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "language_model.py"))
    model = example["LanguageModel"](example["MODELS"][name][0](), 128)
    text = torch.tensor(list(topics["assignment"].encode("ascii", "ignore")))
    batches = text[torch.randint(len(text) - 32, (30, 1, 8)) + torch.arange(33)[:, None]]
    assert_only_scaled_gradients_learn(model, inductor, lambda f, x: f(x), batches, 3e-3)


def test_a_pretrained_transformer():
    name = "distilbert/distilgpt2"
    model, inputs = load(name, "AutoModelForCausalLM", n_layer=3), tokens(name)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def loss_of(function, batch):
        return function(**batch, use_cache=False).loss

    assert_only_scaled_gradients_learn(model, compiled, loss_of, [inputs] * 8, 2e-5)
