"""What fxcast costs in compile time, per call and in memory. Less is better."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fxcast
from benchmarks import workloads
from benchmarks.timing import Effort, seconds
from fxcast import backend
from fxcast.runtime import cache

Figure = tuple[float, str]
"""A value, and the measurements behind it."""


@dataclass(frozen=True)
class Cost:
    name: str
    figure: Callable[[Effort], Figure]
    unit: str
    limit: float

    def measure(self, device: str, effort: Effort) -> dict[str, Any]:
        value, detail = self.figure(effort)
        return {"value": value, "unit": self.unit, "limit": self.limit, "detail": detail}


def _compiled(model: nn.Module, effort: Effort) -> Callable[..., Tensor]:
    return torch.compile(model, backend="fxcast", options={"compiler": effort.compiler})


class _Block(nn.Module):
    NODES = 10

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, input: Tensor) -> Tensor:
        hidden = self.linear(self.norm(input))
        return input + hidden.relu() * hidden.softmax(-1)


@functools.cache
def _pass_seconds(nodes: int) -> float:
    """Of the whole backend on a graph from Dynamo, short of the compiler that follows it.

    A mean over as many nodes at every size: a median would leave out the garbage collector's full
    sweeps at one size, where they are rare, and keep them at the other.
    """
    samples: list[float] = []
    options = {"compiler": lambda module, inputs: module}

    def timed(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        run = functools.partial(backend.fxcast, graph, inputs, options=options)
        samples.extend(seconds(run) for _ in range(60_000 // nodes))
        return graph

    model = nn.Sequential(*(_Block() for _ in range(nodes // _Block.NODES)))
    torch.compile(model, backend=timed, fullgraph=True)(torch.randn(4, 16))
    return statistics.mean(samples)


def pass_time(effort: Effort) -> Figure:
    return _pass_seconds(2_000), "2,000 nodes"


def pass_growth(effort: Effort) -> Figure:
    small, large = _pass_seconds(2_000), _pass_seconds(20_000)
    return large / small, f"{large:.2f} s on 20,000 nodes, {small:.2f} s on 2,000"


def print_first_call(kind: str, steps: int, backend_name: str, compiler: str) -> None:
    build = workloads.cells if kind == "cells" else functools.partial(workloads.sequence, kind)
    workload = build(steps, 16, 512, "cpu")
    options: Any = {"compiler": compiler} if backend_name == "fxcast" else None
    model = torch.compile(workload.model, backend=backend_name, options=options)
    with torch.no_grad():
        cold, warm = (seconds(lambda: model(*workload.inputs)) for _ in range(2))
    print(cold - warm)


def in_new_process(function: Callable[..., None], *arguments: object) -> float:
    """The last number that `function` prints, with every cache on disk empty."""
    name = function.__name__
    code = f"from {function.__module__} import {name}; {name}{arguments}"
    with tempfile.TemporaryDirectory() as empty:
        # Inductor keeps precompiled headers under TMPDIR, wherever its other caches are.
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
        output = subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **caches, "OMP_NUM_THREADS": str(torch.get_num_threads())},
        )
    return float(output.split()[-1])


def _cold_seconds(kind: str, steps: int, backend_name: str, effort: Effort) -> float:
    return in_new_process(print_first_call, kind, steps, backend_name, effort.compiler)


def cell_loop_compile(effort: Effort) -> Figure:
    ours, theirs = (_cold_seconds("cells", 50, x, effort) for x in ("fxcast", effort.compiler))
    return ours / theirs, f"fxcast {ours:.1f} s, Inductor {theirs:.1f} s"


def long_sequence_compile(effort: Effort) -> Figure:
    long, short = (_cold_seconds("gru", steps, "fxcast", effort) for steps in (1000, 10))
    return long / short, f"{long:.1f} s at 1,000 steps, {short:.1f} s at 10"


def cache_hit(effort: Effort) -> Figure:
    weights = [nn.Parameter(torch.randn(256, 256)) for _ in range(100)]
    fetch = functools.partial(cache.half_copies, weights, torch.float16, "auto")
    with torch.no_grad():
        median = statistics.median(seconds(fetch) for _ in range(100 * effort.rounds))
    return 1e6 * median / len(weights), f"{len(weights)} weights a call"


def enable_overhead(effort: Effort) -> Figure:
    def build() -> nn.Module:
        layers = (layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.ReLU()))
        return nn.Sequential(*layers).requires_grad_(False)

    models = fxcast.enable(build(), compiler=effort.compiler), _compiled(build(), effort)
    calls = [functools.partial(model, torch.randn(1, 16)) for model in models]
    rounds = [list(map(seconds, calls)) for _ in range(1000 * effort.rounds)]
    enabled, compiled = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
    return enabled - compiled, f"enabled {enabled:.0f} us, compiled {compiled:.0f} us"


class _Reuse(nn.Module):
    def __init__(self, uses: int) -> None:
        super().__init__()
        self.uses, self.linear = uses, nn.Linear(512, 512, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        for _ in range(self.uses):
            hidden = self.linear(hidden).tanh()
        return hidden


def _peak_weights(uses: int, effort: Effort) -> float:
    """The most memory that a forward and backward hold, in multiples of the weight's size."""
    model, input = _Reuse(uses), torch.randn(1, 512)
    compiled = _compiled(model, effort)
    compiled(input).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(input).sum().backward()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) / model.linear.weight.nbytes


def backward_memory(effort: Effort) -> Figure:
    few, many = _peak_weights(24, effort), _peak_weights(240, effort)
    return (many - few) / (240 - 24), f"a peak of {few:.1f} weights at 24 uses, {many:.1f} at 240"


def half_copies(effort: Effort) -> Figure:
    model, input = nn.Linear(256, 256), torch.randn(2, 256, requires_grad=True)
    compiled, copies = _compiled(model, effort), set()
    compiled(input).sum().backward()

    def note(saved: Tensor) -> Tensor:
        if saved.dtype == torch.float16 and saved.numel() >= model.weight.numel():
            copies.add(saved.untyped_storage().data_ptr())
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        losses = [compiled(input).sum() for _ in range(100)]
    torch.stack(losses).sum().backward()
    if not copies:
        raise RuntimeError("no half copy was saved for backward, so the layer ran in float32")
    return len(copies), "100 calls before one backward"
