"""Answer yes to a guard that asks whether autocast is on, in an enabled model's uncompiled code."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from fxcast.analysis import guards
from fxcast.enabled.state import current
from fxcast.torch_internals import dispatcher, patches, regions


def _askers(frame: FrameType | None) -> Iterator[guards.Asker]:
    while frame is not None:
        look_up = functools.partial(_look_up, frame)
        yield guards.Asker(frame.f_code, frame.f_lineno, look_up, frame.f_code.co_varnames)
        frame = frame.f_back


def _look_up(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name, frame.f_globals.get(name))


@regions.untraced
def _is_guard(query: str) -> bool:
    frame, running = inspect.currentframe(), current.running
    if running is None or current.is_planned() or not (frame and frame.f_back):
        return False
    return guards.is_guard(query, _askers(frame.f_back.f_back), lambda: running.session.model)


def _answering(query: Callable[..., Any]) -> Callable[..., Any]:
    @regions.untraced
    def ask(*args: Any, **kwargs: Any) -> Any:
        truth = query(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or dispatcher.any_autocast_enabled():
            return truth
        return guards.QUERIES[query.__name__] if _is_guard(query.__name__) else truth

    return functools.wraps(query)(ask)


ANSWERS = patches.Swap(torch, {name: _answering(getattr(torch, name)) for name in guards.QUERIES})
"""Held while an enabled model runs. A function mode is not told of these queries."""
