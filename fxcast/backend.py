"""The torch.compile backend: options to a policy, the passes, then the compiler."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fxcast import capture, formats, pipeline, reporting
from fxcast.analysis import frozen_models, selectors
from fxcast.analysis.facts import Region, Target
from fxcast.analysis.scopes import Scopes
from fxcast.errors import warn
from fxcast.kernels.cpu import has_half_arithmetic, multiplies_pairs
from fxcast.ops import library, linear
from fxcast.ops.routes import tuning
from fxcast.ops.scan.step import Settings
from fxcast.passes.lift_copies import lift_copies
from fxcast.passes.lower_loops import lower_loops
from fxcast.passes.read_frozen import read_frozen
from fxcast.policy import auto
from fxcast.policy.options import Options, parse
from fxcast.reporting import coverage, records
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import (
    backends,
    frames,
    fx_graphs,
    inductor,
    lowering,
    patches,
    subclasses,
    wrappers,
)


def fxcast(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fxcast")` calls for each graph."""
    chosen, scopes = parse(options, mode), Scopes(*frames.running_modules())
    return compile_graph(gm, example_inputs, chosen, scopes, pipeline.callers_autocast())


def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    chosen: Options,
    scopes: Scopes,
    region: Region | None,
) -> Callable[..., Any]:
    policy = frozen_models.policy_for(scopes.root, chosen.policy, example_inputs)
    policy, notes = auto.settled(policy, example_inputs), []
    is_negated = any(isinstance(x, torch.Tensor) and x.is_neg() for x in example_inputs)
    if is_negated and chosen.compiler == "inductor":
        chosen = chosen._replace(compiler="aot_eager")
        notes.append(
            "A graph runs on aot_eager, because Inductor would drop the sign of a lazily negated "
            "input, such as z.conj().imag. Pass x.resolve_neg() to keep Inductor."
        )
    compiler = _compiler(chosen)
    uses_cuda_graphs = chosen.compiler == "cudagraphs" or _is_set("triton.cudagraphs", chosen)
    if policy.weight_cache != "off" and uses_cuda_graphs:
        policy = dataclasses.replace(policy, weight_cache="off")
        notes.append("No weight is cached: a CUDA graph would copy it on every replay.")
    target = Target.INDUCTOR if chosen.compiler == "inductor" else Target.COMPILER
    module = pipeline.rewrite(gm, example_inputs, policy, target, scopes, region)
    # Taken out, because the module's attributes are part of Inductor's cache key.
    record = module.meta.pop("fxcast_record")
    record.notes += notes
    compiler = read_frozen(subclasses.without_labels(compiler), module, example_inputs)
    lower_loops(module, record, _step_settings(chosen))
    compiled = lift_copies(compiler, module, example_inputs, policy)
    if _is_set("max_autotune", chosen):
        compiled = tuning.requested_in(compiled)
    fx_graphs.forget_arguments(module)
    if chosen.verbose:
        print(reporting.Report([record]), end="\n\n")
    record.model = coverage.note_graph(gm, example_inputs, scopes)
    is_whole = frames.is_whole_call(gm, scopes.root)
    hopeless = (rule for rule in scopes.unmatched(policy) if scopes.is_hopeless(rule, is_whole))
    coverage.warn_of_unmatched(map(selectors.describe, hopeless), scopes.root)
    records.compiled_graphs.append(record)
    hear_of_resets()
    return compiled


def hear_of_resets() -> None:
    patches.install(_RESETS)


def _gave_up(give_up: records.GiveUp) -> None:
    hear_of_resets()
    records.give_ups[give_up] = None
    if coverage.is_news("give-ups", frames.running_modules()[0]):
        warn(f"{give_up} fxcast.report() lists any others.")


def _is_set(name: str, options: Options) -> bool:
    is_inductor = options.compiler == "inductor"
    return is_inductor and inductor.option(name, options.mode, options.inductor)


def _step_settings(options: Options) -> Settings:
    if options.compiler != "inductor":
        return Settings(inductor=None)
    step_compiler = inductor.backend(options.mode, options.inductor)
    inductor.mark_cacheable(step_compiler, (), _source_hash())
    return Settings(step_compiler.config, _is_set("fallback_random", options))  # type: ignore[attr-defined]


def _compiler(options: Options) -> Callable[..., Any]:
    if options.compiler == "inductor":
        return functools.partial(_inductor, inductor.backend(options.mode, options.inductor))
    if callable(options.compiler):
        return options.compiler
    return backends.lookup_backend(options.compiler)


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _skip_dispatcher(undo: contextlib.ExitStack) -> None:
    """A kernel evicts the dispatcher from the CPU's caches, so the next op would wait 0.1 ms."""
    for op in library.primitives:
        if op in library.fillers:
            lowering.call_filler(undo, op, library.fillers[op], "prechecked_on_cpu")
        else:
            lowering.call_attribute(undo, op, "prechecked_on_cpu")
    lowering.fill_products(
        undo,
        linear.matmul,
        linear.linear,
        "prechecked_on_cpu_into",
        lambda rank: formats.of_rank(rank).transposing,
    )


def _inductor(
    compiler: Callable[..., Any], module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    # Inductor's disk cache skips a graph that calls an unknown function, and keys a known one by
    # name. What ours trace to depends on their source and on the CPU, so both go in the key.
    cpu = [(has_half_arithmetic(dtype), multiplies_pairs(dtype)) for dtype in HALF_DTYPES]
    key = f"{_source_hash()} {cpu}"
    functions = {
        f"{node.target.__module__}.{node.target.__name__}"
        for graph_module in module.modules()
        if isinstance(graph_module, GraphModule)
        for node in graph_module.graph.nodes
        if (getattr(node.target, "__module__", None) or "").startswith("fxcast.")
    }
    inductor.mark_cacheable(compiler, functions, key)
    patches.install(_DIRECT_CALLS, wrappers.NO_PROFILER_MARK)
    try:
        return wrappers.without_idle_wrappers(compiler(module, example_inputs))
    except Exception as error:
        if "InvalidCxxCompiler" not in str(error):
            raise
        raise RuntimeError(
            "Inductor found no C++ compiler. Install one, or do without Inductor by passing "
            'options={"compiler": "eager"} to torch.compile'
        ) from error


def _reset() -> None:
    records.forget()
    coverage.forget()
    _RESETS.remove()


_RESETS = backends.resetting(fxcast)
_DIRECT_CALLS = patches.Patch(
    "Inductor: call CPU kernels directly",
    "each call of a CPU kernel takes up to 0.1 ms longer",
    _skip_dispatcher,
    lowering.RELIES_ON,
)
fxcast.reset = _reset  # type: ignore[attr-defined]
fxcast.gave_up = _gave_up  # type: ignore[attr-defined]
capture.install(fxcast)
