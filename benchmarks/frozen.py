"""What `fxcast.freeze` saves in memory, and what it does to the speed of decoding.

    python -m benchmarks.frozen memory distilgpt2 flan-t5-small
    python -m benchmarks.frozen speed

Needs Linux and `transformers`, and downloads the models.
"""

import argparse
import copy
import ctypes
import functools
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fxcast
from benchmarks.timing import FULL, interleave
from fxcast.runtime import cache

_MODELS = {
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "flan-t5-small": (transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small"),
}
_WAYS = ("float32", "model.half()", "compiled", "frozen", "frozen and compiled")
_PROMPT, _ANSWER = "Summarize: the cat sat on the mat.", "A cat sat."


def _load(name: str) -> tuple[nn.Module, dict[str, Any]]:
    kind, path = _MODELS[name]
    model = kind.from_pretrained(path, dtype=torch.float32).eval()
    answer = {"text_target": _ANSWER} if model.config.is_encoder_decoder else {}
    batch = transformers.AutoTokenizer.from_pretrained(path)(_PROMPT, **answer, return_tensors="pt")
    return model, {**batch, "use_cache": False}


def _resident_bytes() -> int:
    """Without what the allocator has kept of freed blocks."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@torch.no_grad()
def print_memory(name: str, way: str, policy: str) -> None:
    """After one call. The eager compiler leaves Inductor's own memory out of it."""
    model, batch = _load(name)
    expected = model(**batch).logits
    if way == "model.half()":
        model.half()
    if "frozen" in way:
        fxcast.freeze(model, batch, policy=policy)
    options = {"compiler": "eager", "policy": policy}
    run = torch.compile(model, backend="fxcast", options=options) if "compiled" in way else model
    error = (run(**batch).logits - expected).norm() / expected.norm()
    weights = sum(getattr(x, "rounded", x).nbytes for x in model.parameters())
    weights += cache.statistics().bytes
    sizes = f"{weights / 1e6:.0f} MB | {_resident_bytes() / 1e6:.0f} MB"
    print(f"| {name} | {way} | {sizes} | {error:.1e} |")


def memory(names: list[str]) -> None:
    print("| Model | Run as | Weights | Process | Error of the logits |\n|---|---|---|---|---|")
    for name in names:
        model, batch = _load(name)
        policy = fxcast.calibrate(model, [batch]) if name == "flan-t5-small" else fxcast.Policy()
        with tempfile.TemporaryDirectory() as folder:
            policy.save(path := f"{folder}/policy.json")
            for way in _WAYS:
                sys.stdout.flush()
                code = f"from benchmarks.frozen import print_memory; print_memory{name, way, path}"
                subprocess.run([sys.executable, "-c", code], check=True)


def _decode(model: nn.Module, tokens: Tensor, steps: int) -> None:
    past = None
    for _ in range(steps):
        output = model(tokens, past_key_values=past, use_cache=True)
        tokens, past = output.logits[:, -1:].argmax(-1), output.past_key_values


@torch.no_grad()
def decoders(compiler: str) -> dict[str, dict[str, Callable[[], object]]]:
    """By workload, a warm call with the weight cache and one with frozen weights."""
    language_model, batch = _load("distilgpt2")
    state = torch.randn(1, 256), torch.randn(1, 256)
    workloads = {
        "distilgpt2, 16 tokens": (language_model, batch, _decode, (batch["input_ids"], 16)),
        "LSTMCell(256, 256), one step": (
            nn.LSTMCell(256, 256),
            args := (torch.randn(1, 256), state),
            lambda model, *args: model(*args),
            args,
        ),
    }
    found: dict[str, dict[str, Callable[[], object]]] = {}
    for name, (model, example, run, arguments) in workloads.items():
        models = {"cached": model, "frozen": fxcast.freeze(copy.deepcopy(model), example)}
        for way, each in models.items():
            compiled = torch.compile(each, backend="fxcast", options={"compiler": compiler})
            found.setdefault(name, {})[way] = call = functools.partial(run, compiled, *arguments)
            call(), call()
    return found


@torch.no_grad()
def speed(workloads: dict[str, dict[str, Callable[[], object]]]) -> None:
    print("| Workload | With the cache | Frozen | Ratio |\n|---|---|---|---|")
    for name, calls in workloads.items():
        cached, frozen = (x.median for x in interleave(calls, lambda: None, "cpu", FULL).values())
        print(f"| {name} | {1e3 * cached:.4g} ms | {1e3 * frozen:.4g} ms | {frozen / cached:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["memory", "speed"])
    parser.add_argument("models", nargs="*", default=list(_MODELS), help="for memory")
    parser.add_argument("--compiler", default="inductor", help="for speed")
    args = parser.parse_args()
    if args.figure == "memory":
        memory(args.models)
    else:
        speed(decoders(args.compiler))


if __name__ == "__main__":
    main()
