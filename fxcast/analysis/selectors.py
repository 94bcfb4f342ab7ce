"""Whether a module rule or a pin speaks of a module."""

import unicodedata
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from fxcast.policy import Pin
from fxcast.policy.names import family, qualified

Selector = type[nn.Module] | str
"""An item of `half_modules` or `float_modules`."""


class Scope(NamedTuple):
    """One name of a node's module, with every module around it."""

    name: str
    classes: tuple[type | str, ...]
    """Export records the names of classes instead."""

    def matches(self, rule: Selector, may_name_class: bool = True) -> bool:
        if not isinstance(rule, str):
            return any(
                issubclass(cls, rule) if isinstance(cls, type) else cls in _class_names(rule)
                for cls in self.classes
            )
        if any(fnmatchcase(_composed(name), _composed(rule)) for name in lineage(self.name)):
            return True
        return may_name_class and any(
            _abbreviates(rule, name)
            for cls in self.classes
            for name in (map(qualified, cls.__mro__) if isinstance(cls, type) else [cls])
        )


def _composed(name: str) -> str:
    """An editor may store an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _class_names(root: type) -> set[str]:
    return {name for cls in family(root) for name in (qualified(cls), cls.__name__)}


def _abbreviates(rule: str, class_name: str) -> bool:
    """As "torch.nn.Linear", "nn.Linear" and "Linear" do "torch.nn.modules.linear.Linear"."""
    (*packages, last), (*path, name) = rule.split("."), class_name.split(".")
    remaining = iter(path)
    return last == name and all(package in remaining for package in packages)


def lineage(name: str) -> list[str]:
    """The names of a module and of all that are around it, the model's first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def is_pinned_module(name: str, pin: Pin, modules: Collection[str]) -> bool:
    """A pin also holds when a part of its model is compiled, or a wrapper around it."""
    pinned = pin.module if pin.module in modules else _composed(pin.module)
    if pinned in modules or name == pinned:
        return name == pinned
    return not name or pinned.endswith(f".{name}") or name.endswith(f".{pinned}")


def describe(rule: Selector | Pin) -> str:
    if isinstance(rule, Pin):
        return f"that pins {rule.op} in {rule.module!r} {rule.code}".strip()
    return repr(getattr(rule, "__name__", rule))
