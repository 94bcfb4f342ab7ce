"""What marked regions of a program need from Dynamo.

Nothing here imports Dynamo before it is at work, because decorators run when a library loads.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch

from fxcast.errors import is_library_file
from fxcast.torch_internals.backends import is_ours
from fxcast.torch_internals.patches import Patch

Function = TypeVar("Function", bound=Callable[..., Any])
Instance = TypeVar("Instance")

_eval_frame = torch._C._dynamo.eval_frame


def set_frame_actions(code: CodeType, own: str, callees: str) -> None:
    """Each action is "DEFAULT" or "SKIP"."""
    actions = (getattr(_eval_frame._FrameAction, action) for action in (own, callees))
    _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(*actions))


def never_a_frame(function: Function) -> Function:
    """Let Dynamo inline `function`, and compile what it calls, but never start a graph in it."""
    set_frame_actions(function.__code__, "SKIP", "DEFAULT")
    return function


def untraced(function: Function) -> Function:
    """Between graphs, run `function` and all that it calls as plain Python."""
    set_frame_actions(function.__code__, "SKIP", "SKIP")
    return function


def with_untraced_methods(cls: type[Instance]) -> type[Instance]:
    """`untraced` for each function that a class defines, those of its properties too."""
    for member in vars(cls).values():
        parts = (getattr(member, name, member) for name in ("__func__", "fget", "fset"))
        for function in filter(inspect.isfunction, parts):
            untraced(function)
    return cls


def at_trace_time(function: Function) -> Function:
    """Have Dynamo call `function` while tracing, and take its result as a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def has_a_frame(function: Callable[..., Any]) -> bool:
    """Whether Dynamo starts a graph in it, which it does not for an op or for a library's code."""
    return inspect.isfunction(function) and not is_library_file(function.__code__.co_filename)


def with_own_frame(function: Callable[..., Any], name: str = "call") -> Callable[..., Any]:
    """`function` with a new code object, for which Dynamo keeps graphs and counts recompiles."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    source: Any = function if has_a_frame(function) else call
    # What Dynamo learns about changing sizes, it keeps under the code's name.
    code = source.__code__.replace(co_name=name) if source is call else source.__code__.replace()
    copy = FunctionType(code, source.__globals__, None, source.__defaults__, source.__closure__)
    copy.__kwdefaults__ = source.__kwdefaults__
    return copy


def _translator() -> Any:
    """Dynamo's interpreter, if this thread is compiling a frame."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(module, "tls", None), "current_tx", None)


@at_trace_time
def compiling_for_fxcast() -> bool:
    return is_ours(_translator().output.compiler_fn)


def is_compiling_frame() -> bool:
    """Whether Dynamo, or a backend that it called, is running on this thread."""
    return _translator() is not None


def code_being_compiled() -> CodeType | None:
    return getattr(_translator(), "f_code", None)


@never_a_frame
def frame_callback() -> object:
    return _eval_frame.get_eval_frame_callback()


def frame_self() -> object:
    """The `self` of the frame being compiled. The graph will serve only objects of its class."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import LocalSource

    translator = _translator()
    if "self" not in translator.f_locals or "self" not in translator.f_code.co_varnames:
        return None
    install_guard(LocalSource("self").make_guard(GuardBuilder.TYPE_MATCH))
    return translator.f_locals["self"]


def value_at(source: Any) -> object:
    """What a source of Dynamo's leads to in this frame. None if only a guard's helpers can tell."""
    output = _translator().output
    try:
        return source.get_value({"L": output.local_scope, "G": output.global_scope}, {}, {})
    except Exception:
        return None


def guard_on(module: str, *path: str) -> None:
    """Make the frame being compiled depend on the plain value at `module.path`."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = _translator().import_source(module)
    for name in path:
        source = AttrSource(source, name)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def tracing_as_marks(name: str, factory: Callable[[], object], marks: dict[str, object]) -> Patch:
    """Has Dynamo trace `with factory():` by writing `marks` into the nodes of the block.

    At a graph break in the block it enters the real context manager, and then resumes tracing.
    With any context manager that it does not know, it would give up on the whole function.
    """
    return Patch(
        f"Dynamo: trace {name}",
        f"a function that uses {name} is not compiled",
        functools.partial(_trace_as_marks, factory, marks),
        [
            "torch._dynamo.trace_rules:get_torch_obj_rule_map",
            "torch._dynamo.trace_rules:torch_name_rule_map",
            "torch._dynamo.variables.ctx_manager:ContextWrappingVariable.set_cleanup_hook",
        ],
    )


def _trace_as_marks(
    factory: Callable[[], object], marks: dict[str, object], undo: contextlib.ExitStack
) -> None:
    from torch._dynamo import trace_rules, variables
    from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

    class Block(ContextWrappingVariable):
        def enter(self, tx: Any) -> Any:
            stack = contextlib.ExitStack()
            stack.enter_context(torch.fx.traceback.annotate(marks))
            stack.enter_context(torch.fx.traceback.preserve_node_meta())
            self.set_cleanup_hook(tx, stack.close)
            return variables.ConstantVariable.create(None)

        def module_name(self) -> str:
            return factory.__module__

        def fn_name(self) -> str:
            return factory.__name__

    class Factory(variables.UserFunctionVariable):
        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            return Block(target_values=())

    # `init_process_group` has Dynamo make its map of objects anew, from the names.
    by_name: dict[str, Any] = {f"{factory.__module__}.{factory.__name__}": Factory}
    trace_rules.torch_name_rule_map.append(by_name)
    undo.callback(trace_rules.torch_name_rule_map.remove, by_name)
    trace_rules.get_torch_obj_rule_map()[factory] = Factory
    undo.callback(lambda: trace_rules.get_torch_obj_rule_map().pop(factory))


def learn_torch_functions() -> None:
    """Have Dynamo list torch's functions now, while none is ours. It keeps that list."""
    from torch._dynamo import trace_rules

    trace_rules.get_torch_obj_rule_map()
    trace_rules.get_tensor_method()
    torch.overrides.get_overridable_functions()
