"""The private torch APIs that fxcast uses outside `capture`."""

import contextlib
import copy
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule

below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]

_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
_PLAIN_CPU_KEYS = DispatchKeySet(DispatchKey.AutogradCPU) | DispatchKeySet(DispatchKey.CPU)

leads_straight_to_cpu = _PLAIN_CPU_KEYS.__eq__
"""Whether no mode, subclass or fallback is among the dispatch keys of an autograd kernel."""


def needs_dispatcher() -> bool:
    """Whether a mode, autocast or the profiler waits to see the ops that run now."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or any_autocast_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Let autograd record inside an op's kernel, where the dispatcher has switched it off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]


def copy_all(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """On CUDA this is one launch, if the tensors are dense and each list has one dtype."""
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    return (
        torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0  # type: ignore[attr-defined]
    )


def is_recording_ops() -> bool:
    """Whether the ops that run now are being traced, or will be replayed."""
    return (
        torch.compiler.is_compiling()
        or (torch._C._len_torch_dispatch_stack() > 0 and _has_replaying_mode())
        or torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or in_function_transform()
    )


def _has_replaying_mode() -> bool:
    """Tracers and selective checkpointing replay the ops they see. Other modes only watch."""
    return any(
        mode.is_infra_mode() or type(mode).__module__ == "torch.utils.checkpoint"
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    )


def borrow_memory(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The memory of a dense tensor, as a storage that does not keep it alive."""
    return torch._C._construct_storage_from_data_pointer(  # type: ignore[return-value]
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )


def is_fsdp_parameter(parameter: torch.Tensor) -> bool:
    if getattr(parameter, "_fsdp_flattened", False):
        return True
    # FSDP2 gathers into a plain Parameter, which only its own state can identify.
    registry = sys.modules.get("torch.distributed._composable_state")
    states = [ref() for ref in list(registry._module_state_mapping.values())] if registry else []
    return any(
        getattr(managed, "_unsharded_param", None) is parameter
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None)
        or [getattr(state, "_fsdp_param_group", None)]
        for managed in getattr(group, "fsdp_params", ())
    )


def is_symbolic_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def graph_being_traced() -> torch.fx.Graph | None:
    """The graph that `symbolic_trace` or `torch.export` is recording on this thread."""
    tracing = is_symbolic_tracing() or torch.compiler.is_exporting()
    frame = inspect.currentframe() if tracing else None
    while frame and frame.f_code is not inspect.unwrap(torch.fx.Tracer.trace).__code__:
        frame = frame.f_back
    return frame.f_locals["self"].graph if frame else None


def in_inductor_cuda_graph(device: torch.device) -> bool:
    """Whether Inductor is warming up or recording a CUDA graph, where only outputs may live on."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    try:
        manager = trees.get_manager(device.index, create_if_none_exists=False)
    except (AssertionError, AttributeError):  # A thread that Inductor has no state in.
        return False
    return manager is not None and manager.stream == torch.cuda.current_stream(device)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether torch hands CPU products of a half dtype to oneDNN on this machine."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def reshape_temporary(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """No copy, and to autograd no view either, so that `detach_` works on the result."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def map_tensors(function: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nested)


torch_functions = torch._C._VariableFunctions


def aten_names() -> set[str]:
    names = torch._C._dispatch_get_all_op_names()
    return {name[6:].partition(".")[0] for name in names if name.startswith("aten::")}


def operator_name(target: object) -> str | None:
    """`namespace::name` of anything under `torch.ops`, or made by `torch.library.custom_op`."""
    target = getattr(target, "_opoverload", target)
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.name
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name
    return None


def operator_schema(target: object) -> torch.FunctionSchema | None:
    """The schema of an op under `torch.ops`, if it has just one."""
    if isinstance(target, torch._ops.OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def has_hooks(module: torch.nn.Module, ignoring: type | tuple[()] = ()) -> bool:
    return bool(
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(not isinstance(hook, ignoring) for hook in pre_hooks(module))
    )


def pre_hooks(module: torch.nn.Module) -> list[object]:
    return list(module._forward_pre_hooks.values())


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory, real or fake."""
    has_memory = not torch.nn.parameter.is_lazy(tensor) and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_memory else None


def size_hint(size: int | torch.SymInt) -> int:
    """A size as it was traced, with no guard on it. One that depends on data counts as 1."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def fake_mode_of(value: object) -> torch._subclasses.FakeTensorMode | None:
    return getattr(value, "fake_mode", None)


def fake_mode_is_active() -> bool:
    return torch._guards.active_fake_mode() is not None


def keeping_sizes_symbolic() -> contextlib.AbstractContextManager[object]:
    """As Dynamo runs ops: some of torch's C++ composites would fix each size that they read."""
    return torch._C._EnablePythonDispatcher()


def new_fake_mode() -> torch._subclasses.FakeTensorMode:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def dynamo_source(node: torch.fx.Node) -> str:
    """The expression that Dynamo read a placeholder from, such as `L['self']._buffers['mask']`."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name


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


def replace_submodule(root: torch.nn.Module, path: str, new: torch.nn.Module) -> None:
    """Set a child of `root`, copying the modules between them, which others may share."""
    name, _, rest = path.partition(".")
    if rest:
        between = copy.copy(getattr(root, name))
        between._modules = dict(between._modules)
        replace_submodule(between, rest, new)
        new = between
    setattr(root, name, new)


def call_quietly(module: torch.fx.GraphModule, *args: Any) -> Any:
    """Call a graph's code, without the traceback that the module would print on an error."""
    _LazyGraphModule.force_recompile(module)
    return module.forward(*args)


def lookup_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def notify_of_next_reset(backend: Callable[..., Any]) -> None:
    """Have `torch.compiler.reset` call `backend.reset`.

    Dynamo enrols a backend only in `torch.compile`, and each reset drops it, though the compiled
    function goes on using it.
    """
    torch._dynamo.eval_frame.cached_backends[id(backend)] = backend


def inductor_backend(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """Inductor as `torch.compile` sets it up, which also checks the mode and the options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def mark_cacheable(inductor: Any, functions: dict[str, str]) -> None:
    """Let an Inductor backend cache graphs that call these functions, under each one's key.

    As an option of the backend, this also holds for a backward that is compiled later.
    """
    from torch._inductor import config

    option = "unsafe_marked_cacheable_functions"
    inductor.config[option] = {**inductor.config.get(option, getattr(config, option)), **functions}


any_autocast_enabled = torch._C._is_any_autocast_enabled


def mark_sourceless(placeholder: torch.fx.Node) -> None:
    """Tell AOTAutograd that an input comes from no variable that Dynamo could guard."""
    placeholder._dynamo_source = None  # type: ignore[attr-defined]


def forget_arguments(module: torch.fx.GraphModule) -> None:
    """Drop Dynamo's weak references to the inputs, as it does in its own copy of the graph."""
    for node in module.graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


@contextlib.contextmanager
def static_shapes(examples: list[torch.Tensor]) -> Iterator[None]:
    """Fix the shapes of example inputs that Dynamo has not seen, which would count as dynamic."""
    mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None)
    real = [tensor for tensor in examples if not fake_mode_of(tensor)]
    # The mode remembers the fake of a tensor for as long as that fake is alive.
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in real] if mode else []
    yield
    fakes.clear()


def inductor_option(name: str, mode: str | None, options: dict[str, Any] | None) -> Any:
    """The value that one of Inductor's options has under this mode and these options."""
    from torch._inductor import config

    chosen = inductor_backend(mode, options).config  # type: ignore[attr-defined]
    return chosen.get(name, operator.attrgetter(name)(config))
