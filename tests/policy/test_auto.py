"""`dtype="auto"`, and the report's advice, on CPUs that this one stands in for."""

import json

import pytest
import torch

import fxcast
from fxcast import Policy
from fxcast.kernels.cpu import native
from fxcast.kernels.cuda import hardware
from fxcast.policy import auto
from tests.programs import compiled, dtypes, error, net, report_of, rows, traced


@pytest.fixture
def cpu_with(monkeypatch):
    """Only the choice of dtype sees the features. The kernels stay those of this CPU."""

    def pretend(*features):
        half_speed = native.half_speed

        def speed(dtype):
            with monkeypatch.context() as patch:
                patch.setattr(native, "_has", features.__contains__)
                patch.setattr(native, "_forced_build", lambda: None)
                patch.setattr(native.aten, "onednn_supports", lambda dtype: True)
                patch.setattr(native, "has_half_arithmetic", native.has_half_arithmetic.__wrapped__)
                return half_speed(dtype)

        monkeypatch.setattr("fxcast.kernels.cpu.half_speed", speed)

    return pretend


def model():
    return net(lambda self, x: self.fc(x))


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ((), torch.float16),
        (("avx512_bf16",), torch.bfloat16),
        (("avx512_bf16", "avx512_fp16"), torch.float16),
        (("amx_bf16", "avx512_bf16", "avx512_fp16"), torch.bfloat16),
        (("amx_bf16", "amx_fp16"), torch.float16),
        (("fp16_arith",), torch.float16),
    ],
)
def test_auto_takes_the_dtype_with_the_better_instructions(cpu_with, features, expected):
    cpu_with(*features)
    assert auto.settled(Policy(dtype=" Auto"), [rows()]).dtype == expected


@pytest.mark.parametrize(("is_new", "expected"), [(True, None), (False, torch.float16)])
def test_a_gpu_has_a_faster_dtype_only_if_it_lacks_bfloat16(monkeypatch, is_new, expected):
    monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware(is_new, 0))
    assert auto.faster_dtype(torch.device("cuda")) == expected


def enabled(module, **options):
    return fxcast.enable(module, compiler="eager", **options)


@pytest.mark.parametrize("route", [compiled, traced, enabled])
def test_auto_runs_as_the_dtype_that_it_chose(cpu_with, route):
    cpu_with("avx512_bf16")
    module, x = model(), rows()
    exact, expected = module(x), traced(module, dtype="bfloat16")(x)
    function = route(module, dtype="auto")
    assert torch.equal(function(x), expected) and 0 < error(expected, exact) < 2e-2
    assert dtypes(report_of(function), "linear") == ["bfloat16"]
    assert "faster here" not in str(report_of(function))


def test_the_report_names_a_faster_dtype_in_one_line(cpu_with):
    cpu_with("avx512_bf16")
    report = fxcast.explain(model(), rows())
    [line] = [line for line in str(report).splitlines() if "faster here" in line]
    assert "bfloat16" in line and 'dtype="auto"' in line
    assert "faster here" not in str(
        fxcast.explain(model(), rows(), policy=Policy(float_modules="*"))
    )


def test_a_model_that_is_stored_in_half_gets_no_advice_on_the_policys_dtype(cpu_with):
    cpu_with("avx512_bf16")
    assert "faster here" not in str(fxcast.explain(model().bfloat16(), rows().bfloat16()))
    with torch.autocast("cpu", torch.bfloat16):
        assert "faster here" not in str(fxcast.explain(model(), rows()))


def test_the_report_gives_no_advice_on_a_tie(cpu_with):
    cpu_with()
    assert "faster here" not in str(fxcast.explain(model(), rows(), policy=Policy(dtype="bf16")))


def test_compare_and_calibrate_settle_on_one_dtype(cpu_with):
    cpu_with("avx512_bf16")
    policy = Policy(dtype="auto")
    assert fxcast.compare(model(), rows(), policy=policy).dtype == torch.bfloat16
    assert fxcast.calibrate(model(), [rows()], policy=policy).dtype == torch.bfloat16


def test_auto_is_saved_as_itself(tmp_path):
    Policy(dtype="auto").save(path := tmp_path / "policy.json")
    assert json.loads(path.read_text()) == {"version": 2, "dtype": "auto"}
    assert Policy.load(path) == Policy(dtype="auto") != Policy()
