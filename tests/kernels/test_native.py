import multiprocessing
import os
import subprocess
import sys
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fxcast.kernels import cpu
from fxcast.kernels.cpu import native
from fxcast.kernels.reference import linear as reference
from fxcast.ops import dispatch
from fxcast.ops.linear import matmul
from fxcast.ops.sru_scan import sru_scan
from tests.kernels.native_support import assert_accurate, kernel_threads
from tests.kernels.test_rnn import run_fxcast
from tests.kernels.test_sru import plain_scan
from tests.marks import slow

ROOT = Path(__file__).parents[2]


def run_python(*args, **environment):
    done = subprocess.run(
        [sys.executable, *args],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def all_kernels():
    """A function that runs each kernel on enough work to be shared between threads."""
    module, scan = nn.LSTM(64, 128).requires_grad_(False), plain_scan(20, 4, 64)
    input, weight = torch.randn(20, 3, 64), torch.randn(64, 200).half()
    return lambda *_: [
        matmul(input, weight, None, torch.float32),
        run_fxcast(module, input, None, [])[0],
        sru_scan(*scan, False, False)[0],
    ]


def runnable_builds():
    """Fastest first."""
    level = torch.backends.cpu.get_cpu_capability().lower()
    builds = ["avx512", "avx2", "portable"]
    has_pairs = level == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16")
    return ["avx512_bf16"] * bool(has_pairs) + builds[
        builds.index(level) if level in builds else -1 :
    ]


def default_build():
    is_amd = torch.cpu.get_capabilities()["cpu_name"].startswith("AMD")
    return next(name for name in runnable_builds() if is_amd or name != "avx512_bf16")


def test_native_library_is_loaded():
    build = os.environ.get("FXCAST_CPU") or default_build()
    assert cpu.summary().startswith(f"C++ {build}, threads"), cpu.summary()
    for op in dispatch.DEVICES:
        assert dispatch.describe(op, "cpu", torch.float16).startswith(f"C++ {build}")


@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP runtime differs elsewhere")
def test_kernels_share_torch_threads():
    with kernel_threads(3):
        assert cpu.summary().endswith("threads: 3 (OpenMP)")


NUMERIC = "float64 or nan_and or exactly or rounded_as or accuracy or empty or is_loaded"
NUMERIC_TESTS = (
    "-qx",
    "-pno:cacheprovider",
    "-k",
    NUMERIC,
    "tests/formats",
    "tests/kernels/test_sru.py",
)


OTHER_BUILDS = [name for name in runnable_builds() if name != default_build()]


@pytest.mark.parametrize("build", [*OTHER_BUILDS[:1], *map(slow, OTHER_BUILDS[1:])])
def test_other_builds_pass_the_numeric_tests(build):
    others = [f"tests/kernels/test_{name}.py" for name in ("linear", "rnn", "native")]
    run_python("-m", "pytest", *NUMERIC_TESTS, *others, FXCAST_CPU=build)


@pytest.mark.slow
@pytest.mark.skipif("avx512" in runnable_builds(), reason="this CPU runs the real thing")
def test_sixteen_lanes_pass_the_numeric_tests_without_avx512(tmp_path):
    source, headers = ROOT / "fxcast/kernels/cpu/csrc/portable.cpp", sysconfig.get_path("include")
    flags = ["-std=c++17", "-DFXCAST_LANES=16", "-shared", "-fPIC", f"-I{headers}", "-Wno-psabi"]
    flags += ["-Og", "-fvisibility=hidden", "-Dalways_inline=", "-Dflatten="]  # To build quickly.
    subprocess.run(["c++", *flags, source, "-o", tmp_path / "_portable.so"], check=True)
    script = """
        import sys, pytest
        from fxcast.kernels import cpu

        cpu.__path__.insert(0, sys.argv[1])
        assert cpu.native.library().__file__.startswith(sys.argv[1])
        sys.exit(pytest.main(sys.argv[2:]))
    """
    run_python("-c", textwrap.dedent(script), tmp_path, *NUMERIC_TESTS, FXCAST_CPU="portable")


@pytest.mark.parametrize(
    ("cpu_name", "missing", "forced", "expected"),
    [
        ("AMD EPYC", "", None, "avx512_bf16"),
        ("AMD EPYC", "avx512_bf16", None, "avx512"),
        ("AMD EPYC", "avx512_bw", None, "avx2"),
        ("AMD EPYC", "", "avx512", "avx512"),
        ("Intel Xeon", "", None, "avx512"),
        ("Intel Xeon", "", "avx512_bf16", "avx512_bf16"),
    ],
)
def test_the_build_follows_the_cpu(monkeypatch, cpu_name, missing, forced, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name})
    monkeypatch.setattr(native, "_has", missing.__ne__)
    monkeypatch.setattr(native, "_forced_build", lambda: forced)
    monkeypatch.setattr(native, "importlib", mock.Mock())
    assert native._load.__wrapped__()[1] == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torch's OpenMP runtime differs elsewhere")
def test_kernels_use_a_preloaded_openmp_runtime_as_torch_does(tmp_path):
    source, runtime = tmp_path / "runtime.c", tmp_path / "runtime.so"
    source.write_text(
        """
        int regions;
        void GOMP_parallel(void (*body)(void*), void* data) { ++regions, body(data); }
        int omp_get_thread_num(void) { return 0; }
        int omp_get_num_threads(void) { return 1; }
        """
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", runtime], check=True)
    script = """
        import ctypes, torch
        from fxcast.kernels.cpu import native

        torch.set_num_threads(2)
        regions, matrix = ctypes.c_int.in_dll(ctypes.CDLL(None), "regions"), torch.ones(99, 99)
        before = regions.value
        native.library().matmul(matrix, matrix, None, torch.empty(99, 99))
        assert regions.value == before + 1
    """
    run_python("-c", textwrap.dedent(script), LD_PRELOAD=str(runtime))


@pytest.mark.falls_back
def test_missing_library_warns_once_and_falls_back_to_the_reference():
    script = """
        import sys, warnings

        for build in ("avx512_bf16", "avx512", "avx2", "portable"):
            sys.modules[f"fxcast.kernels.cpu._{build}"] = None
        import torch
        from fxcast.kernels import cpu
        from fxcast.ops import dispatch, fallback
        from tests.kernels import test_native, test_rnn

        assert dispatch.describe("rnn", "cpu", torch.float16) == "reference"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module, input = torch.nn.GRU(3, 4), torch.randn(5, 2, 3)
            test_rnn.check_against_float64(module, input, None, [], torch.float16)
            test_native.all_kernels()()
        [warning] = caught
        assert "reinstall fxcast" in cpu.summary() and cpu.summary() in str(warning.message)
        assert {calls.op for calls, _ in fallback.failures} == {"linear", "rnn", "sru"}
    """
    run_python("-c", textwrap.dedent(script))


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_kernels_can_be_called_from_several_python_threads(threads):
    workloads = [all_kernels() for _ in range(3)] * 4
    expected = [run() for run in workloads]
    with kernel_threads(threads), ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(lambda run: run(), workloads)), expected)


needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="this platform cannot fork"
)


@needs_fork
def test_kernels_run_in_forked_data_loader_workers():
    run = all_kernels()
    with kernel_threads(2):
        expected = run()
        loader = DataLoader(
            range(2), num_workers=1, collate_fn=run, multiprocessing_context="fork", timeout=60
        )
        torch.testing.assert_close(list(loader), [expected] * 2)


@needs_fork
def test_forked_child_starts_threads_of_its_own():
    module, input = nn.GRU(64, 128).requires_grad_(False), torch.randn(200, 1, 64)
    with kernel_threads(3):
        expected = run_fxcast(module, input, None, [])[0].numpy()

        def check():
            assert cpu.summary().endswith("threads: 3 (started per call)")
            assert abs(run_fxcast(module, input, None, [])[0].numpy() - expected).max() < 1e-6

        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("features", "forced", "onednn", "expected"),
    [
        ((), None, True, (False, False)),
        (("avx512_f", "avx512_bw"), None, True, (False, False)),
        (("avx512_bf16",), None, True, (False, True)),
        (("amx_bf16", "avx512_fp16"), None, True, (True, True)),
        (("fp16_arith",), None, True, (True, False)),
        (("amx_bf16", "avx512_fp16"), "portable", True, (False, False)),
        (("amx_bf16", "avx512_fp16"), None, False, (False, False)),
    ],
)
def test_half_arithmetic_needs_both_the_instructions_and_torch_kernels(
    monkeypatch, features, forced, onednn, expected
):
    monkeypatch.setattr(native, "_has", features.__contains__)
    monkeypatch.setattr(native, "_forced_build", lambda: forced)
    monkeypatch.setattr("fxcast.torch_internals.aten.onednn_supports", lambda dtype: onednn)
    uncached = cpu.has_half_arithmetic.__wrapped__
    assert (uncached(torch.float16), uncached(torch.bfloat16)) == expected


@pytest.mark.parametrize(("rows", "uses_blas"), [(255, False), (256, True)])
def test_only_large_products_go_to_a_faster_blas(monkeypatch, rows, uses_blas):
    monkeypatch.setattr(native, "is_outrun_by_blas", lambda: True)
    monkeypatch.setattr(native, "is_avx512", lambda: False)
    left, right = torch.randn(rows, 256).bfloat16(), torch.randn(256, 256).half()
    with mock.patch.object(reference, "matmul", wraps=reference.matmul) as blas:
        assert_accurate(matmul(left, right, None, torch.half), left.double() @ right.double())
    assert blas.called == uses_blas
    assert "BLAS" in dispatch.describe("linear", "cpu", torch.half)


@pytest.mark.parametrize(
    ("cpu_name", "has_avx512", "build", "expected"),
    [
        ("Intel Xeon", True, "avx512", True),
        ("Intel Xeon", False, "avx2", False),
        ("AMD EPYC", True, "avx512", False),
        ("AMD EPYC", True, "avx512_bf16", False),
        ("AMD EPYC", True, "avx2", True),
        ("AMD EPYC", False, "portable", True),
    ],
)
def test_blas_is_preferred_where_it_is_better_tuned(
    monkeypatch, cpu_name, has_avx512, build, expected
):
    capabilities = {"cpu_name": cpu_name, "avx512_f": has_avx512}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(native, "_forced_build", lambda: None)
    monkeypatch.setattr(native, "_load", lambda: (object(), build))
    assert native.is_outrun_by_blas.__wrapped__() == expected


def test_unknown_build_is_ignored_with_a_warning(monkeypatch):
    monkeypatch.setenv("FXCAST_CPU", "portible")
    with pytest.warns(UserWarning, match="Did you mean 'portable'"):
        assert native._forced_build.__wrapped__() is None
