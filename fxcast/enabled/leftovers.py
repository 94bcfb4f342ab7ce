"""The torch function mode that finds the products in code which Dynamo does not compile."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxcast.analysis.replanning import is_planned
from fxcast.enabled import autocast_queries, mixed_dtypes
from fxcast.enabled.products import Call, Product, describe
from fxcast.enabled.state import Running, Watcher, current
from fxcast.errors import is_library_file
from fxcast.policy import lists, names, rules
from fxcast.torch_internals import aten, modes, nn_modules, patches, regions

Function = Callable[..., Any]

_PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
# A number that changes from call to call, such as `alpha`, makes another product each time.
_MOST_PRODUCTS_A_MODULE = 256
_is_library_file = functools.cache(is_library_file)


@functools.lru_cache(maxsize=4096)
def _op_name(function: Function) -> str:
    """Empty for an op that the mode leaves alone. fxcast's own have been planned already."""
    name, operator = names.canonical(names.spelling(function)), aten.operator_name(function)
    if operator and operator.startswith("fxcast::") and name != "sru":
        return ""
    return name if name in mixed_dtypes.RECONCILED or name == "sru" or "::" in name else ""


def _may_be_half(function: Function, name: str) -> bool:
    """A custom op can be half only by a rule."""
    rule = rules.ambient.rule or rules.registry.targets.get(function)
    return rule == "half" if "::" in name else name in lists.WITH_PRODUCTS


def _caller() -> tuple[nn.Module | None, str, int]:
    """The innermost module that was called since the last entry, and the user's innermost line."""
    frame, module, file, line = inspect.currentframe(), None, "", 0
    while frame and (module is None or not file):
        if not file and not _is_library_file(frame.f_code.co_filename):
            file, line = frame.f_code.co_filename, frame.f_lineno
        if module is None and frame.f_code is call_in.__code__:
            module = frame.f_locals["running"].module
        elif module is None:
            module = nn_modules.called_in(frame)
        frame = frame.f_back
    return module, file, line


def _product(call: Call, module: nn.Module | None, running: Running | None) -> Product:
    if running is None:
        from fxcast.torch_internals.frames import running_modules

        return Product(call, running_modules()[0], module)
    assert module is not None
    known = running.session.products.setdefault(module, {})
    if (product := known.get(call)) is None:
        if len(known) == _MOST_PRODUCTS_A_MODULE:
            known.clear()
        product = known[call] = Product(call, running.session.model, module)
    return product


@regions.untraced
def _intercept(function: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    running, watcher, name = current.running, current.watcher, _op_name(function)
    if not name or current.is_planned() or not _PLAIN_TYPES.issuperset(types):
        return function(*args, **kwargs)
    if running is not None and name in mixed_dtypes.RECONCILED:
        args, kwargs = mixed_dtypes.reconcile(name, args, kwargs)
    if not _may_be_half(function, name):
        return function(*args, **kwargs)
    module, file, line = _caller()
    if is_planned(module):
        return function(*args, **kwargs)
    region = current.region()
    operands: list[Any] = []
    arguments = describe((args, tuple(kwargs.items())), operands)
    rule, registered = rules.ambient.rule, rules.registry.signature
    product = _product(
        Call(function, arguments, file, line, rule, registered, region), module, running
    )
    if watcher is not None:
        return watcher(product, operands)
    assert running is not None
    return product.run(running.session.options.policy, operands)


class _Leftovers(TorchFunctionMode):
    @regions.never_a_frame
    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return _intercept(function, types, args, kwargs or {})


_MODE = _Leftovers()
PATCH = modes.hiding_from_dynamo(_MODE)


@regions.untraced
def call_in(running: Running, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    outer, was_in_graph, was_active = current.running, current.is_in_graph, modes.is_active(_MODE)
    try:
        current.running, current.is_in_graph = running, False
        if not was_active:
            modes.push(_MODE)
        if outer is None:
            autocast_queries.ANSWERS.hold()
        result = function(*args, **kwargs)
        _leave(outer, was_in_graph, was_active)
    except BaseException:  # Not `finally`, which Ctrl-C could cut short.
        _leave(outer, was_in_graph, was_active)
        raise
    return result


def _leave(outer: Running | None, was_in_graph: bool, was_active: bool) -> None:
    """Right however much of a call was set up, or has been undone."""
    current.running, current.is_in_graph = outer, was_in_graph
    if not was_active and modes.is_active(_MODE):
        modes.pop()
    if outer is None:
        autocast_queries.ANSWERS.release()


@regions.untraced
def resumed_in(running: Running, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """A generator's body runs after its method has returned, and its consumer in between."""
    resume: Function = generator.send
    given: Any = None
    entered: list[TorchFunctionMode] = []

    def resume_in_own_modes() -> Any:
        outer = modes.depth()
        while entered:
            modes.push(entered.pop())
        try:
            return resume(given)
        finally:
            while modes.depth() > outer and not modes.is_innermost(_MODE):
                entered.append(modes.pop())

    while True:
        try:
            item = call_in(running, resume_in_own_modes, (), {})
        except StopIteration as end:
            return end.value
        try:
            resume, given = generator.send, (yield item)
        except BaseException as error:
            resume, given = generator.throw, error


def unwatched(graph: Function) -> Function:
    """A graph's products have been planned, and its kernels are slower under any mode."""

    def run(*inputs: Any) -> Any:
        was_in_graph, current.is_in_graph = current.is_in_graph, True
        if is_popped := modes.is_innermost(_MODE):
            modes.pop()
        try:
            return graph(*inputs)
        finally:
            if is_popped:
                modes.push(_MODE)
            current.is_in_graph = was_in_graph

    return run


@contextlib.contextmanager
def watched_by(watcher: Watcher, everywhere: bool) -> Iterator[None]:
    """Hand `watcher` the uncompiled products of enabled models, or those of any code."""
    patches.install(PATCH)
    outer, current.watcher = current.watcher, watcher
    try:
        with _MODE if everywhere and not modes.is_active(_MODE) else contextlib.nullcontext():
            yield
    finally:
        current.watcher = outer
