"""Run each `check_*.py` in a process of its own, because each changes Triton or torch for good."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.marks import slow

HERE = Path(__file__).parent


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this check needs {what}")


def run_checks(file, *options, setup="pass", **environment):
    program = f"{setup}; import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    process = subprocess.run(
        [
            sys.executable,
            "-c",
            program,
            HERE / file,
            "-qrs",
            "--show-capture=no",
            "-p",
            "no:cacheprovider",
            *options,
        ],
        cwd=HERE.parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0", **environment},
        capture_output=True,
        text=True,
    )
    if process.returncode or "SKIPPED" in process.stdout:
        pytest.fail(process.stdout + process.stderr, pytrace=False)


@pytest.fixture
def triton():
    require(importlib.util.find_spec("triton"), "Triton")


def quick_and_slow(quick):
    """Runs the checks that match this expression, and under `-m slow` all others."""
    return pytest.mark.parametrize("matching", [quick, slow(f"not ({quick})")], ids=["few", "rest"])


@quick_and_slow("not (test_any_ or every_option or packed_bidirectional)")
def test_kernels_match_float64_in_the_interpreter(triton, matching):
    files = "check_interpreted.py", HERE / "check_generated.py"
    run_checks(*files, "-k", matching, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def test_kernels_compile_to_good_code(triton):
    run_checks("check_compiled.py")


@pytest.mark.slow
def test_kernels_compile_to_good_code_on_every_architecture(triton):
    run_checks("check_compiled.py", "-m", "slow")


def build_fake_cuda(library):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    require(compiler and sys.platform == "linux", "a C++ compiler on Linux")
    root = Path(torch.__file__).parent
    flags = f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"
    source = HERE / "fake_cuda.cpp"
    subprocess.run(
        [compiler, "-std=c++20", "-shared", "-fPIC", source, *flags, "-o", library], check=True
    )


@quick_and_slow("at_any_length and lstm or one_cudnn_call or three_launches and RNNCell")
def test_models_trace_and_launch_little_with_fake_cuda_tensors(tmp_path, triton, matching):
    setup = "pass"
    if not torch.cuda.is_available():
        build_fake_cuda(library := str(tmp_path / "fake_cuda.so"))
        setup = (
            f"import ctypes; c = ctypes.CDLL({library!r}); import torch; c.install_idle_device()"
        )
    others = HERE / "check_launches.py", HERE / "check_cuda_graphs.py"
    run_checks("check_traced.py", *others, "-k", matching, setup=setup)
