import re
import runpy
import string
from pathlib import Path

import pytest
import torch

import fxcast

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def restored_flag(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # The language model sets it.


def run(name, *argv):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]([*argv, "--compiler", "eager"])


@pytest.mark.parametrize(
    ("model", "op"),
    [
        ("sru", "sru"),
        ("lstm", "lstm"),
        ("gru-cell", "gru"),
        pytest.param("gru", "gru", marks=pytest.mark.slow),
        pytest.param("lstm-cell", "lstm", marks=pytest.mark.slow),
    ],
)
def test_the_language_model_learns_as_in_float32(model, op, capsys, tmp_path):
    # The default text changes with Python's version.
    (text := tmp_path / "text").write_text(string.ascii_letters + string.digits)
    run("language_model", "--model", model, "--steps", "4", "--text", str(text))
    output = capsys.readouterr().out
    mixed, baseline = map(float, re.findall(r"^\w+ float\d+ +(\S+) +\S+$", output, re.MULTILINE))
    assert baseline < 4
    assert mixed == pytest.approx(baseline, rel=0.02)
    assert re.search(rf"^lowered .*\b{op}\b", output, re.MULTILINE)


def test_the_language_model_reads_the_given_text(tmp_path, capsys):
    path = tmp_path / "text"
    path.write_bytes("déjà vu ".encode() * 4 + b"\xff")
    run("language_model", "--text", str(path), "--steps", "1", "--dtype", "bfloat16")
    assert "on 33 characters" in capsys.readouterr().out


@pytest.mark.parametrize(("text", "message"), [(None, "cannot read"), ("short", "5 characters")])
def test_the_language_model_names_a_bad_file(text, message, tmp_path, capsys):
    path = tmp_path / "text"
    if text:
        path.write_text(text)
    with pytest.raises(SystemExit):
        run("language_model", "--text", str(path))
    assert message in capsys.readouterr().err


def test_the_classifier_learns_with_one_graph_for_all_batches(capsys):
    run("classify_text", "--steps", "40")
    output = capsys.readouterr().out
    assert re.search(r"^graphs +1$", output, re.MULTILINE)
    assert float(re.search(r"lines: (\S+)%", output)[1]) > 65
    assert [row.dtype for row in fxcast.report().rows if row.op == "lstm"] == ["float16"] * 2


def test_the_handwritten_lstm_learns_with_one_scan_for_all_lengths(capsys):
    run("handwritten_lstm", "--steps", "5")
    output = capsys.readouterr().out
    mixed, baseline = map(float, re.findall(r"^\w+ float\d+ +(\S+) +\S+$", output, re.MULTILINE))
    assert baseline < 4 and mixed == pytest.approx(baseline, rel=0.02)
    report = fxcast.report()
    assert (report.graphs, report.lowered_ops["loop"], report.half_flops_share) == (1, 1, 1)


def test_the_language_model_has_a_text_of_its_own(capsys):
    run("language_model", "--steps", "1")
    assert re.search(r"on \d{3},\d{3} characters", capsys.readouterr().out)
