"""Whether a module rule or a pin speaks of a module."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.cells.call import CELL_OF
from fxcast.policy import Pin, Policy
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


def covers(
    pin: Pin, op: str, name: str, lines: Sequence[str], is_named_by: Callable[[str, Pin], bool]
) -> bool:
    """A wrapper such as LoRA moves a layer inside itself, and calls it from its own line."""
    # A chain of cells is one sequence op for a long input, and a cell for a single step.
    if CELL_OF.get(pin.op, pin.op) != CELL_OF.get(op, op):
        return False
    code = lines[-1] if lines else ""
    if not pin.module and code and pin.code == code:
        return True
    if is_named_by(name, pin):
        return not code or pin.code in ("", code)
    is_inside = pin.module and any(is_named_by(x, pin) for x in lineage(name)[1:-1])
    return bool(is_inside) and (not code or pin.code in ("", *lines))


def rules_of(policy: Policy) -> tuple[Selector | Pin, ...]:
    """All in a policy that can tell two modules of one class apart."""
    return *policy.half_modules, *policy.float_modules, *policy.pins


def why_float(
    node: Node,
    policy: Policy,
    module_rule: Selector | None,
    pin_of: Callable[[str, Sequence[str], Iterable[Pin]], Pin | None],
) -> str:
    """Why a policy keeps a node in float32, if it does. `pin_of` takes an op and its lines."""
    if policy.blacklist and any(op in policy.blacklist for op in nodes.names_for_lists(node)):
        return "policy blacklist"
    ops = nodes.names_for_pins(node) if policy.pins else ()
    pins = (pin_of(op, nodes.source_lines(node), policy.pins) for op in ops)
    rule = module_rule or next(filter(None, pins), None)
    return float_reason(rule) if rule else ""


def float_reason(rule: Selector | Pin) -> str:
    if isinstance(rule, Pin):
        return f"pinned: {rule.reason}" if rule.reason else "pinned"
    return f"float module {label(rule)}"


def label(rule: Selector) -> str:
    return rule if isinstance(rule, str) else rule.__name__


def describe(rule: Selector | Pin) -> str:
    if isinstance(rule, Pin):
        return f"that pins {rule.op} in {rule.module!r} {rule.code}".strip()
    return repr(getattr(rule, "__name__", rule))
