import runpy
from pathlib import Path

import pytest
import torch

import fxcast
from fxcast.runtime import cache

pytestmark = pytest.mark.slow


def test_decoding_gives_float32s_text_and_casts_each_weight_once(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "decode.py"))
    fxcast.clear_cache()
    example["main"](["The best way to learn", "--tokens", "8", "--compiler", "eager"])
    printed = capsys.readouterr().out
    hits, misses, *_ = cache.statistics()

    name = "distilbert/distilgpt2"
    tokenizer = example["AutoTokenizer"].from_pretrained(name)
    model = example["AutoModelForCausalLM"].from_pretrained(name)
    prompt = torch.tensor([tokenizer.encode("The best way to learn")])
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    assert printed.startswith(tokenizer.decode(expected[0]))
    assert hits == 7 * misses > 0
    assert f"{hits} hits" in printed
