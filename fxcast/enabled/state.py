"""Which enabled model this thread is in."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxcast.analysis.autocast import Region
from fxcast.pipeline import callers_autocast
from fxcast.torch_internals import modes, regions

if TYPE_CHECKING:
    from fxcast.enabled.products import Product
    from fxcast.enabled.session import Session

Watcher = Callable[["Product", Sequence[Any]], Any]
"""Gives the result of a product in uncompiled code, from its operands."""


@dataclasses.dataclass(slots=True)
class Running:
    """One call of a method of an enabled module."""

    session: "Session"
    module: nn.Module
    method: str
    autocast_depth: int
    """At the outermost call. The blocks around that one are not the model's own."""
    may_compile: bool
    expects_dynamo: bool
    """If Dynamo is off in spite of this, the code asked not to be compiled."""

    def disables_autocast(self) -> bool:
        is_on = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        return modes.autocast_depth() > self.autocast_depth and not is_on


class _Current(threading.local):
    running: Running | None = None
    watcher: Watcher | None = None
    """While a model is diagnosed."""
    is_in_graph = False

    @property
    def disables_autocast(self) -> bool:
        return self.running is not None and self.running.disables_autocast()

    def region(self) -> Region | None:
        """The autocast block around the code that runs now."""
        # An entry is not compiled where autocast is disabled, and the guard takes microseconds.
        code = regions.code_being_compiled()
        if code and self.running and id(code) not in self.running.session.entry_codes:
            regions.guard_on(__name__, "current", "disables_autocast")
        return Region("cpu", enabled=False) if self.disables_autocast else callers_autocast()

    def is_planned(self) -> bool:
        """Whether the ops that run now are a graph's, for real or while it is compiled."""
        return self.is_in_graph or regions.is_compiling_frame()


current = _Current()
