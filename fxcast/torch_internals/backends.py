"""Dynamo's backends, and which of them is fxcast's."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxcast.torch_internals.patches import Patch, wrapping

_WRAPPED = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__wrapped__")

ours: list[Callable[..., Any]] = []


def _layers(compiler: Any) -> Iterator[Any]:
    """A compiler and what it wraps. `torch.compile`, Dynamo's minifier and DDP each add one."""
    while compiler is not None:
        yield compiler
        owner = compiler.__self__ if isinstance(compiler, types.MethodType) else compiler
        fields = getattr(owner, "__dict__", {})
        inner = owner.func if isinstance(owner, functools.partial) else None
        compiler = next((fields[name] for name in _WRAPPED if name in fields), inner)


def leads_to(compiler: Any, backend: object) -> bool:
    return any(layer is backend for layer in _layers(compiler))


def is_ours(compiler: Any) -> bool:
    return any(leads_to(compiler, backend) for backend in ours)


def keyword_holder(compiler: Any) -> Any:
    """The layer in which `torch.compile` keeps the `kwargs` for our backend, if there is one."""
    holders = (x for x in _layers(compiler) if hasattr(x, "kwargs"))
    return next((x for x in holders if getattr(x, "compiler_fn", None) in ours), None)


def options_of(compiler: Any) -> dict[str, Any]:
    """What `torch.compile` was given as `options`."""
    found = (getattr(layer, "kwargs", {}).get("options") for layer in _layers(compiler))
    return next(filter(None, found), {})


def compiler_of(compiled: object) -> Any:
    """The compiler behind a module or a function that `torch.compile` has been applied to."""
    attributes = getattr(compiled, "__dict__", {})
    function = attributes.get("_compiled_call_impl") or getattr(compiled, "forward", compiled)
    while inspect.isfunction(function := getattr(function, "__func__", function)):
        if "callback" in function.__code__.co_freevars and hasattr(function, "_torchdynamo_inline"):
            return inspect.getclosurevars(function).nonlocals["callback"] or None
        function = getattr(function, "__wrapped__", None)
    return None


def compilable(model: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator copies a compiled function's attributes, and `torch.compile` refuses the copy."""
    marked = {} if inspect.ismethod(model) else getattr(model, "__dict__", {})
    is_copy = "get_compiler_config" in marked and marked.get("_torchdynamo_wrapper_id") != id(model)
    return functools.partial(model) if is_copy else model


def lookup_backend(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def resetting(backend: Callable[..., Any]) -> Patch:
    """Has the next `torch.compiler.reset` call `backend.reset`, which must remove this patch.

    Dynamo enrols a backend only in `torch.compile`, and each reset drops it, though the compiled
    function goes on using it.
    """
    return Patch(
        "Dynamo: hear of resets",
        "the report keeps graphs from before torch.compiler.reset",
        lambda undo: torch._dynamo.eval_frame.cached_backends.update({id(backend): backend}),
        ["torch._dynamo.eval_frame:cached_backends"],
    )


def following_eager_code(kind: type, recompile_factor: int) -> Patch:
    """Under a backend of the class `kind`, Dynamo recompiles more often, and for a new hook too.

    It also lets go of the tensors that it traced, as for a registered backend, so that they can be
    swapped.
    """
    settings = {"skip_nnmodule_hook_guards": False, "invalidate_compile_context_weakrefs": True}

    def convert(original: Callable[..., Any], converter: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(layer, kind) for layer in _layers(converter)):
            return original(converter, *args, **kwargs)
        config = torch._dynamo.config
        limit = recompile_factor * config.recompile_limit
        with config.patch({"recompile_limit": limit, **settings}):
            return original(converter, *args, **kwargs)

    return wrapping(
        "Dynamo: recompile an enabled model",
        "an enabled model compiles fewer kinds of call, and misses hooks that are added later",
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
        convert,
        [f"torch._dynamo.config:{x}" for x in ("recompile_limit", *settings)],
    )


def listener_of(compiler: Any, name: str) -> Callable[..., Any] | None:
    """The outermost method of that name on a backend that wraps ours, or is ours."""
    found = (getattr(layer, name, None) for layer in _layers(compiler))
    return next(filter(None, found), None) if is_ours(compiler) else None
