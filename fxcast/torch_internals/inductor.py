"""Inductor's options, disk cache and CUDA graphs."""

import contextlib
import ctypes
import inspect
import operator
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

_CACHEABLE = "unsafe_marked_cacheable_functions"


def _forget_compile_threads() -> None:
    """A forked child that compiles, such as a loader's worker, would wait for its parent's."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_compile_threads)


def backend(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """Inductor as `torch.compile` sets it up, which also checks the mode and the options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def option(name: str, mode: str | None, options: dict[str, Any] | None) -> Any:
    """The value that one of Inductor's options has under this mode and these options."""
    from torch._inductor import config

    chosen = backend(mode, options).config  # type: ignore[attr-defined]
    return chosen.get(name, operator.attrgetter(name)(config))


def has_option(name: object) -> bool:
    from torch._inductor import list_options

    return name in list_options()


def mark_cacheable(inductor: Any, functions: Iterable[str], key: str) -> None:
    """Let an Inductor backend cache graphs that call these functions, and mark it as fxcast's.

    As an option of the backend, this also holds for a backward that is compiled later.
    """
    from torch._inductor import config

    marked = inductor.config.get(_CACHEABLE, getattr(config, _CACHEABLE))
    inductor.config[_CACHEABLE] = marked | dict.fromkeys(("fxcast", *sorted(functions)), key)


def keep_sizes_out_of_cuda_graphs(inductor: Any, op: str) -> None:
    """No CUDA graph of an Inductor backend will hold a kernel whose sizes `op` has found."""
    from torch._inductor import config

    option = "cudagraph_unsafe_unbacked_ops"
    inductor.config[option] = sorted({*inductor.config.get(option, getattr(config, option)), op})


def guarding_floats_of(graph: torch.fx.Graph) -> contextlib.AbstractContextManager[object]:
    """Inductor may fix the value of a float argument, which AOTAutograd's cache would not know."""
    from torch._functorch import config

    reads = (x for x in graph.nodes if x.target == "item" and x.args[0].op == "placeholder")
    if any(isinstance(x.meta.get("example_value"), torch.SymFloat) for x in reads):
        return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)
    return contextlib.nullcontext()


def compiles_for_fxcast() -> bool:
    return "fxcast" in getattr(torch._inductor.config, _CACHEABLE)


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def load_cpp(source: str, flags: Sequence[str], headers: Path) -> tuple[ctypes.CDLL, Path]:
    """A library from the code cache, which builds it once for all processes; and its source."""
    from torch._inductor.codecache import CppCodeCache

    # Finding out which of ATen's vector types work takes several builds, and none is used here.
    takes_hint = "needs_vec_isa" in inspect.signature(CppCodeCache.load_async).parameters
    hint = {"needs_vec_isa": False} if takes_hint else {}
    flags = [*flags, shlex.quote(f"-I{headers}")]
    library = CppCodeCache.load(source, device_type="cpu", extra_flags=flags, **hint)
    return library, Path(library._name).with_suffix(".cpp")


def load_python(source: str) -> tuple[ModuleType, Path]:
    """A module from a file in the code cache, where Triton can read its source; and that file."""
    from torch._inductor.codecache import PyCodeCache

    module = PyCodeCache.load(source)
    return module, Path(module.__file__ or "")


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
