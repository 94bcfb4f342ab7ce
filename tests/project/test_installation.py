"""Install as users do, each time into a folder of its own, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, warnings, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GRUCell(8, 8))
compiled = torch.compile(model, backend="fxcast", options={"compiler": sys.argv[1]})
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for x in torch.randn(2, 4, 8):
        torch.testing.assert_close(compiled(x), model(x), atol=3e-3, rtol=0)
import fxcast
print(fxcast.__file__, fxcast.report().rows[-1].kernel, sep="\\n")
print(sum(warning.category.__name__ == "FxcastWarning" for warning in caught))
"""
NO_COMPILER = {"CC": "/no/compiler", "CXX": "/no/compiler"}


def python(*args, **options):
    return subprocess.run(
        [sys.executable, *map(str, args)], text=True, capture_output=True, **options
    )


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "fxcast", copy / "fxcast", ignore=built)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(requirement, site, environment=()):
    pip = ("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site, requirement)
    python(*pip, env=os.environ | dict(environment), check=True)
    assert (site / "fxcast" / "py.typed").exists()


def run(site, compiler="eager", environment=()):
    settings = {"PYTHONPATH": str(site), "TORCHINDUCTOR_CACHE_DIR": str(site / "cache")}
    return python("-c", PROGRAM, compiler, cwd=site, env=os.environ | settings | dict(environment))


def test_a_wheel_built_from_the_sdist_has_its_native_kernels(checkout, tmp_path):
    compiler = tmp_path / "hasty-c++"  # An optimized build takes minutes.
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -Og -Dalways_inline= -Dflatten=\n')
    compiler.chmod(0o755)
    environment = os.environ | dict.fromkeys(("CC", "CXX"), str(compiler))
    python("-m", "build", "--outdir", tmp_path / "dist", checkout, check=True, env=environment)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install(wheel, site := tmp_path / "site")
    location, kernel, warnings = run(site).stdout.splitlines()
    assert Path(location).is_relative_to(site)
    assert kernel.startswith("fxcast C++") and warnings == "0"
    assert (site / "fxcast/kernels/cpu/csrc/step.h").exists()  # Generated scans include it.


@pytest.mark.falls_back
def test_from_git_without_a_compiler_the_reference_serves_with_one_warning(checkout, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    install(f"git+{checkout.as_uri()}", site := tmp_path / "site", NO_COMPILER)
    assert run(site).stdout.splitlines()[1:] == ["fxcast reference", "1"]
    assert '"compiler": "eager"' in run(site, "inductor", NO_COMPILER).stderr
