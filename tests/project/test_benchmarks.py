"""The benchmark harness, on tiny workloads. No time is asserted."""

import functools
import importlib.util
import json
from pathlib import Path

import pytest
import torch

from benchmarks import contenders, machine, placement, results, rows, timing, workloads
from benchmarks.__main__ import main
from benchmarks.openvino_peer import openvino
from benchmarks.race import Race, disagreement
from benchmarks.tables import line

TINY_GRU = functools.partial(workloads.sequence, "gru", 5, 3, 8)
TINY_STEP = functools.partial(workloads.step, 2, 8)


def absent(model, setup):
    raise ImportError("no such package")


@pytest.fixture(autouse=True)
def tiny_rows(monkeypatch):
    races = [
        Race("wrong", TINY_GRU, False, ("doubled",)),
        Race("gru-infer", TINY_GRU, False, ("absent", "eager"), must=1),
        Race("gru-train", TINY_GRU, True, ("eager",), must=1, aim=2),
        Race("alone", TINY_GRU, False, ("absent",)),
        Race("halves", TINY_STEP, False, ("eager",), must=1, in_bfloat16=("oneDNN bfloat16",)),
        Race("in-half", TINY_GRU, False, ("eager",), dtype=torch.bfloat16, tolerance=0.08),
        Race("scan-train", functools.partial(workloads.scan, 5, 3, 8), True, (), must=0.6),
    ]
    monkeypatch.setitem(rows.ROWS, "cpu", races + rows.ROWS["cpu"])
    monkeypatch.setitem(contenders.PEERS, "absent", absent)
    monkeypatch.setitem(contenders.PEERS, "doubled", lambda model, _: lambda x: 2 * model(x))
    monkeypatch.setattr(machine, "roofline", lambda *_: machine.Roofline(1e11, 1e10))


def by_name(path):
    return {result["name"]: result for result in results.load(path)}


def test_partial_runs_add_up_and_a_failure_stops_no_other_row(tmp_path):
    path, page = tmp_path / "results.json", tmp_path / "page.md"
    assert main(["--quick", "wrong", "gru-infer", "alone", "--json", str(path)]) == 1
    assert main(["--quick", "gru-train", "scan-train", "cost-cache-hit", "--json", str(path)]) == 0
    found = by_name(path)
    assert "doubled disagrees" in found["wrong"]["notes"][0]
    assert "skipped" in found["alone"]["notes"][0]
    assert (found["gru-infer"]["peer"], results.verdict(found["gru-infer"])) == ("eager", "")
    ours, eager = found["gru-train"]["contenders"].values()
    assert found["gru-train"]["ratio"] == eager["median"] / ours["median"]
    assert 0 == eager["error"] < ours["error"] < 2e-3

    page.write_text("above\n<!-- results -->\nstale\n<!-- end of results -->\nbelow\n")
    main(["--load", str(path), "--docs", str(page)])
    text = page.read_text(encoding="utf-8")
    assert text.startswith("above\n") and text.endswith("\nbelow\n") and "stale" not in text
    assert len(found) == 6 and all(name in text for name in found)


def test_the_docs_show_the_stored_results_and_only_the_console_their_targets(tmp_path, capsys):
    docs, page = Path(__file__).parents[2] / "docs", tmp_path / "page.md"
    published = (docs / "performance.md").read_text(encoding="utf-8")
    page.write_text(published, encoding="utf-8")
    main(["--load", str(docs / "performance.json"), "--docs", str(page)])
    assert page.read_text(encoding="utf-8") == published
    console = capsys.readouterr().out
    assert all(x in console and x not in published for x in ("Must, aim", "| Limit", "| Met "))


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:fxcast cannot run")
def test_a_row_that_falls_back_fails(monkeypatch):
    monkeypatch.setattr("fxcast.kernels.cpu.rnn.forward", lambda *args: 1 / 0)
    assert main(["--quick", "gru-infer"]) == 1


def test_the_peer_of_a_bfloat16_row_runs_in_bfloat16():
    model, setup = TINY_GRU("cpu").model, contenders.Setup("cpu", torch.bfloat16, "eager")
    peers = {x for row in rows.ROWS["cuda"] if row.dtype == torch.bfloat16 for x in row.peers}
    for peer in peers:
        forward = contenders.PEERS[peer](model, setup)
        assert {x.dtype for x in forward.model.parameters()} == {torch.bfloat16}
    assert peers and all(x.dtype == torch.float32 for x in model.parameters())


def test_without_bfloat16_instructions_the_page_says_what_did_not_run(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_BFLOAT16_FEATURES", ("no such feature",))
    path, page = tmp_path / "results.json", tmp_path / "page.md"
    page.write_text("<!-- results --><!-- end of results -->")
    assert main(["--quick", "halves", "in-half", "--json", str(path), "--docs", str(page)]) == 0
    text, reason = page.read_text(encoding="utf-8"), "this CPU has no bfloat16 instructions"
    assert f"in-half: skipped: {reason}" in text and f"oneDNN bfloat16 is absent: {reason}" in text
    assert results.verdict(by_name(path)["halves"])


def test_each_row_has_the_roofline_of_its_own_dtype(monkeypatch, capsys):
    rates = {torch.float16: 1e11, torch.bfloat16: 2e11}
    monkeypatch.setattr(machine, "require_bfloat16", lambda: None)
    monkeypatch.setattr(machine, "roofline", lambda _, x, *__: machine.Roofline(rates[x], 1e10))
    assert main(["--quick", "gru-infer", "in-half"]) == 0
    assert "100 GFLOP/s for float16, 200 GFLOP/s for bfloat16" in capsys.readouterr().out


def test_a_peer_in_bfloat16_is_shown_with_its_error_and_leaves_the_ratio(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "require_bfloat16", lambda: None)
    path = tmp_path / "results.json"
    assert main(["--quick", "halves", "--json", str(path)]) == 0
    found = by_name(path)["halves"]
    ours, _, theirs = found["contenders"].values()
    assert (found["peer"], found["in_bfloat16"]) == ("eager", "oneDNN bfloat16")
    assert 4 * ours["error"] < theirs["error"] and f"{theirs['error']:.0e}"[0] + "e-3)" in line(
        found
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_openvino_runs_the_same_layer(kind):
    if not importlib.util.find_spec("openvino"):
        pytest.skip("only the benchmarks extra has OpenVINO")
    workload = workloads.sequence(kind, 5, 3, 8, "cpu")
    found = openvino(workload.model.inner, torch.float32)(*workload.inputs)
    assert disagreement([found], [workload.model(*workload.inputs).detach()]) < 1e-5


def test_a_later_result_replaces_one_from_the_same_machine(tmp_path):
    path = tmp_path / "results.json"
    for name, ratio in (("one", 1), ("other", 2), ("one", 3)):
        results.save(path, [{"name": "row", "device": "cpu", "machine": name, "ratio": ratio}])
    assert {x["machine"]: x["ratio"] for x in results.load(path)} == {"one": 3, "other": 2}


def test_contenders_take_turns_and_every_call_is_prepared():
    calls = []
    steps = {name: functools.partial(calls.append, name) for name in "ab"}
    timing.interleave(steps, lambda: calls.append("."), "cpu", timing.QUICK)
    assert "".join(calls) == ".a.b.b.a"


def test_a_turn_waits_for_near_cores_and_is_repeated_if_they_part(monkeypatch):
    calls, readings = [], iter([200, 50, 200, 50, 50, 50, 50])
    monkeypatch.setattr(placement, "latency", lambda: calls.append(x := next(readings)) or x)
    effort = timing.QUICK._replace(max_latency=100)
    timing.interleave({"a": lambda: calls.append("a")}, lambda: None, "cpu", effort)
    assert calls == [200, 50, "a", 200, 50, "a", 50, 50, "a", 50]


def test_a_latency_that_no_cores_reach_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(placement, "_PATIENCE_SECONDS", 0)
    with pytest.raises(SystemExit):
        main(["--quick", "gru-infer", "--max-latency", "0.01"])
    assert "stayed over 0.01 ns apart" in capsys.readouterr().err


def test_disagreement_sees_one_wrong_tensor_and_nan():
    expected = [torch.full((1000,), 10.0), torch.ones(3)]
    assert disagreement([expected[0], expected[1] * 1.5], expected) == pytest.approx(0.5)
    assert not disagreement([expected[0], expected[1] * torch.nan], expected) <= 1


@pytest.mark.parametrize("device", rows.ROWS)
def test_rows_have_their_own_names_and_known_peers(device):
    table = rows.ROWS[device]
    assert len({row.name for row in table}) == len(table)
    races = [row for row in table if isinstance(row, Race)]
    assert {peer for row in races for peer in row.peers + row.in_bfloat16} <= set(contenders.PEERS)


def test_an_unknown_row_names_the_valid_ones(capsys):
    with pytest.raises(SystemExit):
        main(["lstn-*"])
    assert "lstm-infer-100x1x256" in capsys.readouterr().err


def test_another_json_file_is_not_overwritten(tmp_path, capsys):
    path = tmp_path / "other.json"
    path.write_text("[1]")
    with pytest.raises(SystemExit):
        main(["--quick", "gru-train", "--json", str(path)])
    assert "holds no results" in capsys.readouterr().err
    assert json.loads(path.read_text()) == [1]
