import runpy
from pathlib import Path

import pytest
import torch

import fxcast

pytestmark = pytest.mark.slow


def test_flan_t5_goes_from_nan_to_float32s_text(capsys, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "calibrate.py"))
    example["main"](["--output", str(tmp_path / "policy.json")])
    printed = capsys.readouterr().out
    assert "DenseReluDense.wo overflows" in printed
    assert float(printed.split("error of the logits: ")[1].split()[0]) < 1e-3
    assert fxcast.report().half_flops_share >= 0.95
    policy = fxcast.Policy.load(tmp_path / "policy.json")
    assert len(policy.pins) == 3

    name = "google/flan-t5-small"
    tokenizer = example["AutoTokenizer"].from_pretrained(name)
    model = example["AutoModelForSeq2SeqLM"].from_pretrained(name)
    prompt = tokenizer("Translate to French: I like to read old books.", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=12)
    torch.compiler.reset()
    # `generate` calls the encoder on its own, and then the model for each token.
    for part in (model.encoder, model):
        part.compile(backend="fxcast", options={"policy": policy, "compiler": "eager"})
    assert torch.equal(model.generate(**prompt, max_new_tokens=12), expected)
    report = fxcast.report()
    assert sum(row.reason.startswith("pinned") for row in report.rows) == 3
    assert not any("matches nothing" in note for note in report.notes)
