"""The torch.compile backend: options to a policy, the passes, then the compiler."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fxcast import capture, compat, pipeline, reporting
from fxcast.cached_inputs import compile_with_cache
from fxcast.capture.frames import running_modules
from fxcast.casts import HALF_DTYPES
from fxcast.errors import unknown
from fxcast.kernels import library, linear
from fxcast.kernels.cpu import has_half_arithmetic
from fxcast.kernels.cuda import tuning
from fxcast.passes.context import Target
from fxcast.passes.scopes import Scopes
from fxcast.policy import FIELDS, resolve

_OWN_OPTIONS = ("compiler", "inductor", "mode", "policy", "verbose")


def fxcast(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fxcast")` calls for each graph."""
    options = options or {}
    for name in options:
        if name not in (*_OWN_OPTIONS, *FIELDS):
            raise unknown("option", name, (*_OWN_OPTIONS, *FIELDS))
    policy = resolve(options.get("policy"), {k: v for k, v in options.items() if k in FIELDS})
    compiler = options.get("compiler", "inductor")
    mode, inductor = options.get("mode", mode), options.get("inductor")
    compile_graph = _compiler(compiler, mode, inductor)
    notes = []
    if policy.weight_cache != "off" and _uses_cuda_graphs(compiler, mode, inductor):
        policy = dataclasses.replace(policy, weight_cache="off")
        notes.append("No weight is cached: a CUDA graph would copy it on every replay.")
    target = Target.INDUCTOR if compiler == "inductor" else Target.COMPILER

    scopes = Scopes(*running_modules())
    module = pipeline.rewrite(
        gm, example_inputs, policy, target, scopes, pipeline.callers_autocast()
    )
    # Taken out, because the module's attributes are part of Inductor's cache key.
    record = module.meta.pop("fxcast_record")
    record.notes += notes
    compiled = compile_with_cache(compile_graph, module, example_inputs)
    if compiler == "inductor" and compat.inductor_option("max_autotune", mode, inductor):
        compiled = tuning.requested_in(compiled)
    compat.forget_arguments(module)
    reporting.compiled_graphs.append(record)
    compat.notify_of_next_reset(fxcast)
    if options.get("verbose"):
        print(reporting.Report([record]), end="\n\n")
    return compiled


def _uses_cuda_graphs(compiler: Any, mode: str | None, inductor: dict[str, Any] | None) -> bool:
    if compiler == "inductor":
        return compat.inductor_option("triton.cudagraphs", mode, inductor)
    return compiler == "cudagraphs"


def _compiler(
    compiler: Any, mode: str | None, inductor: dict[str, Any] | None
) -> Callable[..., Any]:
    if compiler == "inductor":
        return functools.partial(_inductor, compat.inductor_backend(mode, inductor))
    if inductor or mode not in (None, "default"):
        raise ValueError(
            f'"mode" and "inductor" are options of Inductor, but the compiler is {compiler!r}. '
            'Remove them, or the "compiler" option'
        )
    if callable(compiler):
        return compiler
    names = set(torch.compiler.list_backends(exclude_tags=())) - {"fxcast"}
    if compiler not in names:
        raise unknown("compiler", compiler, names)
    return compat.lookup_backend(compiler)


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@functools.cache
def _skip_dispatcher() -> None:
    """A kernel evicts the dispatcher from the CPU's caches, so the next op would wait 0.1 ms."""
    from fxcast.compat import lowering

    for op in library.primitives:
        lowering.call_attribute(op, "prechecked_on_cpu")
    lowering.fill_products(linear.matmul, linear.linear, "prechecked_on_cpu_into")


def _inductor(
    inductor: Callable[..., Any], module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    if any(isinstance(x, torch.Tensor) and x.is_neg() for x in example_inputs):
        # Inductor would read a lazily negated input, such as `z.conj().imag`, without its sign.
        return compat.lookup_backend("aot_eager")(module, example_inputs)
    # Inductor's disk cache skips a graph that calls an unknown function, and keys a known one by
    # name. What ours trace to depends on their source and on the CPU, so both go in the key.
    key = f"{_source_hash()} {[has_half_arithmetic(dtype) for dtype in HALF_DTYPES]}"
    functions = {
        f"{node.target.__module__}.{node.target.__name__}"
        for graph_module in module.modules()
        if isinstance(graph_module, GraphModule)
        for node in graph_module.graph.nodes
        if (getattr(node.target, "__module__", None) or "").startswith("fxcast.")
    }
    compat.mark_cacheable(inductor, dict.fromkeys(("fxcast", *sorted(functions)), key))
    _skip_dispatcher()
    try:
        return inductor(module, example_inputs)
    except Exception as error:
        if "InvalidCxxCompiler" not in str(error):
            raise
        raise RuntimeError(
            "Inductor found no C++ compiler. Install one, or do without Inductor by passing "
            'options={"compiler": "eager"} to torch.compile'
        ) from error


fxcast.reset = reporting.compiled_graphs.clear  # type: ignore[attr-defined]
capture.install(fxcast)
