"""Tell fxcast's backend of each frame that Dynamo gives up on, whole or from some line on.

A frame that raises an error, or that has a graph already, is given up for that call alone.
"""

import collections
import contextvars
import dataclasses
import re
import sysconfig
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fxcast.errors import is_library_file
from fxcast.reporting.records import GiveUp
from fxcast.torch_internals import backends, patches

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_ERRORS = ("Observed exception", "Assertion failed on symbolic shapes")
_TOTAL_LIMIT = "accumulated_recompile_limit"
_MOST_FAILURES = 8
"""Failures in a row. Each takes a trace, and the cause may be one that every call has."""


@dataclasses.dataclass
class _Progress:
    """Of one frame's compile, over all its restarts."""

    last_break: Exception | None = None
    rest: GiveUp | None = None


_progress = contextvars.ContextVar[_Progress | None]("fxcast_progress", default=None)
_failures = weakref.WeakKeyDictionary[Any, collections.Counter[CodeType]]()
"""By converter, so that a diagnosis does not count against the compiled model."""
_explained = weakref.WeakSet[CodeType]()
"""The comprehensions in the frames that have been told of."""


def _name_of(code: CodeType) -> str:
    """What follows a graph break is a function of Dynamo's, which is named after the user's."""
    name = getattr(code, "co_qualname", code.co_name)
    return re.sub(r"torch_dynamo_resume_in_(.*?)(_at_\d+)+$", r"\1", name)


def _is_users_file(filename: str) -> bool:
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or is_library_file(filename))


def _place_of(error: Exception, code: CodeType) -> str:
    """The innermost line of the user's, which may be in a function that `code` calls."""
    stack = [x for x in getattr(error, "real_stack", None) or () if _is_users_file(x.filename)]
    if not stack:
        return ""
    file, line, *_ = stack[-1]
    return f" at line {line}" if file == code.co_filename else f" at {file}:{line}"


def _describe(code: CodeType, error: Exception) -> GiveUp:
    kind = str(getattr(error, "gb_type", "") or type(error).__name__)
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if "recompile limit" in cause.lower() or "RecompileLimit" in kind:
        setting = _TOTAL_LIMIT if _TOTAL_LIMIT in str(error) else "recompile_limit"
        configured = str(getattr(torch._dynamo.config, setting))
        stated = re.search(r"currently set to (\d+)", str(error))
        limit = stated[1] if stated else configured
        owner = "torch._dynamo.config." if limit == configured else "torch.compile's "
        reason = f"it reached the recompile limit of {limit}"
        way_out = f"remove the cause, which TORCH_LOGS=recompiles shows, or raise {owner}{setting}"
    elif kind in _ERRORS:
        reason, way_out = (
            "it raised an error while it was traced",
            "check such input before the call",
        )
    else:
        place = " in a loop" if "loop" in kind and "loop" not in cause else ""
        place += _place_of(error, code)
        reason = f"it cannot resume from a graph break{place} ({cause})"
        way_out = "remove the break, which TORCH_LOGS=graph_breaks shows"
    # torch's modules have no frames of their own, and share that of a wrapper.
    is_wrapper = is_library_file(code.co_filename)
    function = "a torch.nn module" if is_wrapper else _name_of(code)
    return GiveUp(function, f"{code.co_filename}:{code.co_firstlineno}", reason, way_out)


def _may_compute(frame: Any) -> bool:
    """Dynamo also gives up on generator expressions, loggers and the like, which lose nothing."""
    values = tree_leaves(list(frame.f_locals.values()))
    return any(isinstance(value, torch.Tensor | torch.nn.Module) for value in values)


def _comprehensions_in(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if isinstance(x, CodeType) and x.co_name in _COMPREHENSIONS]


def _tell(listener: Callable[[GiveUp], None], frame: Any, give_up: GiveUp) -> None:
    """A comprehension is a frame only because its function runs in Python, which has the blame."""
    if frame.f_code not in _explained:
        if not _may_compute(frame):
            return
        listener(give_up)
    _explained.update(_comprehensions_in(frame.f_code))


def _sparing_other_calls(give_up: GiveUp, error: Any, failures: int) -> GiveUp:
    """After one input that it cannot trace, Dynamo would never run a function compiled again."""
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    is_last = failures >= _MOST_FAILURES
    action = FrameAction.RUN_ONLY if is_last else FrameAction.DEFAULT
    error.frame_exec_strategy = FrameExecStrategy(action, FrameAction.DEFAULT)
    if is_last:
        function = f"new graphs for {give_up.function}, after {failures} failures"
        return give_up._replace(function=function)
    return give_up._replace(function=f"a call of {give_up.function}", is_one_call=True)


def _may_serve_other_calls(error: Exception, cache_entry: Any) -> bool:
    has_own_plan = getattr(error, "frame_exec_strategy", None) is not None
    return not has_own_plan and (
        cache_entry is not None or getattr(error, "gb_type", "") in _ERRORS
    )


def _convert(
    convert: Callable[..., Any], converter: Any, frame: Any, *rest: Any, **options: Any
) -> Any:
    listener = backends.listener_of(converter, "gave_up")
    _explained.difference_update(_comprehensions_in(frame.f_code))
    failures = _failures.setdefault(converter, collections.Counter())
    token = _progress.set(progress := _Progress())
    try:
        result = convert(converter, frame, *rest, **options)
    except Exception as error:
        exc = torch._dynamo.exc
        is_soft = isinstance(error, exc.Unsupported | exc.UserError)
        is_raised = converter._one_graph or converter._box.error_on_graph_break
        if listener and not is_raised and (is_soft or torch._dynamo.config.suppress_errors):
            give_up = _describe(frame.f_code, error)
            if is_soft and _may_serve_other_calls(error, cache_entry=rest[0]):
                failures[frame.f_code] += 1
                give_up = _sparing_other_calls(give_up, error, failures[frame.f_code])
            _tell(listener, frame, give_up)
        raise
    finally:
        _progress.reset(token)
    del failures[frame.f_code]
    if listener and progress.rest:
        _tell(listener, frame, progress.rest)
    return result


def _log_break(log: Callable[..., None], tx: Any, code_options: Any, reason: str, exc: Any) -> None:
    if progress := _progress.get():
        progress.last_break = exc
    log(tx, code_options, reason, exc)


def _leave_rest(leave: Callable[..., None], tx: Any, continue_inst: Any) -> None:
    """Dynamo has started again, and stops at the last statement that it can resume from."""
    leave(tx, continue_inst)
    if (progress := _progress.get()) and progress.last_break:
        whole = _describe(tx.f_code, progress.last_break)
        source = f"{tx.f_code.co_filename}:{tx.lineno}"
        progress.rest = whole._replace(function=f"the rest of {whole.function}", source=source)


_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_LOSS = "the report misses the frames that Dynamo gives up on"
PATCHES = (
    patches.wrapping(
        "Dynamo: hear of frames given up",
        f"{_LOSS}, and a function that has raised an error stays uncompiled",
        "torch._dynamo.convert_frame:ConvertFrameAssert.__call__",
        _convert,
        [
            "torch._dynamo.exc:UserError",
            "torch._dynamo.convert_frame:ConvertFrameBox",
            "torch._dynamo.types:FrameExecStrategy",
        ],
    ),
    patches.wrapping(
        "Dynamo: hear of graph breaks", _LOSS, f"{_TRANSLATOR}.log_graph_break", _log_break
    ),
    patches.wrapping(
        "Dynamo: hear of frames left halfway", _LOSS, f"{_TRANSLATOR}.step_graph_break", _leave_rest
    ),
)
