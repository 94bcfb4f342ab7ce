"""Recognise the attributes with which `enable` shadows a module's methods."""

import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

_MARK = "fxcast_shadow"


class Shadow(NamedTuple):
    """Kept on a function that shadows an attribute. `functools.wraps` copies it to others."""

    function: Callable[..., Any]
    session: Any
    name: str
    replaced: Any
    """The instance's own attribute, if it had one."""

    def attach(self) -> None:
        vars(self.function)[_MARK] = self


def shadow_of(attribute: Any) -> Shadow | None:
    function = attribute.__func__ if isinstance(attribute, types.MethodType) else attribute
    shadow = vars(function).get(_MARK) if inspect.isfunction(function) else None
    return shadow if shadow and shadow.function is function else None


def has_own_forward(module: nn.Module) -> bool:
    """Whether the user has put another in the place of its class's."""
    forward = vars(module).get("forward")
    return (shadow.replaced if (shadow := shadow_of(forward)) else forward) is not None
