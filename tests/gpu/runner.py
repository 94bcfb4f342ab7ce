"""Run stages in processes of their own, and write down each result as it comes."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_LINES_IN_SUMMARY = 15


class Stage(NamedTuple):
    name: str
    log: str
    """Stages may share a log, in which each line starts with the name of its stage."""
    command: list[str]
    seconds: float
    environment: tuple[tuple[str, str], ...] = ()
    is_timed: bool = False


class Run:
    def __init__(self, folder, stages, facts, environment):
        self._folder, self._stages, self._environment = folder, stages, environment
        self._facts, self._lock, self._start = facts, threading.Lock(), time.monotonic()
        self._processes = set()
        self._results = {stage.name: {"status": "not run"} for stage in stages}

    def go(self, workers, seconds_untimed, seconds):
        """Untimed stages side by side, then each timed one alone. Returns whether all passed."""
        self._note()
        untimed = [stage for stage in self._stages if not stage.is_timed]
        pool = ThreadPoolExecutor(workers)
        try:
            list(pool.map(lambda stage: self._run(stage, seconds_untimed), untimed))
            for stage in self._stages:
                if stage.is_timed:
                    self._run(stage, seconds)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in self._processes.copy():
                _kill(process)
        return self._has_passed()

    def _has_passed(self):
        return all(result["status"] == "passed" for result in self._results.values())

    def _note(self, stage=None, **result):
        with self._lock:
            if stage:
                self._results[stage.name] = {**result, "log": stage.log}
                print(f"{stage.name}: {result['status']}", flush=True)
            seconds = round(time.monotonic() - self._start, 1)
            summary = {"passed": self._has_passed(), "seconds": seconds, **self._facts}
            draft = self._folder / "summary.json.partial"
            draft.write_text(json.dumps({**summary, "stages": self._results}, indent=1) + "\n")
            draft.replace(self._folder / "summary.json")

    def _run(self, stage, deadline):
        start = time.monotonic()
        limit = min(stage.seconds, self._start + deadline - start)
        if limit <= 0:
            return self._note(stage, status="no time left")
        self._note(stage, status="running")
        lines = []
        try:
            status = self._wait_for(stage, limit, lines)
        except OSError as error:
            status, lines = "could not start", [str(error)]
        seconds, shown = (
            round(time.monotonic() - start, 1),
            1 if status == "passed" else _LINES_IN_SUMMARY,
        )
        self._note(stage, status=status, seconds=seconds, last_lines=lines[-shown:])

    def _wait_for(self, stage, limit, lines):
        process = subprocess.Popen(
            stage.command,
            env={**os.environ, **self._environment, **dict(stage.environment)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._processes.add(process)
        reader = threading.Thread(target=self._log, args=(stage, process, lines), daemon=True)
        reader.start()
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            code = None
        _kill(process)
        self._processes.discard(process)
        # A process that is stuck in the driver outlives even this signal.
        reader.join(2)
        if code is None:
            return "timed out"
        return "passed" if code == 0 else "failed" if code > 0 else f"crashed with signal {-code}"

    def _log(self, stage, process, lines):
        with open(self._folder / stage.log, "a", buffering=1, encoding="utf-8") as log:
            for line in process.stdout:
                lines.append(line.rstrip())
                log.write(f"[{stage.name}] {lines[-1]}\n")


def _kill(process):
    """With its children, such as compile workers, which would disturb a later timing."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
