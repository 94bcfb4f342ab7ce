"""The rules that `fxcast.amp` has been given, and how a node carries one.

A rule is "half", "float" or "promote", and the innermost wins. "off" is `disable_casts`, and wins
over every rule inside it.
"""

import operator
import threading
from collections.abc import Iterable

import torch
from torch import nn
from torch.fx import Node

KEY = "fxcast"
# A key of its own, which the mark of a rule inside the region does not overwrite.
OFF_KEY = "fxcast_off"


class _Ambient(threading.local):
    """The rule of the Python code that is running. It carries a rule across a graph break."""

    rule = ""


class Registry:
    """The rules that are found in a graph by a node's target or module."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.targets: dict[object, str] = {}
        self.float_modules: tuple[type[nn.Module], ...] = ()
        self._patches: dict[str, str] = {}
        self.originals: dict[object, object] = {}
        self._sign()

    def add_op(self, owner: object, name: str, rule: str) -> None:
        """Put `owner.name` under a rule, as each kind of graph spells it."""
        spellings = [name if owner is torch.Tensor else getattr(owner, name)]
        if name.startswith("__"):
            spellings.append(getattr(operator, name, None))
        if not hasattr(spellings[0], "overloads"):
            exported = name.removeprefix("__").removesuffix("__")
            spellings.append(getattr(torch.ops.aten, exported, None))
        self.targets.update({target: rule for target in spellings if target is not None})
        self._sign()

    def add_patch(self, owner: object, name: str, rule: str) -> None:
        """Dynamo does not guard on methods, and would not see that one has been wrapped."""
        self._patches[f"{id(owner)}.{name}"] = rule
        self._sign()

    def add_float_module(self, module_class: type[nn.Module]) -> None:
        if module_class not in self.float_modules:
            self.float_modules += (module_class,)
        self._sign()

    def _sign(self) -> None:
        # Graphs are guarded on this. Unlike a counter, it finds the old graphs after a reset.
        rules = [*self.targets.items(), *((kind, "float") for kind in self.float_modules)]
        rules += self._patches.items()
        self.signature = ", ".join(sorted(f"{target}: {rule}" for target, rule in rules))


ambient = _Ambient()
registry = Registry()


def of(node: Node) -> str | None:
    return node.meta.get("custom", {}).get(KEY)


def mark(nodes: Iterable[Node], rule: str) -> None:
    """Put nodes under a rule that encloses any they already have."""
    for node in nodes:
        if rule == "off" or KEY not in node.meta.get("custom", {}):
            set_rule(node, rule)


def set_rule(node: Node, rule: str) -> None:
    # A new dict, because copies of a graph share the old one.
    node.meta["custom"] = {**node.meta.get("custom", {}), KEY: rule}
