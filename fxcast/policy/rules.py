"""Which rule of `fxcast.amp` each node runs under, written where the planner reads it.

A rule is "half", "float" or "promote", and the innermost wins. "off" is `disable_casts`, and wins
over every rule inside it.
"""

import operator
import threading
from collections.abc import Iterable

import torch
from torch import nn
from torch.fx import GraphModule, Node

from fxcast.policy import names
from fxcast.torch_internals import fx_graphs, nn_modules, regions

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
            _set_rule(node, rule)


def annotate(gm: GraphModule) -> None:
    """Set `node.meta["custom"]["fxcast"]` on every node that runs under a rule."""
    enclosing = ""
    if regions.is_compiling_frame():
        regions.guard_on(__name__, "ambient", "rule")
        regions.guard_on(__name__, "registry", "signature")
        enclosing = ambient.rule
        owner = regions.frame_self() if registry.float_modules else None
        if enclosing != "off" and isinstance(owner, registry.float_modules):
            enclosing = enclosing or "float"
    _annotate(gm, enclosing)


def _annotate(gm: GraphModule, enclosing: str) -> None:
    for node in gm.graph.nodes:
        if not node.op.startswith("call"):
            continue
        if node.op == "call_function":
            node.target = registry.originals.get(node.target, node.target)  # type: ignore[assignment]
        rule = _rule(gm, node, enclosing)
        if rule:
            _set_rule(node, rule)
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                _annotate_body(gm, str(source.target), rule)
        if node.op == "call_module":
            _annotate_body(gm, str(node.target), rule)


def _annotate_body(gm: GraphModule, path: str, rule: str) -> None:
    body = operator.attrgetter(path)(gm)
    if not isinstance(body, GraphModule):
        return
    if rule or registry.signature:
        # The graph that the user passed still holds this subgraph.
        body = fx_graphs.copy_graph_module(body)
        nn_modules.replace_submodule(gm, path, body)
    _annotate(body, rule)
    body.recompile()


def _rule(gm: GraphModule, node: Node, enclosing: str) -> str:
    custom = node.meta.get("custom", {})
    if "off" in (enclosing, custom.get(KEY)) or custom.get(OFF_KEY):
        return "off"
    if node.op == "call_module":
        callee = gm.get_submodule(str(node.target))
        is_float = isinstance(callee, registry.float_modules)
        own = "float" if is_float else getattr(callee.forward, KEY, None)
    else:
        packet = getattr(node.target, "overloadpacket", None)
        own = registry.targets.get(node.target) or registry.targets.get(packet)
    marked = own or _rule_of_forward(gm, node) or custom.get(KEY)
    return marked or ("float" if _in_float_module(node) else enclosing)


def _rule_of_forward(gm: GraphModule, node: Node) -> str | None:
    """An autograd function is under the rule that covers the whole of its forward."""
    if getattr(node.target, "__name__", "") != "autograd_function_apply":
        return None
    forward = gm.get_submodule(str(node.all_input_nodes[0].target))
    assert isinstance(forward, GraphModule)
    # Dynamo adds switches of the grad mode, which give no tensor.
    calls = [x for x in forward.graph.nodes if x.op.startswith("call") and x.users]
    found = set(map(of, calls))
    return found.pop() if len(found) == 1 else None


def _in_float_module(node: Node) -> bool:
    stack = node.meta.get("nn_module_stack", {}) if registry.float_modules else {}
    return any(_is_float_class(kind) for _, kind in stack.values())


def _is_float_class(kind: type | str) -> bool:
    if isinstance(kind, type):
        return issubclass(kind, registry.float_modules)
    # Exported graphs hold the names of classes.
    return any(
        kind == names.qualified(member)
        for module_class in registry.float_modules
        for member in names.family(module_class)
    )


def _set_rule(node: Node, rule: str) -> None:
    # A new dict, because copies of a graph share the old one.
    node.meta["custom"] = {**node.meta.get("custom", {}), KEY: rule}
