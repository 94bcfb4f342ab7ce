"""Inductor's options, disk cache and CUDA graphs."""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

_CACHEABLE = "unsafe_marked_cacheable_functions"


def backend(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """Inductor as `torch.compile` sets it up, which also checks the mode and the options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def option(name: str, mode: str | None, options: dict[str, Any] | None) -> Any:
    """The value that one of Inductor's options has under this mode and these options."""
    from torch._inductor import config

    chosen = backend(mode, options).config  # type: ignore[attr-defined]
    return chosen.get(name, operator.attrgetter(name)(config))


def mark_cacheable(inductor: Any, functions: Iterable[str], key: str) -> None:
    """Let an Inductor backend cache graphs that call these functions, and mark it as fxcast's.

    As an option of the backend, this also holds for a backward that is compiled later.
    """
    from torch._inductor import config

    marked = inductor.config.get(_CACHEABLE, getattr(config, _CACHEABLE))
    inductor.config[_CACHEABLE] = marked | dict.fromkeys(("fxcast", *sorted(functions)), key)


def compiles_for_fxcast() -> bool:
    return "fxcast" in getattr(torch._inductor.config, _CACHEABLE)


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
