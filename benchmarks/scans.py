"""What the scan of a handwritten loop costs in compile time, in memory and without a kernel."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks import costs
from benchmarks.costs import Figure
from benchmarks.loops import Forecaster, RunningMaximum, layer_norm_lstm
from benchmarks.timing import Effort, interleave, seconds


def print_first_training_step(steps: int, backend: str, compiler: str) -> None:
    workload = layer_norm_lstm(steps, 16, 256, "cpu")
    options = {"compiler": compiler} if backend == "fxcast" else None
    model = torch.compile(workload.model, backend=backend, options=options)  # type: ignore[arg-type]
    cold, warm = (seconds(lambda: model(*workload.inputs).sum().backward()) for _ in range(2))
    print(cold - warm)


def _cold_seconds(steps: int, backend: str, effort: Effort) -> float:
    return costs.in_new_process(print_first_training_step, steps, backend, effort.compiler)


def compile_time(effort: Effort) -> Figure:
    ours, theirs = (_cold_seconds(16, x, effort) for x in ("fxcast", effort.compiler))
    return ours / theirs, f"fxcast {ours:.1f} s, Inductor {theirs:.1f} s"


def compile_growth(effort: Effort) -> Figure:
    long, short = (_cold_seconds(steps, "fxcast", effort) for steps in (1000, 10))
    return long / short, f"{long:.1f} s at 1,000 steps, {short:.1f} s at 10"


def _saved_megabytes(model: Callable[..., Tensor], input: Tensor) -> float:
    sizes: dict[int, int] = {}

    def note(saved: Tensor) -> Tensor:
        sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        output = model(input)
    output.sum().backward()
    return sum(sizes.values()) / 1e6


def saved_bytes(effort: Effort) -> Figure:
    workload = layer_norm_lstm(100, 16, 256, "cpu")
    compiled = torch.compile(
        workload.model, backend="fxcast", options={"compiler": effort.compiler}
    )
    ours, eager = (_saved_megabytes(x, *workload.inputs) for x in (compiled, workload.model))
    return ours / eager, f"fxcast {ours:.1f} MB, eager {eager:.1f} MB"


def _float64_training(model: nn.Module, input: Tensor, effort: Effort) -> Figure:
    """No kernel is generated for float64, so the step is called for each row."""
    model, input = model.double(), input.double()
    compiled = torch.compile(model, backend="fxcast", options={"compiler": effort.compiler})
    steps = {
        "fxcast": lambda: compiled(input).square().mean().backward(),
        "eager": lambda: model(input).square().mean().backward(),
    }
    for step in steps.values():
        step()
    ours, eager = (x.median for x in interleave(steps, model.zero_grad, "cpu", effort).values())
    return ours / eager, f"fxcast {1e3 * ours:.1f} ms, eager {1e3 * eager:.1f} ms"


def long_float64_loop(effort: Effort) -> Figure:
    return _float64_training(Forecaster(), torch.randn(999, 97, 1), effort)


def step_of_one_op(effort: Effort) -> Figure:
    return _float64_training(RunningMaximum(16), torch.randn(200, 2, 16), effort)
