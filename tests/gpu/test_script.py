import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import results, rows
from tests.gpu import stages
from tests.gpu.runner import Run, Stage

SCRIPT = Path(__file__).parents[2] / ".ci" / "gpu"
ENVIRONMENT = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}


def script(*arguments, **options):
    options |= {"env": ENVIRONMENT, "capture_output": True, "text": True}
    return subprocess.run([SCRIPT, *arguments], **options)


def stage(name, program, seconds=60, **options):
    return Stage(name, "all.log", [sys.executable, "-uc", program], seconds, **options)


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def test_a_hang_or_a_crash_loses_only_its_own_stage(tmp_path):
    earlier = f"print(open({str(tmp_path / 'summary.json')!r}).read().count('running'))"
    chosen = [
        stage("hangs", "import time; time.sleep(600)", seconds=1),
        stage("alone", earlier, is_timed=True),
        stage("crashes", "import os; print('so far'); os.kill(os.getpid(), 9)"),
        stage("fails", "raise SystemExit('wrong')"),
        Stage("absent", "all.log", ["/no/such/tool"], 60),
        stage("passes", "pass"),
    ]
    assert not Run(tmp_path, chosen, {}, {}).go(3, 60, 120)
    found = summary_in(tmp_path)["stages"]
    assert [x["status"] for x in found.values()] == [
        *("timed out", "passed", "crashed with signal 9", "failed", "could not start", "passed")
    ]
    assert (found["alone"]["last_lines"], found["fails"]["last_lines"]) == (["1"], ["wrong"])
    assert "[crashes] so far\n" in (tmp_path / "all.log").read_text()


def test_the_whole_run_has_a_limit_too(tmp_path):
    chosen = [stage(name, "import time; time.sleep(600)", is_timed=True) for name in "ab"]
    assert not Run(tmp_path, chosen, {}, {}).go(1, 1, 1)
    found = summary_in(tmp_path)["stages"]
    assert [x["status"] for x in found.values()] == ["timed out", "no time left"]


def test_every_cuda_row_is_compiled_once_and_timed_once_within_the_limits(tmp_path):
    chosen, names = stages.stages(tmp_path, False), [row.name for row in rows.ROWS["cuda"]]
    for prefix in ("compile", "time"):
        commands = [x.command for x in chosen if x.name.startswith(prefix)]
        selected = [rows.select(names, [x for x in command if "*" in x]) for command in commands]
        assert sorted(name for group in selected for name in group) == sorted(names)
    assert len({x.log for x in chosen}) + 2 <= 8 and stages.SECONDS < 8 * 60


def test_with_no_gpu_it_fails_at_once_and_says_why(tmp_path):
    process = script("results", cwd=tmp_path)
    assert process.returncode == 2 and not any(tmp_path.iterdir())
    assert "no CUDA device" in process.stderr and "--rehearse" in process.stderr


@pytest.mark.slow
def test_the_rehearsal_passes_every_stage(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "PYTEST_ADDOPTS", "-p tests.gpu.sample")
    process = script("--rehearse", "some results", cwd=tmp_path)
    summary = summary_in(folder := tmp_path / "some results")
    assert {k: x for k, x in summary["stages"].items() if x["status"] != "passed"} == {}
    assert process.returncode == 0 and summary["passed"] and len(list(folder.iterdir())) <= 8
    timed = [x["name"] for x in results.load(folder / "benchmarks.json") if "ratio" in x]
    assert sorted(timed) == sorted(row.name for row in rows.ROWS["cuda"])
    assert "not an empty folder" in script("--rehearse", folder).stderr
