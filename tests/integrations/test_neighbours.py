"""The tools that people use around a compiled model."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxcast
from tests.programs import compiled, error, net, rows, traced


def recurrent():
    def forward(self, x):
        return self.fc(self.sru(self.rnn(self.fc(x))[0])[0])

    return net(forward, rnn=nn.GRU(16, 16), sru=fxcast.nn.SRU(16, 16, 1))


@pytest.mark.parametrize("scales", [False, True])
def test_grad_scaler_skips_a_step_only_if_it_overflows(scales):
    model, x = recurrent(), torch.randn(3, 2, 16)
    wrapped = compiled(model, scale_gradients=scales)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-22)
    changed = []
    for _ in range(2):
        before = model.fc.weight.clone()
        optimizer.zero_grad()
        scaler.scale(wrapped(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(model.fc.weight, before))
    assert changed == [scales, True]


def test_gradient_clipping_sees_the_float32_norm():
    model, x = recurrent(), torch.randn(3, 2, 16)
    twin = copy.deepcopy(model)
    model.compile(backend="fxcast", options={"compiler": "aot_eager"})
    norms = []
    for each in (model, twin):
        each(x).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
    assert error(*norms) < 2e-3
    assert error(model.rnn.weight_hh_l0.grad, twin.rnn.weight_hh_l0.grad) < 5e-3


def test_flop_counter_counts_the_lowered_ops():
    model, x = recurrent(), torch.randn(3, 2, 16, requires_grad=True)
    totals = []
    for each in (traced(model, kernels=False, float_modules=["*"]), traced(model)):
        with FlopCounterMode(display=False) as counter:
            result = each(x)
            forward = counter.get_total_flops()
            result.sum().backward()
        totals.append((forward, counter.get_total_flops()))
    assert totals[1][0] == totals[0][0]
    assert totals[1][1] == 3 * totals[1][0]


def test_reduce_overhead_mode():
    model, x = nn.Linear(16, 4), rows()
    wrapped = torch.compile(model, backend="fxcast", mode="reduce-overhead")
    assert 0 < error(wrapped(x), model(x)) < 2e-3


COUNT_CACHE_HITS = """
import sys, torch, fxcast.compilers
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GRUCell(8, 8))
counts = torch._dynamo.utils.counters
for dtype, _, edit in (run.partition(" ") for run in sys.argv[1:]):
    if edit:
        fxcast.compilers.source_hash = lambda: "another version"
    compiled = torch.compile(model, backend="fxcast", options={"dtype": dtype})
    compiled(torch.ones(2, 8)).sum().backward()
    print(counts["aot_autograd"]["autograd_cache_hit"] + counts["inductor"]["fxgraph_cache_hit"])
    torch.compiler.reset()
    counts.clear()
"""


@pytest.mark.slow
def test_disk_cache_serves_only_the_same_policy_and_version(tmp_path):
    def hits(*args):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", COUNT_CACHE_HITS, *args]
        return list(map(int, subprocess.check_output(command, env=environment).split()))

    assert hits("half") == [0]
    # The whole, its forward and its backward each count one.
    assert hits("half", "bf16", "half", "half edited") == [3, 0, 3, 0]


@pytest.mark.slow
def test_onnx_runtime_gives_the_same_result(tmp_path):
    import onnxruntime

    def forward(self, x):
        return self.cell(self.norm(self.fc(self.fc(x).relu())))[0].softmax(-1)

    model, x = net(forward, norm=nn.LayerNorm(16), cell=nn.LSTMCell(16, 8)).eval(), rows()
    wrapped, path = traced(model, kernels=False), tmp_path / "model.onnx"
    program = torch.onnx.export(wrapped, (x,), path, input_names=["x"])
    assert "FLOAT16" in str(program.model)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert error(torch.from_numpy(result), wrapped(x)) < 1e-3


def small_gpt():
    import transformers

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 32}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


@pytest.mark.slow
def test_hugging_face_trainer(tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(
        tmp_path,
        torch_compile_backend="fxcast",
        max_steps=12,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 96
    trainer = transformers.Trainer(small_gpt(), arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    assert fxcast.report().half_flops_share == 1


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["fxcast, accelerate", "accelerate, fxcast"])
def test_accelerate_takes_our_name_and_no_other_new_one(imports):
    program = f"""import {imports}, pytest, sys
assert accelerate.utils.TorchDynamoPlugin("fxcast").to_kwargs()["backend"] == "fxcast"
with pytest.raises(ValueError, match="not a valid"):
    accelerate.utils.TorchDynamoPlugin("fxcats")
assert "fxcast.integrations" not in repr(sys.meta_path)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_hugging_face_generate():
    model, prompt = small_gpt().eval(), torch.tensor([[3, 1, 4, 1, 5]])
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    model.compile(backend="fxcast", options={"compiler": "aot_eager"})
    actual = model.generate(prompt, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert 0 < error(torch.stack(actual.logits), torch.stack(expected.logits)) < 2e-3
    assert fxcast.report().half_flops_share == 1


@pytest.mark.slow
def test_lightning(tmp_path):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = recurrent()

        def training_step(self, batch):
            return (self.model(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 3e-2)

    module, data = Regression(), torch.randn(40, 2, 16)
    before = module.training_step(data).item()
    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", barebones=True, default_root_dir=tmp_path
    )
    trainer.fit(compiled(module, compiler="aot_eager"), torch.utils.data.DataLoader(data, 4))
    assert module.training_step(data).item() < before / 3
    assert "gru" in fxcast.report().lowered_ops


def test_saved_module_runs_and_is_counted_in_a_new_process(tmp_path):
    wrapped, x = traced(nn.Sequential(nn.Linear(16, 8), nn.GRUCell(8, 8))), rows()
    with FlopCounterMode(display=False) as counter:
        expected = wrapped(x).detach()
    torch.save((wrapped, x, expected, counter.get_total_flops()), tmp_path / "saved.pt")
    program = """import torch
from torch.utils.flop_counter import FlopCounterMode
module, x, expected, flops = torch.load("saved.pt", weights_only=False)
with FlopCounterMode(display=False) as counter:
    assert torch.equal(module(x), expected)
assert counter.get_total_flops() == flops > 0
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
