"""Compile for a while with a backend of our own, and leave Dynamo as it was.

Every graph that Dynamo keeps counts towards its frame's recompile limit, and every shape that it
has seen makes later graphs dynamic. `torch.compiler.reset` would drop the user's graphs too, and
`torch.compiler.set_stance` would force the backend on threads that serve other models.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.guards import CheckFunctionManager

from fxcast.torch_internals import backends, patches

_EVAL_FRAME = "torch._dynamo.eval_frame"

one_at_a_time = threading.RLock()
"""For whatever changes torch's settings for the whole process, and then puts them back."""


@dataclasses.dataclass
class _Isolation:
    forced: Callable[..., Any] | None
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    compiled_elsewhere: set[int] = dataclasses.field(default_factory=set)
    """The `id` of each code object whose cache another thread may be writing to."""


_open: list[_Isolation] = []


def _own() -> _Isolation | None:
    return next((x for x in _open[::-1] if x.thread == threading.get_ident()), None)


def _choose_callback(from_stance: Callable[[Any], Any], callback: Any) -> Any:
    if (own := _own()) is None:
        return from_stance(callback)
    if own.forced is None or callback in (False, None):
        return callback
    return eval_frame._create_wrapped_callback(eval_frame.get_compiler_fn(own.forced))


def _skips_guards(from_stance: Callable[[], bool]) -> bool:
    return _own() is None and from_stance()


def _apply_stance(undo: contextlib.ExitStack) -> None:
    patches.wrap(undo, f"{_EVAL_FRAME}._callback_from_stance", _choose_callback)
    patches.wrap(undo, f"{_EVAL_FRAME}._is_skip_guard_eval_unsafe_stance", _skips_guards)


def _note_frame(
    convert: Callable[..., Any], converter: Any, frame: Any, *rest: Any, **options: Any
) -> Any:
    for isolation in _open[:]:
        if isolation.thread != threading.get_ident():
            isolation.compiled_elsewhere.add(id(frame.f_code))
    return convert(converter, frame, *rest, **options)


_STANCE = patches.Patch(
    "Dynamo: a stance for one thread",
    "an inspection misses the parts of a model that are compiled on their own",
    _apply_stance,
    [f"{_EVAL_FRAME}:_create_wrapped_callback", f"{_EVAL_FRAME}:get_compiler_fn"],
)
_OTHER_THREADS = patches.wrapping(
    "Dynamo: see other threads compile",
    "no other thread may compile during an inspection",
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
    _note_frame,
)


def _codes() -> list[CodeType]:
    return list(filter(None, (reference() for reference in convert_frame.input_codes.seen)))


def _retire(guards: Any) -> None:
    """A single entry cannot be removed. One that was made for another object is not counted."""
    # How an entry is found changes between versions, and only this method always knows.
    owner: Any = SimpleNamespace(guard_manager=guards)
    CheckFunctionManager.invalidate(owner, "fxcast's inspection of the model")
    if owner.guard_manager is not guards:
        owner.guard_manager.id_matched_objs = {"": object}


def _forget(code: CodeType, backend: object, is_new: bool, isolation: _Isolation) -> None:
    entries = _debug_get_cache_entry_list(code)
    own = [x.guard_manager for x in entries if backends.leads_to(x.backend, backend)]
    # A frame that was given up on has no entry, and would never be tried again.
    is_only_ours = len(own) == len(entries) and (is_new or bool(own))
    if is_only_ours and id(code) not in isolation.compiled_elsewhere:
        reset_code(code)
    else:
        for guards in own:
            _retire(guards)


@contextlib.contextmanager
def isolated(
    backend: Callable[..., Any], is_forced: bool = True, spare_graphs: int = 0
) -> Iterator[None]:
    """If it `is_forced`, this thread uses `backend` even for code that was compiled for another."""
    patches.install(_OTHER_THREADS)
    config, isolation = torch._dynamo.config, _Isolation(backend if is_forced else None)
    limit = config.accumulated_recompile_limit + spare_graphs
    with one_at_a_time, _STANCE.held():
        with convert_frame.compile_lock:
            earlier = {id(code): code for code in _codes()}
            shapes, pgo._CODE_STATE = pgo._CODE_STATE, None
        _open.append(isolation)
        try:
            with (
                config.patch(recompile_limit=limit, accumulated_recompile_limit=limit),
                # On a GPU, backward would recompute a checkpoint in another thread.
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
        finally:
            try:
                with convert_frame.compile_lock:
                    pgo._CODE_STATE = shapes
                    for code in _codes():
                        _forget(code, backend, id(code) not in earlier, isolation)
            finally:
                _open.pop()
