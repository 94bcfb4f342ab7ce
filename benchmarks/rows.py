"""Every row and its targets. A recurrent shape is steps, batch, hidden size."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from benchmarks import costs, loops, scans, workloads
from benchmarks.costs import Cost
from benchmarks.race import BFLOAT16_TOLERANCE, Race
from benchmarks.workloads import Workload

Row = Race | Cost
Shape = tuple[int, ...]

_WORKLOADS: dict[str, Callable[..., Workload]] = {
    **{kind: functools.partial(workloads.sequence, kind) for kind in ("lstm", "gru", "rnn")},
    "stack": functools.partial(workloads.sequence, "lstm", num_layers=3),
    # So rare that the contenders agree, though each draws its masks as for any other rate.
    "dropout": functools.partial(workloads.sequence, "lstm", num_layers=3, dropout=1e-7),
    "decoder": workloads.decoder,
    "packed": workloads.packed,
    "cells": workloads.cells,
    "loop": loops.layer_norm_lstm,
    "handwritten": loops.handwritten_lstm,
    "resets": loops.lstm_with_resets,
    "mingru": loops.min_gru,
    "spiking": loops.spiking,
    "selective": loops.selective_scan,
    "attention": loops.attention_decoder,
    "convgru": loops.conv_gru,
    "step": workloads.step,
    "frame": workloads.frame,
    "sru": workloads.sru,
    "scan": workloads.scan,
    "linear": workloads.linear,
    "distilgpt2": workloads.distilgpt2,
    "minilm": workloads.minilm,
    "resnet18": functools.partial(
        workloads.resnet, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "resnet50": workloads.resnet,
}
# Rounding flips some ReLUs, and each flip changes its gradient entirely.
_TOLERANCES = {"resnet50-train": 0.2}


def _races(
    family: str,
    shapes: Iterable[Shape],
    peers: tuple[str, ...],
    must: float | None = None,
    aim: float | None = None,
    in_bfloat16: tuple[str, ...] = (),
) -> list[Race]:
    workload, mode, *_ = family.split("-")
    return [
        Race(
            f"{family}-{'x'.join(map(str, shape))}",
            functools.partial(_WORKLOADS[workload], *shape),
            mode == "train",
            peers,
            must,
            aim,
            tolerance=_TOLERANCES.get(f"{workload}-{mode}", Race.tolerance),
            in_bfloat16=in_bfloat16,
        )
        for shape in shapes
    ]


def _both(
    workload: str, shapes: Sequence[Shape], peers: tuple[str, ...], *targets: tuple[float, float]
) -> list[Race]:
    """Inference and training, with targets for both or for each."""
    inference = _races(f"{workload}-infer", shapes, peers, *targets[0])
    return inference + _races(f"{workload}-train", shapes, peers, *targets[-1])


def _in_dtype(suffix: str, dtype: torch.dtype | str, races: Iterable[Race]) -> list[Race]:
    return [
        dataclasses.replace(x, name=f"{x.name}-{suffix}", dtype=dtype, tolerance=BFLOAT16_TOLERANCE)
        for x in races
    ]


_in_bfloat16 = functools.partial(_in_dtype, "bf16", torch.bfloat16)
_in_auto = functools.partial(_in_dtype, "auto", "auto")


def _on_route(route: str, races: Iterable[Race]) -> list[Race]:
    return [dataclasses.replace(x, name=f"{route}-{x.name}", route=route) for x in races]


def _stored(family: str, shapes: Iterable[Shape]) -> list[Race]:
    races = _races(f"{family}-stored", shapes, ("fxcast on float32",), 0.95, 1.0)
    return [dataclasses.replace(x, is_stored_in_half=True) for x in races]


_SINGLE = [(100, 1, 256), (100, 1, 512)]
_BATCHED = [(100, 16, 256), (35, 20, 650), (128, 64, 128)]
_ODD = [(97, 1, 250), (53, 13, 333)]
_NARROW = [(200, 1, 32), (200, 32, 50), (100, 256, 20)]
_FEW_ROWS = [(1, 768, 3072), (4, 768, 3072)]
_LONG = [(1000, 16, 256)]
_ONNX, _EAGER, _INDUCTOR = ("ONNX Runtime", "eager"), ("eager",), ("Inductor", "eager")
_JAX, _STOCK = ("jax", "eager"), ("fxcast on nn.LSTM",)
_UNSCALED = ("fxcast unscaled",)
_ONEDNN = ("oneDNN bfloat16",)
_RUNTIMES = (*_ONEDNN, "OpenVINO bfloat16")
_TRAINERS = ("autocast bfloat16",)
_COMPILERS = ("Inductor autocast bfloat16",)

_CPU: list[Row] = [
    *_races("lstm-infer", _SINGLE, _ONNX, 1.6, 2.2, _RUNTIMES),
    *_races("lstm-infer", _BATCHED, _ONNX, 1.1, 1.3, _RUNTIMES),
    *_races("gru-infer", _SINGLE, _ONNX, 1.9, 2.7, _RUNTIMES),
    *_races("gru-infer", _BATCHED, _ONNX, 1.3, 1.6, _RUNTIMES),
    *_races("rnn-infer", _SINGLE + _BATCHED, _ONNX, 1.8, 3, _ONEDNN),
    *_races("lstm-train", _SINGLE, _EAGER, 2.8, 4.5, _TRAINERS),
    *_races("lstm-train", _BATCHED, _EAGER, 1.2, 1.6, _TRAINERS),
    *_races("gru-train", _SINGLE, _EAGER, 4, 7, _TRAINERS),
    *_races("gru-train", _BATCHED, _EAGER, 1.4, 2.2, _TRAINERS),
    *_races("step-infer", [(1, 256)], _INDUCTOR, 1.5, 2.2, _ONEDNN),
    *_races("step-infer", [(1, 64)], _INDUCTOR, 0.75, 1.0, _ONEDNN),
    *_races("frame-infer", [(1, 256)], _EAGER, 1.6, 2.5, _ONEDNN),
    *_races("packed-infer", [(100, 16, 256)], _ONNX, 1.4, 2.3),
    *_races("packed-train", [(100, 16, 256)], _EAGER, 3, 6),
    *_races("cells-infer", [(50, 1, 512)], _INDUCTOR, 5, 9, _ONEDNN),
    *_races("cells-infer", [(50, 16, 512)], _INDUCTOR, 1.7, 2.2, _ONEDNN),
    *_races("cells-train", [(50, 16, 512)], _INDUCTOR, 1.4, 2.4, _TRAINERS),
    *_races("loop-infer", [(100, 1, 256)], _JAX, 1.8, 3),
    *_races("loop-train", [(100, 1, 256)], _JAX, 1.5, 2.5),
    *_races("loop-infer", [(100, 16, 256)], _JAX, 1.0, 1.4),
    *_races("loop-train", [(100, 16, 256)], _JAX, 1.8, 2.5),
    *_both("mingru", [(512, 8, 256)], _JAX, (1.0, 2), (1.3, 3)),
    *_both("spiking", [(100, 32, 512)], _JAX, (1.0, 2), (1.3, 3)),
    *_both("selective", [(256, 4, 256)], _JAX, (1.0, 2), (1.3, 3)),
    *_both("handwritten", [(100, 1, 256), (100, 16, 256)], _STOCK, (0.8, 1.0)),
    *_both("resets", [(100, 1, 256), (100, 16, 256)], _STOCK, (0.8, 1.0)),
    *_both("attention", [(50, 16, 256)], _EAGER, (1.3, 2)),
    *_both("convgru", [(50, 16, 256)], _EAGER, (1.3, 2)),
    *_races("sru-infer", [(128, 1, 512), (128, 32, 512)], ("sru",), 1.6, 2.2),
    *_races("sru-train", [(128, 1, 512)], ("sru",), 4, 8),
    *_races("sru-train", [(128, 32, 512)], ("sru",), 1.8, 3),
    *_races("scan-infer", [(128, 32, 512)], ("sru kernel",), 8, 14),
    *_races("linear-infer", _FEW_ROWS, ("FBGEMM", "autocast"), 1.2, 1.7, _ONEDNN),
    *_races("distilgpt2-infer", [(1,)], ("Inductor frozen", "eager"), 1.6, 2.5, _COMPILERS),
    *_races("minilm-infer", [(8, 128)], _INDUCTOR, 0.9, 1.1, _COMPILERS),
    *_races("minilm-train", [(8, 128)], _INDUCTOR, 0.9, 1.1, _COMPILERS),
    *_races("resnet50-infer", [(4,)], _INDUCTOR, 0.9, 1.1, _COMPILERS),
    *_races("resnet50-train", [(4,)], _INDUCTOR, 0.9, 1.1),
    *_in_bfloat16(_races("lstm-infer", _SINGLE, _RUNTIMES + _ONNX, 1.8, 2.6)),
    *_in_bfloat16(_races("lstm-infer", _BATCHED, _RUNTIMES + _ONNX, 1.25, 1.7)),
    *_in_bfloat16(_races("gru-infer", _SINGLE, _RUNTIMES + _ONNX, 1.8, 2.6)),
    *_in_bfloat16(_races("gru-infer", _BATCHED, _RUNTIMES + _ONNX, 1.25, 1.7)),
    *_in_bfloat16(_races("lstm-train", _BATCHED, _TRAINERS + _EAGER, 1.3, 1.8)),
    *_in_bfloat16(_races("linear-infer", _FEW_ROWS, (*_ONEDNN, "FBGEMM"))),
    *_in_auto(_races("minilm-infer", [(8, 128)], _COMPILERS + _INDUCTOR, 1.0, 1.15)),
    *_in_auto(_races("resnet18-infer", [(4,)], _COMPILERS + _INDUCTOR, 1.0, 1.15)),
    *_stored("lstm-infer", [(100, 1, 256), (100, 16, 256)]),
    *_stored("lstm-train", [(100, 1, 256), (100, 16, 256)]),
    *_stored("gru-infer", [(100, 1, 256)]),
    *_stored("step-infer", [(1, 256)]),
    *_stored("frame-infer", [(1, 256)]),
    *_stored("linear-infer", _FEW_ROWS),
    *_races("lstm-train-scale", [(100, 16, 256)], _UNSCALED, 1 / 1.05),
    *_races("minilm-train-scale", [(8, 128)], _UNSCALED, 1 / 1.05),
    *_races("resnet50-train-scale", [(4,)], _UNSCALED, 1 / 1.05),
    # No targets: these show whether the figures above hold away from their shapes and settings.
    *_races("lstm-infer", _ODD + _LONG + _NARROW, _ONNX),
    *_races("gru-train", _ODD, _EAGER),
    *_races("lstm-train", _LONG + _NARROW, _EAGER),
    *_races("step-train", [(1, 256)], _INDUCTOR),
    *_races("sru-infer", [(101, 7, 500)], ("sru",)),
    *_races("linear-infer", [(3, 750, 3001)], ("FBGEMM", "autocast")),
    *_races("cells-infer-frozen", [(50, 16, 512)], ("Inductor frozen",)),
    Cost("cost-passes", costs.pass_time, "s", 1),
    Cost("cost-passes-growth", costs.pass_growth, "x", 12),
    Cost("cost-compile-cells", costs.cell_loop_compile, "x", 1 / 3),
    Cost("cost-compile-length", costs.long_sequence_compile, "x", 1.2),
    Cost("cost-loop-compile", scans.compile_time, "x", 0.5),
    Cost("cost-loop-length", scans.compile_growth, "x", 1.2),
    Cost("cost-loop-saved", scans.saved_bytes, "x", 1.1),
    Cost("cost-loop-float64", scans.long_float64_loop, "x", 1),
    Cost("cost-loop-one-op", scans.step_of_one_op, "x", 1),
    Cost("cost-cache-hit", costs.cache_hit, "us a weight", 3),
    Cost("cost-enable", costs.enable_overhead, "us a call", 10),
    Cost("cost-backward-memory", costs.backward_memory, "weights a use", 0.1),
    Cost("cost-half-copies", costs.half_copies, "copies", 1),
]

_CUDA_SHAPES = [(100, 1, 256), (128, 64, 128), (35, 20, 650), (256, 64, 1024)]
_CUDNN, _AUTOCAST = ("cuDNN autocast",), ("Inductor autocast", "autocast")

_CUDA: list[Row] = [
    *_races("scan-train", [(512, 128, 1024)], (), 0.6, 0.85),
    *_races("lstm-infer", _CUDA_SHAPES, _CUDNN, 0.95),
    *_races("lstm-train", _CUDA_SHAPES, _CUDNN, 0.95),
    *_races("gru-infer", _CUDA_SHAPES, _CUDNN, 0.95, 1.5),
    *_races("gru-train", _CUDA_SHAPES, _CUDNN, 0.95, 1.5),
    *_in_bfloat16(_races("lstm-train", _CUDA_SHAPES[1:3], ("cuDNN half model",), 0.95, 1.5)),
    *_races("stack-infer", _CUDA_SHAPES[::2], _CUDNN, 0.95),
    *_races("stack-train", _CUDA_SHAPES[2:3], _CUDNN, 0.95),
    *_races("dropout-train", _CUDA_SHAPES[2:3], _CUDNN, 0.95),
    *_races("packed-infer", [(100, 16, 256)], _CUDNN, 0.95, 1.5),
    *_races("packed-train", [(100, 16, 256)], _CUDNN, 0.95, 1.5),
    *_races("decoder-infer", [(20, 16, 512)], ("autocast",), 1.0, 1.5),
    *_races("decoder-train", [(20, 16, 512)], ("autocast",), 1.0, 1.5),
    *_races("cells-infer", [(256, 16, 512)], ("autocast",), 10, 50),
    *_races("cells-train", [(256, 16, 512)], ("autocast",), 10, 50),
    *_both("loop", [(256, 16, 512)], ("autocast",), (4, 20)),
    *_races("mingru-train", [(512, 128, 1024)], (), 0.6, 0.85),
    *_races("minilm-train", [(64, 256)], _AUTOCAST, 0.97, 1.05),
    *_races("resnet50-train", [(64,)], _AUTOCAST, 0.97, 1.05),
    *_races("distilgpt2-infer", [(1,)], _AUTOCAST, 1.3, 2.5),
    *_races("lstm-train-scale", _CUDA_SHAPES[2:3], _UNSCALED, 1 / 1.05),
    *_races("minilm-train-scale", [(64, 256)], _UNSCALED, 1 / 1.05),
    *_on_route("on_chip", _races("gru-infer", _CUDA_SHAPES[1:2], _CUDNN)),
    *_on_route("on_chip", _races("gru-train", _CUDA_SHAPES[1:2], _CUDNN)),
    *_on_route("on_chip", _races("lstm-train", _CUDA_SHAPES[1:2], _CUDNN)),
    *_on_route("per_step", _races("gru-train", _CUDA_SHAPES[2:3], _CUDNN)),
    *_on_route("tuned", _races("gru-train", _CUDA_SHAPES[1:2], _CUDNN, 0.95, 1.5)),
]

ROWS = {"cpu": _CPU, "cuda": _CUDA}


def select(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """The names that match a glob; all of them if there is none."""
    chosen = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            raise ValueError(f"no row matches {pattern!r}. The rows are: {', '.join(names)}")
        chosen.update(matches)
    return chosen or set(names)
