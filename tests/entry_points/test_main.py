import importlib
import importlib.util
import re
import subprocess
import sys

import pytest
import torch

from fxcast.__main__ import main
from fxcast.cells import CELLS
from fxcast.diagnose.selfcheck import checks_for, run_checks
from fxcast.errors import FxcastWarning
from fxcast.ops import dispatch
from fxcast.torch_internals import patches


def cpu_rows(output, op):
    return [line for line in output.splitlines() if line.split()[:2] == ["cpu", op]]


@pytest.fixture(autouse=True)
def only_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_the_command_lists_versions_and_passes_every_kernel():
    output = subprocess.check_output([sys.executable, "-m", "fxcast", "--strict"], text=True)
    assert torch.__version__ in output
    assert re.search("Dynamo: allow recurrent modules +in place", output)
    assert re.search("Inductor: call kernels directly +applied when needed", output)
    if importlib.util.find_spec("onnxscript"):
        assert len(re.findall(r"torch\.onnx: .* in place", output)) == 2
    for op in ("linear", "sru", "scan", *CELLS):
        rows = cpu_rows(output, op)
        assert rows
        assert all("C++" in row and row.endswith("ok") for row in rows)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize("function", ["forward", "backward"])
def test_a_wrong_kernel_is_named_and_fails_the_command(monkeypatch, capsys, function, factor):
    kernels = dispatch.implementation("sru", "cpu")
    original = getattr(kernels, function)

    def wrong(*args):
        original(*args)
        (args[2] if function == "forward" else args[3][-1]).mul_(factor)

    monkeypatch.setattr(kernels, function, wrong)
    assert main([]) == 1
    output = capsys.readouterr().out
    assert "MISMATCH in float32, float16" in cpu_rows(output, "sru")[0]
    assert cpu_rows(output, "linear")[0].endswith("ok")


@pytest.mark.falls_back
@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--strict"], 1)])
@pytest.mark.parametrize("function", ["forward", "backward"])
def test_a_kernel_that_cannot_run_is_shown_as_a_fallback(
    monkeypatch, capsys, function, arguments, status
):
    def broken(*args):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(dispatch.implementation("sru", "cpu"), function, broken)
    with pytest.warns(FxcastWarning):
        assert main(arguments) == status
    output = capsys.readouterr().out
    assert cpu_rows(output, "sru")[0].endswith("fallback")
    assert "A kernel on cpu fell back: RuntimeError: no such instruction" in output


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--strict"], 1)])
def test_a_patch_that_steps_aside_is_shown(monkeypatch, capsys, arguments, status):
    importlib.import_module("fxcast.backend")
    monkeypatch.setattr(patches, "known", {})
    patches.Patch("example", "nothing works", print, ["torch:gone"])
    assert main(arguments) == status
    assert re.search("example +stepped aside: .*'gone'", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.generates
def test_workers_find_what_one_process_finds():
    checks = list(checks_for(torch.device("cpu")))[::9]
    assert list(run_checks(checks, workers=2)) == list(run_checks(checks))


def test_an_unknown_argument_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--gpu"])
    assert "unrecognized arguments: --gpu" in capsys.readouterr().err
