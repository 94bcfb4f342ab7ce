"""Calls of a `nested_compile_region` share a body only if the same plan is right for them all.

Dynamo traces the body once, so its nodes name the first call's modules. Each other call notes
where its own lie.
"""

import zlib
from typing import Any

from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.facts import Target
from fxcast.passes.context import Context

MOVE = "fxcast_move"


def _without_shared_end(old: list[str], new: list[str]) -> tuple[str, str]:
    if len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
        return _without_shared_end(old[:-1], new[:-1])
    return ".".join(old), ".".join(new)


def _move(first: Node, call: Node, context: Context) -> tuple[str, str]:
    """The names of the modules that two calls are for. A function is given its module."""
    owners = (map(context.scopes.owner_of, context.parameters_of(x)) for x in (first, call))
    callers = (context.scopes.of(x)[0].name for x in (first, call))
    for old, new in (tuple(callers), *zip(*owners, strict=False)):
        if old != new:
            return _without_shared_end(old.split("."), new.split("."))
    return "", ""


def separate_regions(graph: Graph, context: Context) -> None:
    policy, firsts = context.policy, dict[Any, Node]()
    # The diagnostics name each module, and only Inductor's time to compile is worth saving.
    by_module = context.target is not Target.INDUCTOR or any(
        (policy.half_modules, policy.float_modules, policy.pins)
    )
    for call in context.walk(x for x in context.plan if nodes.op_name(x) == "invoke_subgraph"):
        body, identifier = nodes.bodies(call)[0], call.args[1]
        first = firsts.setdefault(identifier, call)
        move = call.meta[MOVE] = _move(first, call, context) if by_module else ("", "")
        if by_module or call in context.regions:
            name = f"body_of_{call.name}"
            setattr(context.module, name, nodes.attribute(body))
            with graph.inserting_before(call):
                call.update_arg(0, graph.get_attr(name))
            # AOTAutograd traces one body for each identifier.
            suffix = zlib.crc32(repr((move, context.regions.get(call))).encode())
            call.update_arg(1, f"{identifier}_{suffix:x}")
            if not body.users:
                graph.erase_node(body)
