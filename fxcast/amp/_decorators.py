"""Running a function, or a block of code, under a rule.

Dynamo inlines a wrapper and marks the nodes that come from inside it. If the function breaks the
graph, the wrapper runs as plain Python and sets the ambient rule, which each graph inside is
guarded on.
"""

import contextlib
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx, nn

from fxcast import errors
from fxcast.amp import _eager, _untraced_kernels
from fxcast.policy import rules
from fxcast.torch_internals import autograd_functions, backends, fx_graphs, patches, regions

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_NORMS_WITH_STATISTICS = ("batch_norm", "instance_norm")


def half_function(function: Function) -> Function:
    """Run `function` in half precision."""
    return under_rule(function, "half")


def float_function(function: Function) -> Function:
    """Run `function` in float32."""
    return under_rule(function, "float")


def promote_function(function: Function) -> Function:
    """Run `function` in the widest dtype among its floating arguments."""
    return under_rule(function, "promote")


@regions.never_a_frame
def disable_casts() -> "_NoCasts":
    """Insert no casts in a `with` block or a decorated function, whatever rules it meets."""
    if torch.compiler.is_dynamo_compiling():
        _teach_dynamo()
    return _no_casts()


@regions.untraced
def _no_casts() -> "_NoCasts":
    return _NoCasts()


@regions.at_trace_time
def _teach_dynamo() -> None:
    patches.install(_TRACE_NO_CASTS)


def _marks(rule: str) -> dict[str, object]:
    return {rules.OFF_KEY: True} if rule == "off" else {rules.KEY: rule}


_TRACE_NO_CASTS = regions.tracing_as_marks("disable_casts", _no_casts, _marks("off"))


class _NoCasts:
    def __init__(self) -> None:
        self.entered: list[_Region] = []

    @regions.untraced
    def __enter__(self) -> None:
        self.entered.append(_Region("off"))

    @regions.untraced
    def __exit__(self, *exception: object) -> None:
        self.entered.pop().leave()

    def __call__(self, function: Function) -> Function:
        return under_rule(function, "off", cast_args=False)


class _Region:
    """A stretch of plain Python that runs under a rule."""

    @regions.untraced
    def __init__(self, rule: str, callback: object = None) -> None:
        self.outer = rules.ambient.rule
        self.rule = rules.ambient.rule = "off" if self.outer == "off" else rule
        self.graph = fx_graphs.graph_being_traced()
        self.length = len(self.graph.nodes) if self.graph else 0
        # A graph break must not change the dtypes of a compiled program.
        self.is_planned = self.rule == "half" and backends.is_ours(callback)
        self.patches = contextlib.ExitStack()
        if self.is_planned:
            self.patches.enter_context(_untraced_kernels.PATCH.held())

    @regions.untraced
    def leave(self) -> None:
        rules.ambient.rule = self.outer
        self.patches.close()
        if self.graph:
            added = max(len(self.graph.nodes) - self.length, 0)
            rules.mark(itertools.islice(reversed(self.graph.nodes), added), self.rule)


@regions.untraced
def under_rule(
    function: Function, rule: str, *, cast_args: bool = True, replaces_op: bool = False
) -> Function:
    """`replaces_op` says that the result takes the place of one of torch's own functions."""
    if not callable(function):
        raise TypeError(f"{rule}_function takes a function, got {function!r}")
    if issubclass(function if isinstance(function, type) else type(function), nn.Module):
        raise TypeError(
            f"{rule}_function would hide this module's parameters. Decorate its forward, or use "
            "register_float_module, or the options half_modules and float_modules"
        )
    name = getattr(function, "__qualname__", None) or repr(function)
    compilable = function if regions.has_a_frame(function) else regions.with_own_frame(function)
    is_kernel = autograd_functions.is_apply(function)

    @regions.never_a_frame
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            eager_semantics = cast_args and not _planned_or_off(rule)
            if eager_semantics and _eager.session.handle and rules.ambient.rule != "off":
                args, kwargs = _eager.cast_traced(rule, (args, kwargs))
            with torch.fx.traceback.annotate(_marks(rule)):
                return function(*args, **kwargs)

        callback = regions.frame_callback()
        if replaces_op and _called_by_compiler():
            return function(*args, **kwargs)
        region = _Region(rule, callback)
        try:
            cast = _cast(region, name, (args, kwargs)) if cast_args else None
            args, kwargs = cast.arguments if cast else (args, kwargs)
            call = _untraced_kernels.in_half(function, callback) if is_kernel else function
            result = (compilable if callback and call is function else call)(*args, **kwargs)
            if cast:
                cast.write_back(has_statistics=name.endswith(_NORMS_WITH_STATISTICS))
            return result
        finally:
            region.leave()

    wrapper.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    vars(wrapper)[rules.KEY] = rule
    # An op's attributes are its state, and not the wrapper's to share.
    updated = ("__dict__",) if inspect.isfunction(function) else ()
    return functools.update_wrapper(wrapper, function, updated=updated)  # type: ignore[return-value]


@regions.at_trace_time
def _planned_or_off(rule: str) -> bool:
    """Only half is left to the planner, which never casts what the program holds in half."""
    marks = fx.traceback.get_current_meta().get("custom", {})
    return (rule == "half" and regions.compiling_for_fxcast()) or rules.OFF_KEY in marks


@regions.untraced
def _cast(region: _Region, name: str, arguments: Any) -> _eager.CastArguments | None:
    handle = _eager.session.handle
    if handle is None or region.is_planned or region.rule == "off":
        return None
    if fx_graphs.is_symbolic_tracing():
        return None
    cast = _eager.CastArguments(region.rule, arguments)
    for source, result, *_ in cast.casts.values() if handle.verbose else ():
        change = f"{source.dtype} -> {result.dtype}"
        print(f"{errors.printable(name)}: {change}, shape {tuple(source.shape)}")
    return cast


@regions.untraced
def _called_by_compiler() -> bool:
    """Graphs, kernels and compilers also find torch's functions by name, and mean the original."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    caller = frame.f_code.co_filename
    return (
        caller.startswith((_PACKAGE, "<eval_with_key>"))
        or "torchinductor" in caller
        or regions.is_compiling_frame()
    )
