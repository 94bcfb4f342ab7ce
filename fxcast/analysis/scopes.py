"""Which of the user's modules a node belongs to, and whether a module rule covers it.

After a graph break Dynamo knows only the frame's own module, and the graph may serve every
instance of that class. So a node can have several names.
"""

import collections
import copy
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fxcast.analysis.selectors import Scope, Selector, covers, is_pinned_module, lineage
from fxcast.policy import Pin, Policy
from fxcast.torch_internals import fakes

_VARIABLE = re.compile(r"^[LG]\['[^']*'\]")
_ACCESS = re.compile(r"\._modules|getattr\(|\)|, |\['?|'?\]|'")


def _dotted(path: str) -> str:
    """`L['self']._modules['a'][0]` as `a.0`."""
    path = _VARIABLE.sub("", path.replace("getattr(", ""))
    return ".".join(filter(None, _ACCESS.sub(".", path).split(".")))


def _callers(node: Node) -> list[int]:
    """The `id` of each module whose call Dynamo traced into, the innermost last."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack") or {})
    return [int(key) for key in keys if key.isdigit()]


def _innermost_class(stack: dict[str, Any]) -> type | str | None:
    return next((cls for _, cls in reversed(stack.values())), None)


class Move(NamedTuple):
    """A body was traced in the module named `old`, and is called for `new`."""

    old: str
    new: str


class Scopes:
    def __init__(
        self, root: nn.Module | None, frame: nn.Module | None = None, is_exact: bool = False
    ) -> None:
        """`root` is the model that the user compiled; `frame`, the module that Dynamo is in.

        With `is_exact`, the graph serves that one module, and nothing outside `root` is to be cast.
        """
        self.root, self.frame, self.is_exact = root, frame, is_exact
        self._modules = dict(root.named_modules(remove_duplicate=False)) if root is not None else {}
        self._names = collections.defaultdict(list)
        for name, module in self._modules.items():
            tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
            for owned in (module, *tensors):
                self._names[id(owned)].append(name)
        self._frame_names = self._names.get(id(frame)) or [""]
        twins = [name for name, module in self._modules.items() if type(module) is type(frame)]
        self._twins = [] if is_exact else twins if frame is not root and twins else [""]
        self._frame_class: tuple[type | str, ...] = () if frame is None else (type(frame),)
        if isinstance(root, GraphModule):
            # All that `symbolic_trace` keeps of the model's class is its name.
            self._frame_class += (type(root).__name__,)
        self._found: dict[Any, list[Scope]] = {}
        self._matched: set[Selector | Pin] = set()
        self._names_modules: dict[Selector, bool] = {}
        self.move: Move | None = None

    def moved(self, move: Move | None) -> "Scopes":
        scopes = copy.copy(self)
        scopes.move = move
        return scopes

    def caller_like(self, call: Node, node: Node) -> str:
        """The innermost module around `node` that is of the class of the one which makes `call`."""
        own, stack = (dict(x.meta.get("nn_module_stack") or {}) for x in (call, node))
        while stack and _innermost_class(stack) != _innermost_class(own):
            stack.popitem()
        return self._possible_names(stack, (), "")[0] if stack else ""

    def owner_of(self, parameter: Tensor) -> str:
        return next(iter(self._names.get(id(parameter), ())), "")

    def of(self, node: Node, parameters: Iterable[Tensor] = (), child: str = "") -> list[Scope]:
        """A node's possible scopes. `parameters` or `child` reveal a module that was not called."""
        stack = node.meta.get("nn_module_stack") or {}
        owners = tuple(name for p in parameters for name in self._names.get(id(p), ()))
        key = (tuple(stack), owners, child, self.move)
        if key not in self._found:
            classes = (*self._frame_class, *(cls for _, cls in stack.values()))
            self._found[key] = [
                Scope(name, (*self._classes_around(name), *classes))
                for name in self._possible_names(stack, owners, child)
            ]
        return self._found[key]

    def is_foreign(self, node: Node, operands: Sequence[Tensor]) -> bool:
        """Whether a node is another model's, which an enabled one only calls."""
        if not self.is_exact or self.root is None:
            return False
        # DDP's graph splitter gives stand-ins for the parameters.
        real = [x for x in operands if isinstance(x, nn.Parameter) and not fakes.fake_mode_of(x)]
        if real:
            return self._names.keys().isdisjoint(map(id, real))
        # Any buffer may be the weight: torchrl lends them to a layer that it does not register.
        caller = [id(self.frame), *_callers(node)][-1]
        return self._names.keys().isdisjoint([caller, *map(id, operands)])

    def modules_of(self, node: Node, parameters: Iterable[Tensor]) -> list[int]:
        """The `id` of each module that a node may belong to, in `root` or outside it."""
        outside = [x for x in _callers(node)[-1:] if x not in self._names]
        names = (scope.name for scope in self.of(node, parameters))
        return outside or [id(self._modules[name]) for name in names if name in self._modules]

    def rule_of(self, name: str, rules: Iterable[Selector]) -> Selector | None:
        """The first that covers one of the modules of `root`."""
        return self.matching([Scope(name, tuple(self._classes_around(name)))], rules, every=False)

    def treatment(self, parameter: Tensor, policy: Policy) -> Hashable:
        """Equal for two parameters if the policy's rules and pins do the same to their layers."""
        owners = self._names.get(id(parameter), ())
        around = {name for owner in owners for name in lineage(owner)}
        pins = (pin for pin in policy.pins if any(self._is_named_by(name, pin) for name in around))
        return (
            any(self.rule_of(name, policy.float_modules) for name in owners),
            any(self.rule_of(name, policy.half_modules) for name in owners),
            frozenset((pin.op, pin.code) for pin in pins),
        )

    def _classes_around(self, name: str) -> list[type]:
        return [type(self._modules[outer]) for outer in lineage(name) if outer in self._modules]

    def _possible_names(
        self, stack: dict[str, Any], owners: tuple[str, ...], child: str
    ) -> list[str]:
        names = self._frame_names
        if stack:
            key, (path, _) = next(reversed(stack.items()))
            identity, reached_by = key.partition("@")[0], _dotted(path)
            names = self._names.get(int(identity), []) if identity.isdigit() else []
            if not names and reached_by in self._modules:
                names = self._names[id(self._modules[reached_by])]
            names = sorted(names, key=lambda name: not name.endswith(reached_by)) or [reached_by]
        if self.move:
            old, new = self.move
            names = [new + x.removeprefix(old) if old in lineage(x) else x for x in names]
        if child:
            names = [f"{name}.{child}".lstrip(".") for name in names]
        around = set(names)
        inner = [owner for owner in owners if not around.isdisjoint(lineage(owner))]
        if len(set(inner)) == 1:
            names = inner[:1] if inner[0] not in names else names
        return self._with_twins(names)

    def _with_twins(self, names: list[str]) -> list[str]:
        elsewhere = (
            f"{twin}.{name[len(own) :].lstrip('.')}".strip(".")
            for name in names
            for own in self._frame_names
            if own and own in lineage(name)
            for twin in self._twins
        )
        return list(dict.fromkeys([*names, *elsewhere]))

    def readers_of(self, parameter: Tensor) -> list[str]:
        """The modules whose parameter a graph may be given in the place of this one, if untied."""
        owners = self._names.get(id(parameter), [])
        is_tied = len({id(self._modules[name]) for name in owners}) > 1
        return [] if is_tied else self._with_twins(owners)

    def _matches(self, scope: Scope, rule: Selector) -> bool:
        """Text is the name of a class only where it is that of no module."""
        if rule == "":  # It is the model's name, but also what an unset flag gives.
            return False
        if rule not in self._names_modules:
            self._names_modules[rule] = any(Scope(x, ()).matches(rule) for x in self._modules)
        return scope.matches(rule, may_name_class=not self._names_modules[rule])

    def matching(
        self, scopes: list[Scope], rules: Iterable[Selector], every: bool
    ) -> Selector | None:
        """A rule that covers any of the scopes, provided that some rule covers `every` one."""
        found = [[rule for rule in rules if self._matches(scope, rule)] for scope in scopes]
        self._matched.update(*found)
        return None if every and not all(found) else next((f[0] for f in found if f), None)

    def _is_named_by(self, name: str, pin: Pin) -> bool:
        if isinstance(self.root, nn.parallel.DistributedDataParallel):
            if name == f"module.{pin.module}".rstrip("."):
                return True
        return is_pinned_module(name, pin, self._modules)

    def pin_of(
        self, scopes: list[Scope], op: str, lines: Sequence[str], pins: Iterable[Pin]
    ) -> Pin | None:
        """`lines` are those of the user that led to the call, the innermost last."""
        found = [
            pin
            for pin in pins
            if any(covers(pin, op, scope.name, lines, self._is_named_by) for scope in scopes)
        ]
        self._matched.update(found)
        return found[0] if found else None

    def unmatched(self, policy: Policy) -> list[Selector | Pin]:
        """The rules that match no module, and the pins that match nothing in this graph."""
        everything = [Scope(name, (type(module),)) for name, module in self._modules.items()]
        rules = [
            rule
            for rule in (*policy.half_modules, *policy.float_modules)
            if not any(self._matches(scope, rule) for scope in everything)
        ]
        return [rule for rule in (*rules, *policy.pins) if rule not in self._matched]

    def reach(self, policy: Policy) -> frozenset[tuple[Selector | Pin | None, str]]:
        """Each rule and pin, with the classes of the blocks in `root` that it has a say in."""
        found: list[tuple[Selector | Pin | None, str]] = []
        for name in self._modules:
            rules = (*policy.half_modules, *policy.float_modules)
            found += [(rule, name) for rule in rules if self.rule_of(name, [rule])]
            found += [(pin, name) for pin in policy.pins if self._is_named_by(name, pin)]
            # A half rule holds in a shared graph only if it covers every instance.
            if policy.half_modules and not self.rule_of(name, policy.half_modules):
                found.append((None, name))
        # Without the model's own class, so that models of any kind can share a block's graphs.
        around = ((rule, self._classes_around(name)[1:]) for rule, name in found)
        return frozenset((rule, cls.__qualname__) for rule, classes in around for cls in classes)

    def is_hopeless(self, rule: Selector | Pin, is_whole: bool) -> bool:
        """Whether no other graph could match what this one, which may be the `whole` call, left."""
        if self.root is None or not isinstance(rule, Pin):
            return is_whole or self.root is not None
        named = {name for name in self._modules if name and self._is_named_by(name, rule)}
        if not named:
            return is_whole or (bool(rule.module) and len(self._modules) > 1)
        inlined = {
            outer
            for (stack, *_), scopes in self._found.items()
            for scope in (scopes if stack else ())
            for outer in lineage(scope.name)
        }
        running = {outer for name in self._frame_names for outer in lineage(name)}
        return not named.isdisjoint(inlined - running)
