"""Every node that runs under a rule of `fxcast.amp` carries it, in subgraphs too."""

import operator

from torch.fx import Graph, GraphModule, Node

from fxcast.passes.context import Context
from fxcast.policy import names, rules
from fxcast.policy.rules import KEY, OFF_KEY, ambient, registry
from fxcast.torch_internals import fx_graphs, nn_modules, regions


def mark_rules(graph: Graph, context: Context) -> None:
    """For the layers that were closed when `mark_module` ran, as `symbolic_trace` leaves them."""
    if registry.targets:
        mark_module(context.module)


def mark_module(gm: GraphModule) -> None:
    enclosing = ""
    if regions.is_compiling_frame():
        regions.guard_on(rules.__name__, "ambient", "rule")
        regions.guard_on(rules.__name__, "registry", "signature")
        enclosing = ambient.rule
        owner = regions.frame_self() if registry.float_modules else None
        if enclosing != "off" and isinstance(owner, registry.float_modules):
            enclosing = enclosing or "float"
    _mark(gm, enclosing)


def _mark(gm: GraphModule, enclosing: str) -> None:
    for node in gm.graph.nodes:
        if not node.op.startswith("call"):
            continue
        if node.op == "call_function":
            node.target = registry.originals.get(node.target, node.target)  # type: ignore[assignment]
        rule = _rule(gm, node, enclosing)
        if rule:
            rules.set_rule(node, rule)
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                _mark_body(gm, str(source.target), rule)
        if node.op == "call_module":
            _mark_body(gm, str(node.target), rule)


def _mark_body(gm: GraphModule, path: str, rule: str) -> None:
    body = operator.attrgetter(path)(gm)
    if not isinstance(body, GraphModule):
        return
    if rule or registry.signature:
        # The graph that the user passed still holds this subgraph.
        body = fx_graphs.copy_graph_module(body)
        nn_modules.replace_submodule(gm, path, body)
    _mark(body, rule)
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
    found = set(map(rules.of, calls))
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
