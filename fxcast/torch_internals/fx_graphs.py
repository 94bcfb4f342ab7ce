"""FX's tracer and graph modules, and what Dynamo notes on their nodes."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule

from fxcast.torch_internals import backends, patches

Cast = Callable[[torch.fx.Proxy, torch.dtype], torch.fx.Proxy]


def is_symbolic_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def is_tracing_without_dynamo() -> bool:
    return is_symbolic_tracing() or torch.compiler.is_exporting() or torch.jit.is_tracing()


def graph_being_traced() -> torch.fx.Graph | None:
    """The graph that `symbolic_trace` or `torch.export` is recording on this thread."""
    tracing = is_symbolic_tracing() or torch.compiler.is_exporting()
    frame = inspect.currentframe() if tracing else None
    while frame and frame.f_code is not inspect.unwrap(torch.fx.Tracer.trace).__code__:
        frame = frame.f_back
    return frame.f_locals["self"].graph if frame else None


def copy_graph_module(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A module with its own graph and attribute tables, and the same parameters and children."""
    # Dynamo's modules generate their code only when it is needed, and so do their copies.
    cls = _LazyGraphModule if isinstance(module, _LazyGraphModule) else torch.fx.GraphModule
    result = cls(torch.nn.Module(), torch.fx.Graph(), type(module).__name__)
    for name, value in vars(module).items():
        if name not in ("_graph", "_code", "_lineno_map", "_prologue_start", "forward"):
            vars(result)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    graph = torch.fx.Graph(tracer_cls=module.graph._tracer_cls)
    graph._codegen = module.graph._codegen
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    # The `graph` setter would generate code for a graph that is about to change.
    result._graph, graph.owning_module = graph, result
    return result


def call_quietly(module: torch.fx.GraphModule, *args: Any) -> Any:
    """Call a graph's code, without the traceback that the module would print on an error."""
    _LazyGraphModule.force_recompile(module)
    return module.forward(*args)


def dynamo_source(node: torch.fx.Node) -> str:
    """The expression that Dynamo read a placeholder from, such as `L['self']._buffers['mask']`."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name


def is_from_a_module(node: torch.fx.Node) -> bool:
    """Whether Dynamo read a placeholder from any module, even one that is an argument."""
    source = getattr(node, "_dynamo_source", None)
    while isinstance(source, torch._guards.ChainedSource):
        if isinstance(source, torch._dynamo.source.NNModuleSource):
            return True
        source = source.base
    return False


def mark_sourceless(placeholder: torch.fx.Node) -> None:
    """Tell AOTAutograd that an input comes from no variable that Dynamo could guard."""
    placeholder._dynamo_source = None  # type: ignore[attr-defined]


def mark_static(placeholder: torch.fx.Node) -> None:
    """As a parameter, an input stays at one address, so a CUDA graph need not copy it."""
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def forget_arguments(module: torch.fx.GraphModule) -> None:
    """Drop Dynamo's weak references to the inputs, as it does in its own copy of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


def map_tensors(function: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nested)


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map(function, nested)


def casting_arguments(without: str, choose: Callable[[Any, Any, Any, Cast], Any]) -> patches.Patch:
    """Dynamo records a call for fxcast with the arguments `choose(target, args, kwargs, cast)`."""

    def record(create: Callable[..., Any], output: Any, *node: Any, **options: Any) -> Any:
        from torch._dynamo.variables.builder import wrap_fx_proxy

        def cast(proxy: torch.fx.Proxy, dtype: torch.dtype) -> torch.fx.Proxy:
            result = create(output, "call_method", "to", (proxy, dtype), {})
            return wrap_fx_proxy(output.current_tx, result).as_proxy()

        if len(node) == 4 and node[0].startswith("call") and backends.is_ours(output.compiler_fn):
            node = (*node[:2], *choose(*node[1:], cast))
        return create(output, *node, **options)

    path = "torch._dynamo.output_graph:OutputGraph.create_proxy"
    relies_on = ["torch._dynamo.variables.builder:wrap_fx_proxy"]
    return patches.wrapping("Dynamo: cast mixed operands", without, path, record, relies_on)
