"""Show what is installed, and check each kernel against its reference on each device."""

import argparse
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Sequence

import torch
from tabulate import tabulate
from tqdm import tqdm

from fxcast.diagnose.selfcheck import TOLERANCES, Outcome, checks_for, run_checks, workers_for
from fxcast.kernels import cpu
from fxcast.policy.names import of_dtype
from fxcast.torch_internals import exporting, patches


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _environment(gpus: Sequence[torch.device]) -> str:
    half = [
        of_dtype(dtype)
        for dtype in (torch.float16, torch.bfloat16)
        if cpu.has_half_arithmetic(dtype)
    ]
    rows = [
        ("fxcast", _version("fxcast")),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        ("Triton", _version("triton")),
        ("onnxscript", _version("onnxscript")),
        ("CPU", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"),
        ("CPU half arithmetic", ", ".join(half) or "none"),
        ("CPU kernels", cpu.summary()),
    ]
    if not gpus:
        rows.append(("CUDA", "no device"))
    else:
        rows.append(("CUDA", f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"))
    for gpu in gpus:
        major, minor = torch.cuda.get_device_capability(gpu)
        rows.append((str(gpu), f"{torch.cuda.get_device_name(gpu)}, sm_{major}{minor}"))
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def _checked_patches() -> list[patches.Patch]:
    importlib.import_module("fxcast.backend")
    importlib.import_module("fxcast.torch_internals.isolation")
    if importlib.util.find_spec("onnxscript"):  # Without it torch has no exporter to patch.
        importlib.import_module(exporting.ONNX_EXPORTER)
    for patch in patches.known.values():
        patch.check()
    return sorted(patches.known.values(), key=lambda patch: patch.name.lower())


def _verdict(outcomes: Sequence[Outcome]) -> str:
    if wrong := [of_dtype(outcome.dtype) for outcome in outcomes if not outcome.matches]:
        return f"MISMATCH in {', '.join(wrong)}"
    return "fallback" if any(outcome.causes for outcome in outcomes) else "ok"


def _table(outcomes: Sequence[Outcome]) -> str:
    by_kernel: dict[tuple[str, str, str], list[Outcome]] = {}
    for outcome in outcomes:
        by_kernel.setdefault((outcome.device, outcome.op, outcome.kernel), []).append(outcome)
    rows = []
    for key, group in by_kernel.items():
        errors = {x.dtype: f"{x.forward_error:.0e} / {x.backward_error:.0e}" for x in group}
        rows.append([*key, *(errors.get(dtype, "") for dtype in TOLERANCES), _verdict(group)])
    return tabulate(rows, ["device", "op", "kernel", *map(of_dtype, TOLERANCES), "result"])


def _check(device: torch.device) -> list[Outcome]:
    checks = list(checks_for(device))
    outcomes = run_checks(checks, workers_for(device))
    return list(tqdm(outcomes, str(device), len(checks), leave=False, disable=None))


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a result is wrong, or with `--strict` anything fell back."""
    parser = argparse.ArgumentParser(prog="python -m fxcast", description=__doc__)
    parser.add_argument("--strict", action="store_true", help="count a fallback as a failure")
    is_strict = parser.parse_args(arguments).strict
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    print(_environment(gpus), end="\n\n", flush=True)
    patched = _checked_patches()
    print(tabulate([(x.name, x.state) for x in patched], ["patch", "state"]), end="\n\n")
    outcomes = [outcome for device in (torch.device("cpu"), *gpus) for outcome in _check(device)]
    print("Error against float64, forward / backward, relative to the largest value:\n")
    print(_table(outcomes), end="\n\n")
    causes = ((outcome.device, cause) for outcome in outcomes for cause in outcome.causes)
    for device, cause in dict.fromkeys(causes):
        print(f"A kernel on {device} fell back: {cause}")
    wrong = sum(not outcome.matches for outcome in outcomes)
    fallbacks = sum(bool(outcome.causes) for outcome in outcomes)
    print(f"{len(outcomes)} checks: {wrong} mismatched, {fallbacks} ran on the fallback.")
    stepped_aside = any(patch.obstacle for patch in patched)
    return 1 if wrong or (is_strict and (fallbacks or stepped_aside)) else 0


if __name__ == "__main__":
    sys.exit(main())
