"""Compile for a while with a backend of our own, and leave Dynamo as it was.

Every graph that Dynamo keeps counts towards its frame's recompile limit, and every shape that it
has seen makes later graphs dynamic. `torch.compiler.reset` would drop the user's graphs too.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, pgo
from torch._dynamo.guards import CheckFunctionManager


def _guards_by_code() -> Iterator[tuple[CodeType, list[Any]]]:
    for reference in convert_frame.input_codes.seen:
        if (code := reference()) is not None:
            yield code, [entry.guard_manager for entry in _debug_get_cache_entry_list(code)]


def _retire(guards: Any) -> None:
    """A single entry cannot be removed. One that was made for another object is not counted."""
    # How an entry is found changes between versions, and only this method always knows.
    owner: Any = SimpleNamespace(guard_manager=guards)
    CheckFunctionManager.invalidate(owner, "fxcast's inspection of the model")
    if owner.guard_manager is not guards:
        owner.guard_manager.id_matched_objs = {"": object}


@contextlib.contextmanager
def isolated(backend: Callable[..., Any]) -> Iterator[None]:
    """Inside, all compiled code uses `backend`, even code that was compiled for another."""
    earlier = {id(guards): guards for _, entries in _guards_by_code() for guards in entries}
    seen = {id(code): code for code, _ in _guards_by_code()}
    shapes, pgo._CODE_STATE = pgo._CODE_STATE, None
    config = torch._dynamo.config
    try:
        with (
            config.patch(recompile_limit=config.accumulated_recompile_limit),
            torch.compiler.set_stance("default", force_backend=backend),
        ):
            yield
    finally:
        pgo._CODE_STATE = shapes
        for code, entries in _guards_by_code():
            added = [guards for guards in entries if id(guards) not in earlier]
            # A frame that was given up on has no entry, and would never be tried again.
            if (added and len(added) == len(entries)) or not (entries or id(code) in seen):
                reset_code(code)
            else:
                for guards in added:
                    _retire(guards)
