"""Run everything that needs a GPU, in eight minutes, unattended and with no network."""

import argparse
import importlib.metadata
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from tests.gpu import stages
from tests.gpu.runner import Run

ROOT = Path(__file__).parents[2]
# A rehearsal has two cores where a GPU's host has many, and no reason to hurry.
_REHEARSAL_SLACK = 6


def _declare_backend(site):
    """All that the stages need of an installation, which would spend a minute on the C++."""
    (info := site / "fxcast-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fxcast\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\nfxcast = fxcast.backend:fxcast\n"
    )


def _facts(is_rehearsal):
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    if is_rehearsal:
        return {"device": "stand-ins on the CPU", **versions}
    gpu = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return {"device": torch.cuda.get_device_name(), **versions, **gpu}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog=".ci/gpu", description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty or a new folder, for the results")
    parser.add_argument("--rehearse", action="store_true", help="run small, on CPU stand-ins")
    args = parser.parse_args(arguments)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} finds no CUDA device. Run this on a machine with a GPU, "
            "or try the stages on stand-ins with --rehearse"
        )
    folder = args.folder.absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(
            f"{folder} is not an empty folder, so two runs' results would mix. Name another"
        )
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    slack = _REHEARSAL_SLACK if args.rehearse else 1
    chosen = [x._replace(seconds=x.seconds * slack) for x in stages.stages(folder, args.rehearse)]
    with tempfile.TemporaryDirectory() as site:
        _declare_backend(Path(site))
        paths = filter(None, [str(ROOT), site, os.environ.get("PYTHONPATH")])
        environment = {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "TQDM_DISABLE": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1" if args.rehearse else "4",
            "TRITON_INTERPRET": str(int(args.rehearse)),
            **({"CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {}),
        }
        run = Run(folder, chosen, _facts(args.rehearse), environment)
        has_passed = run.go(os.cpu_count(), stages.SECONDS_UNTIMED * slack, stages.SECONDS * slack)
    print(f"{'Passed' if has_passed else 'FAILED'}. See {folder / 'summary.json'}")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
