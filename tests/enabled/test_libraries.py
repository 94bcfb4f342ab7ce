"""Every linear layer of other libraries' models runs in half. The models are tiny and random."""

import copy

import pytest
import torch
from torch import nn

import fxcast
from tests.enabled.helpers import enabled, ignores_last_bits
from tests.programs import error

pytestmark = pytest.mark.slow

SCORES = {
    "max_new_tokens": 3,
    "min_new_tokens": 3,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def linear_weights(model):
    """Those that are not also an embedding, which reads float32."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [layer.weight for layer in layers if layer.weight not in tables]


def assert_all_half(model, call):
    """`call` takes a model. The plain copy shows that the check can fail."""
    plain = copy.deepcopy(model)
    assert not ignores_last_bits(lambda: call(plain), linear_weights(plain))
    assert ignores_last_bits(lambda: call(model), linear_weights(model))
    report = fxcast.report()
    assert report.graphs and "recompile limit" not in " ".join(report.notes)
    assert {row.dtype for row in report.rows if row.op == "linear"} == {"float16"}


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, pad_token_id=0, **options))


def tokens(*shape):
    return torch.randint(3, 64, shape)


def assert_trains_as_in_float32(model, ids):
    plain = copy.deepcopy(model)
    for each in (model, plain):
        (each(input_ids=ids, labels=ids).loss * 1e-9).backward()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    assert all(error(got.grad, want.grad) < 1e-2 for got, want in pairs if want.requires_grad)
    assert_all_half(model, lambda each: each(input_ids=ids, labels=ids).logits)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(("is_reentrant", "compiler"), [(False, "inductor"), (True, "aot_eager")])
def test_a_checkpointed_llama(is_reentrant, compiler):
    model = llama(use_cache=False).train()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_trains_as_in_float32(enabled(model, compiler), tokens(2, 8))
    rows = fxcast.report().rows
    assert len({x.module for x in rows if x.op == "linear" and x.reason == "whitelist"}) == 15


def test_lora_trains_generates_and_merges():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)
    model, ids = enabled(get_peft_model(llama(), config)), tokens(2, 8)
    assert_trains_as_in_float32(model, ids)
    assert_all_half(model.eval(), lambda each: each.generate(input_ids=ids, **SCORES).logits)
    expected = copy.deepcopy(model).merge_and_unload().state_dict()
    torch.testing.assert_close(model.merge_and_unload().state_dict(), expected, rtol=0, atol=0)


def test_mixed_requests_and_save_pretrained(tmp_path):
    model, one, two = enabled(llama().eval()), tokens(1, 5), tokens(2, 7)
    padded = torch.ones_like(two).index_fill(1, torch.tensor(0), 0)
    requests = [
        (one, {}),
        (two, {"attention_mask": padded}),
        (one, {"num_beams": 2}),
        (two, {"do_sample": True}),
        (tokens(1, 1), {"use_cache": False}),
        (one, {"output_hidden_states": True}),
    ]
    assert_all_half(
        model, lambda each: [each.generate(ids, **SCORES, **more).logits for ids, more in requests]
    )
    assert not any("not compiled" in row.reason for row in fxcast.report().rows)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded(one).logits, fxcast.disable(model)(one).logits)


def test_whisper_generates():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = WhisperConfig(
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=64,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        begin_suppress_tokens=None,
    )
    model, features = enabled(WhisperForConditionalGeneration(config).eval()), torch.randn(1, 8, 20)
    assert_all_half(model, lambda each: each.generate(features, **SCORES)["logits"])


def test_t5_generates_and_its_report_is_short(monkeypatch):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3}
    config = T5Config(
        **sizes, num_heads=2, decoder_start_token_id=0, feed_forward_proj="gated-gelu"
    )
    model, ids = T5ForConditionalGeneration(config).eval(), tokens(1, 6)
    monkeypatch.setenv("COLUMNS", "120")
    text = str(fxcast.explain(model, {"input_ids": ids, "decoder_input_ids": ids}))
    assert len(text.splitlines()) < 45 and "block.*" in text and "int64" not in text
    assert_all_half(enabled(model), lambda each: each.generate(ids, **SCORES).logits)


def test_trainer_trains_and_evaluates(tmp_path):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids} for ids in tokens(8, 6)]
    options = {"use_cpu": True, "report_to": [], "max_steps": 6, "learning_rate": 1e-2}
    arguments = TrainingArguments(tmp_path, **options, disable_tqdm=True)
    model = enabled(llama(use_cache=False))
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before
    assert sum(row.op == "linear" for row in fxcast.report().rows) == 2 * 15
    assert_all_half(model, lambda x: torch.tensor(Trainer(x, arguments).predict(data).predictions))


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("takes_a_tensor", [False, True])
def test_lightning_logs(takes_a_tensor):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(16, 16), nn.Linear(16, 1)

        def training_step(self, batch):
            loss = self.head(self.hidden(batch if takes_a_tensor else batch[0])).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    data = [x if takes_a_tensor else [x] for x in torch.randn(3, 4, 16)]

    def logged(model):
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None))
        return trainer.callback_metrics["loss"]

    assert_all_half(enabled(Regression()), logged)
