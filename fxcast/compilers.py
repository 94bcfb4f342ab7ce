"""The compiler that gets the rewritten graph, and what Inductor needs to know of fxcast."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from fxcast import formats
from fxcast.kernels.cpu import native
from fxcast.ops import library, linear
from fxcast.ops.scan.step import Settings
from fxcast.policy.options import Options
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import (
    assigned_data,
    backends,
    checkpoints,
    dispatcher,
    dynamic_convolutions,
    inductor,
    lowering,
    overwritten_inputs,
    patches,
    recomputation,
    wrappers,
)


def is_set(name: str, options: Options) -> bool:
    is_inductor = options.compiler == "inductor"
    return is_inductor and inductor.option(name, options.mode, options.inductor)


def step_settings(options: Options) -> Settings:
    if options.compiler != "inductor":
        return Settings(inductor=None)
    step_compiler = inductor.backend(options.mode, options.inductor)
    inductor.mark_cacheable(step_compiler, (), source_hash())
    return Settings(step_compiler.config, is_set("fallback_random", options))  # type: ignore[attr-defined]


def chosen_by(options: Options) -> Callable[..., Any]:
    if options.compiler == "inductor":
        return functools.partial(_inductor, inductor.backend(options.mode, options.inductor))
    if callable(options.compiler):
        return functools.partial(_perhaps_untraced, options.compiler)
    compiler = backends.lookup_backend(options.compiler)
    is_eager = options.compiler.startswith("eager")
    return functools.partial(_perhaps_untraced, compiler) if is_eager else compiler


def _perhaps_untraced(
    compiler: Callable[..., Any], module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    checkpoints.replay_draws(module)
    return compiler(module, example_inputs)


@functools.cache
def source_hash() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _skip_dispatcher(undo: contextlib.ExitStack) -> None:
    """A kernel evicts the dispatcher from the CPU's caches, so the next op would wait 0.1 ms."""
    imports = [
        "from fxcast.kernels.cpu.native import quickened",
        "from fxcast.ops.library import prechecked",
    ]
    lowering.extend_header(undo, imports, "quickened")
    for op in library.primitives:
        function = f"prechecked.{dispatcher.name_of(op)}"
        lowering.call_function(undo, op, f"{function}_cuda", "cuda")
        if filler := library.fillers.get(op):
            lowering.call_filler(undo, op, filler, f"prechecked.{dispatcher.name_of(filler)}")
        else:
            lowering.call_function(undo, op, function)
    lowering.fill_products(
        undo,
        linear.matmul,
        linear.linear,
        "prechecked.matmul_into",
        lambda rank: formats.of_rank(rank).transposing,
    )


def _inductor(
    compiler: Callable[..., Any], module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    # Inductor's disk cache skips a graph that calls an unknown function, and keys a known one by
    # name. What ours trace to depends on their source and on the CPU, so both go in the key.
    cpu = [(native.has_half_arithmetic(x), native.multiplies_pairs(x)) for x in HALF_DTYPES]
    key = f"{source_hash()} {cpu}"
    functions = {
        f"{node.target.__module__}.{node.target.__name__}"
        for graph_module in module.modules()
        if isinstance(graph_module, GraphModule)
        for node in graph_module.graph.nodes
        if (getattr(node.target, "__module__", None) or "").startswith("fxcast.")
    }
    inductor.mark_cacheable(compiler, functions, key)
    # Or the tuple that it returns would be an input of a CUDA graph, which takes only tensors.
    inductor.keep_sizes_out_of_cuda_graphs(compiler, "fxcast::order_rows")
    patches.install(
        _DIRECT_CALLS,
        wrappers.NO_PROFILER_MARK,
        recomputation.PATCH,
        dynamic_convolutions.PATCH,
        assigned_data.PATCH,
        *overwritten_inputs.PATCHES,
    )
    try:
        with inductor.guarding_floats_of(module.graph):
            return wrappers.without_idle_wrappers(compiler(module, example_inputs))
    except Exception as error:
        if "InvalidCxxCompiler" not in str(error):
            raise
        raise RuntimeError(
            "Inductor found no C++ compiler. Install one, or name its program alone in CXX. Or do "
            'without Inductor by passing options={"compiler": "eager"} to torch.compile'
        ) from error


_DIRECT_CALLS = patches.Patch(
    "Inductor: call kernels directly",
    "each call of a kernel takes up to 0.1 ms longer",
    _skip_dispatcher,
    lowering.RELIES_ON,
)
