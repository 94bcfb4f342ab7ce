import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxcast
from fxcast.kernels.cpu import has_half_arithmetic
from tests.programs import HALVES, assert_same_program, compiled, dtypes, error, inductor, net, rows


def run(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, text=True, **options)


def test_backend_is_found_with_no_import():
    run(
        "import torch\n"
        "model = torch.nn.Linear(4, 4)\n"
        "model = torch.compile(model, backend='fxcast', options={'compiler': 'eager'})\n"
        "y = model(torch.randn(4, 4))\n"
        "assert y.dtype == torch.float32 and torch.equal(y, y.half().float())"
    )


def test_import_loads_neither_triton_nor_dynamo():
    run("import sys, fxcast; assert not {'triton', 'torch._dynamo'} & sys.modules.keys()")


def mixed_model():
    def forward(self, x):
        h = self.conv(self.fc(x)[None])[0]
        return self.cell(self.fc(h.tanh()))[0].log_softmax(-1)

    return net(forward, conv=nn.Conv1d(4, 4, 1), cell=nn.LSTMCell(16, 8))


@pytest.mark.parametrize("dtype", HALVES)
def test_training_and_inference_under_inductor(dtype):
    model, x, tolerance = mixed_model(), rows(), 4 * torch.finfo(dtype).eps
    report = assert_same_program(model, (x,), inductor, tolerance, dtype=dtype)
    assert report.half_flops_share == 1
    assert (dtypes(report, "conv1d") == ["float32"]) != has_half_arithmetic(dtype)
    with torch.inference_mode():
        assert error(inductor(model, dtype=dtype)(x), model(x)) < tolerance


def test_fields_override_the_policy():
    policy = fxcast.Policy(dtype="bf16", blacklist=["conv1d"])
    compiled(mixed_model(), policy=policy, blacklist=["linear"])(rows())
    report = fxcast.report()
    assert dtypes(report, "conv1d") + dtypes(report, "linear") == ["bfloat16", "float32", "float32"]


def test_verbose_prints_each_graph(capsys):
    compiled(mixed_model(), verbose=True)(rows())
    assert "lstm_cell" in capsys.readouterr().out


@pytest.mark.parametrize(
    "keywords",
    [
        {"mode": "max-autotune-no-cudagraphs"},
        {"options": {"mode": "max-autotune-no-cudagraphs"}},
        {"options": {"inductor": {"max_autotune": True}}},
    ],
)
def test_mode_and_options_reach_inductor(keywords, monkeypatch):
    seen = {}

    def compile_fx(gm, example_inputs, config_patches, **_):
        seen.update(config_patches)
        return gm

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(nn.Linear(16, 4), backend="fxcast", **keywords)(rows())
    assert seen["max_autotune"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verbos": True}, "Did you mean 'verbose'.*blacklist"),
        ({"compiler": "eagre"}, "Did you mean 'eager'"),
        ({"compiler": "eager", "mode": "max-autotune"}, "options of Inductor"),
        ({"policy": "policy.json"}, "Policy.load"),
        ({"max_autotune": True}, 'one of Inductor.*"inductor": {"max_autotune"'),
        ({"inductor": True}, "takes a dict"),
        ({"dynamic": True}, "argument of torch.compile"),
        ({"speed": 3}, r"'speed'\. Valid choices"),
        ({"blacklist": "head"}, "float_modules"),
        (fxcast.Policy(), "options must be a dict"),
    ],
)
def test_bad_option_names_the_way_out(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(nn.Linear(16, 4), backend="fxcast", options=options)(rows())


@pytest.mark.parametrize("spell", [str, lambda path: path])
def test_the_policy_may_be_a_path(tmp_path, spell):
    fxcast.Policy(dtype="bf16").save(path := tmp_path / "policy.json")
    options = {"compiler": "eager", "policy": spell(path)}
    torch.compile(torch.nn.Linear(4, 4), backend="fxcast", options=options)(torch.randn(2, 4))
    assert [row.dtype for row in fxcast.report().rows] == ["bfloat16"]


def overflows(wrapped, count=4):
    return not wrapped(1e6 * rows(count)).isfinite().all()


def with_options(options):
    return torch.compile(nn.Sequential(nn.Linear(16, 4)), backend="fxcast", options=options)


def test_options_count_as_they_were_at_the_call_of_compile():
    options = {"compiler": "eager", "blacklist": []}
    first = with_options(options)
    options["blacklist"].append("linear")
    second = with_options(options)
    assert overflows(first) and not overflows(second)


def test_a_rewritten_policy_file_is_read_by_the_next_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"compiler": "eager", "policy": "~/policy.json"}
    fxcast.Policy().save("~/policy.json")
    assert overflows(first := with_options(options))
    fxcast.Policy(dtype="bf16").save(tmp_path / "policy.json")
    assert not overflows(with_options(options)) and overflows(first, count=5)


def test_rules_from_a_generator_hold_for_every_graph_and_model():
    options = {"compiler": "eager", "float_modules": (name for name in ["0"])}
    for wrapped in (with_options(options), with_options(options)):
        assert not overflows(wrapped) and not overflows(wrapped, count=5)


def test_verbose_as_text_warns():
    with pytest.warns(UserWarning, match="True or False"):
        overflows(with_options({"compiler": "eager", "verbose": "false"}))


def test_the_backend_takes_the_name_that_torch_passes_from_2_15_on():
    named = {"name": "encoder"}
    backend = torch._dynamo.lookup_backend("fxcast")
    if torch.__version__ < "2.15":
        backend, named = functools.partial(backend, **named), {}
    assert overflows(
        torch.compile(nn.Linear(16, 4), backend=backend, options={"compiler": "eager"}, **named)
    )
