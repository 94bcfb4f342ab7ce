"""The stages, most valuable first."""

import shutil
import sys

from tests.gpu.runner import Stage

SECONDS_UNTIMED, SECONDS = 200, 470

_TESTS = "tests/kernels/cuda"
_NOT_TRITON = "not on_chip and not per_step"
_TRITON = "on_chip or per_step"
_SANITIZED = f"(packed_bidirectional or projection or stack_matches) and ({_TRITON}) or at_once"

_TIMINGS = {
    "recurrent": (170, ["lstm-*", "gru-*", "packed-*", "scan-*", "stack*", "dropout-*"]),
    "steps": (90, ["decoder-*", "cells-*"]),
    "loops": (50, ["loop-*", "mingru-*"]),
    "models": (140, ["minilm-*", "distilgpt2-*", "resnet50-*"]),
    "routes": (50, ["on_chip-*", "per_step-*", "tuned-*"]),
}
# Each in a process of its own, because one slow compilation after another would not fit.
_WARM_UPS = [
    *(["resnet50-*"], ["minilm-*"], ["distilgpt2-*", "decoder-*"], ["cells-*", "packed-*"]),
    _TIMINGS["loops"][1],
    *(["lstm-*", "stack*", "dropout-*"], ["gru-*", "scan-*", *_TIMINGS["routes"][1]]),
]


def _tests(name, log, *files, matching="", workers=0, under=(), environment=()):
    command = [*under, sys.executable, "-m", "pytest", "-p", "tests.gpu.at_once"]
    command += ["-p", "no:cacheprovider", "-v", "--tb=short", "--disable-warnings", "-m", ""]
    command += ["-k", matching, "-n", str(workers), *(f"{_TESTS}/{file}" for file in files)]
    one_core = ("OMP_NUM_THREADS", "1"), ("TORCHINDUCTOR_COMPILE_THREADS", "1")
    return Stage(name, log, command, SECONDS_UNTIMED, (*one_core, *environment))


def stages(folder, is_rehearsal):
    """A rehearsal has the interpreter's check of every address in the place of the sanitizer."""
    many = 0 if is_rehearsal else 3
    kernels = "comparisons.py" if is_rehearsal else "test_on_a_gpu.py"
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    sanitizer = [tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    runner = ["tests.gpu.small_benchmarks"] if is_rehearsal else ["benchmarks", "--device", "cuda"]
    benchmarks = [sys.executable, "-m", *runner]
    programs = "check_programs.py"
    return [
        _tests("cudnn", "cudnn.log", kernels, matching=f"cudnn and {_NOT_TRITON}"),
        _tests(
            "cudnn models", "cudnn.log", "test_models.py", "test_flat.py", f"{programs}::TestCudnn"
        ),
        _tests("cells and sru", "cells.log", f"{programs}::TestCellsAndSru", workers=many),
        _tests(
            "kernels", "cells.log", kernels, matching=f"not cudnn and {_NOT_TRITON}", workers=many
        ),
        _tests("faults", "faults.log", f"{programs}::TestFaults", "test_tuning.py", workers=many),
        _tests("gradient scale", "faults.log", "check_gradients.py", workers=many),
        _tests("scans", "faults.log", "check_loops.py", workers=many),
        _tests("freeze", "faults.log", "check_frozen.py", workers=many),
        _tests("generated scans", "triton.log", "check_generated.py", workers=many),
        _tests("export", "faults.log", "check_exported.py", workers=many),
        _tests("enable", "faults.log", programs, matching="enabled_model"),
        _tests("language model", "language_model.log", programs, matching="language_model"),
        _tests("self-check", "triton.log", programs, matching="self_check"),
        *(
            Stage(
                f"compile {rows[0]}",
                "timings.log",
                [*benchmarks, "--warm-up", *rows],
                SECONDS_UNTIMED,
            )
            for rows in _WARM_UPS[-1 if is_rehearsal else 0 :]
        ),
        *(
            Stage(
                f"time {name}",
                "timings.log",
                [*benchmarks, "--json", str(folder / "benchmarks.json"), *rows],
                seconds,
                is_timed=True,
            )
            for name, (seconds, rows) in _TIMINGS.items()
        ),
        _tests("forced routes", "triton.log", kernels, matching=_TRITON, workers=many),
        _tests(
            "sanitizer",
            "triton.log",
            "comparisons.py",
            matching=_SANITIZED,
            under=() if is_rehearsal else sanitizer,
            # Or a stray address would land in the allocator's pool, and be allowed.
            environment=[("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")],
        ),
    ]
