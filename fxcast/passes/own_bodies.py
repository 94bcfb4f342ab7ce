"""The bodies that planning marks are copies, and calls share one only if one plan suits them all.

Dynamo traces a `nested_compile_region` once, so its nodes name the first call's modules. Each call
notes where its own lie.
"""

import zlib
from collections.abc import Iterator

from torch.fx import Graph, Node

from fxcast.analysis import autocast, nodes
from fxcast.analysis.facts import Target
from fxcast.analysis.scopes import Move
from fxcast.analysis.selectors import lineage, rules_of
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.torch_internals import fx_graphs, nn_modules

MOVE = "fxcast_move"


def _without_shared_end(old: list[str], new: list[str]) -> Move:
    if len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
        return _without_shared_end(old[:-1], new[:-1])
    return Move(".".join(old), ".".join(new))


def _moves(call: Node, context: Context) -> Iterator[Move]:
    """By the module that makes the call; and for a function that is given one, by its weights."""
    body, scopes = nodes.attribute(nodes.bodies(call)[0]).graph, context.scopes
    as_traced = scopes.moved(None)
    for node in filter(nodes.is_call, body.nodes):
        if caller := as_traced.caller_like(call, node):
            yield Move(caller, scopes.of(call)[0].name)
            break
    for placeholder, operand in nodes.operands_of_body(call, body).items():
        if nodes.is_parameter(operand, context.tensors):
            owner = scopes.owner_of(context.tensors[operand])
            for reader in (as_traced.of(user)[0].name for user in placeholder.users):
                if reader not in lineage(owner):
                    yield _without_shared_end(reader.split("."), owner.split("."))


def _separate(call: Node, move: Move | None, region: object, context: Context) -> None:
    builder.give_body(call, context.module, nodes.attribute(nodes.bodies(call)[0]))
    call.meta[MOVE] = move
    # AOTAutograd traces one body for each identifier.
    call.update_arg(1, f"{call.args[1]}_{zlib.crc32(repr((move, region)).encode()):x}")


def own_bodies(graph: Graph, context: Context) -> None:
    if not (calls := nodes.calls_of_bodies(graph)):
        return
    regions = autocast.innermost(graph, context.region)
    # The diagnostics name each module, and only Inductor's time to compile is worth saving.
    by_module = context.target is not Target.INDUCTOR or rules_of(context.policy)
    for call in context.walk(x for x in calls if nodes.op_name(x) == "invoke_subgraph"):
        if by_module or call in regions:
            moves = (x for x in _moves(call, context) if by_module and x.old and x.old != x.new)
            _separate(call, next(moves, None), regions.get(call), context)
    for name, body in {x.target: x for call in calls for x in nodes.bodies(call)}.items():
        own = fx_graphs.copy_graph_module(nodes.attribute(body))
        own.recompile()
        nn_modules.replace_submodule(context.module, str(name), own)
