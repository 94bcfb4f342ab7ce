"""Leave out what torch puts around each call of a graph, which takes as long as a small one does.

What AOTAutograd's wrappers do for a graph is settled when it is compiled. So if on its first call
they only hand the arguments in and the results out, as for most graphs in inference, later calls
can go around them.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxcast.torch_internals import backends, dispatcher, patches


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_unmarked(result: Any) -> bool:
    """The wrappers give results their history, and mark their dynamic sizes for later graphs."""
    return not isinstance(result, torch.Tensor) or not (result.requires_grad or vars(result))


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), dispatcher.any_autocast_enabled()


def _watch(compiled: Callable[..., Any], graph: Any, args: Sequence[Any]) -> tuple[Any, bool]:
    """The results of a call, and whether the wrappers were idle in it."""
    code, calls, modes = graph.current_callable, [], _modes()

    def watched(inputs: list[Any]) -> Any:
        is_as_given = _are_same(inputs, args) and _modes() == modes
        calls.append((is_as_given, code(inputs)))
        return calls[-1][1]

    graph.current_callable = watched
    try:
        results = compiled(*args)
    finally:
        graph.current_callable = code
    was_idle = len(calls) == 1 and calls[0][0] and _are_same(calls[0][1], results)
    return results, was_idle and _modes() == modes and all(map(_is_unmarked, results))


def without_idle_wrappers(compiled: Callable[..., Any]) -> Callable[..., Any]:
    graph = inspect.unwrap(compiled)
    # The wrappers tell autograd of writes to inputs.
    if not hasattr(graph, "current_callable") or getattr(graph, "mutated_inputs", True):
        return compiled
    first_call, are_idle = iter([True]), False

    def run(*args: Any) -> Any:
        nonlocal are_idle
        if are_idle and not dispatcher.needs_dispatcher():
            return graph.current_callable([*args])
        if not next(first_call, False):
            return compiled(*args)
        results, are_idle = _watch(compiled, graph, args)
        return results

    return run


def _without_profiler_mark(write_call: Callable[..., Any], codegen: Any, fn_name: str) -> Any:
    if not backends.is_ours(codegen.tx.output.compiler_fn):
        return write_call(codegen, fn_name)
    with torch._dynamo.config.patch(record_runtime_overhead=False):
        return write_call(codegen, fn_name)


NO_PROFILER_MARK = patches.wrapping(
    "Dynamo: no profiler mark before a graph",
    "each call of a graph takes a few microseconds longer",
    "torch._dynamo.codegen:PyCodegen.make_call_generated_code",
    _without_profiler_mark,
    ["torch._dynamo.config:record_runtime_overhead"],
)
