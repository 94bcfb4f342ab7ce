"""A step rounds none of its constants: the loop is given copies, made once in the graph around it.

There they are casts like any other, which get a format and come from the weight cache.
"""

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import weight_casts
from fxcast.analysis.loops import Group, Loop
from fxcast.passes.choose_formats import wanted_format
from fxcast.passes.context import Context
from fxcast.passes.loops import edits
from fxcast.runtime import casts


def _read_copy(cast: Node, copy: Node) -> None:
    """A use that needs a gradient keeps an edge to the float32 constant."""
    for user in list(cast.users):
        user.args = tuple(
            map_arg(argument, lambda x: copy if x is cast else x)
            if weight_casts.wants_value_only(user, position)
            else argument
            for position, argument in enumerate(user.args)
        )
    if cast.users:
        cast.target, cast.args = casts.reuse, (cast.args[0], copy)
    else:
        cast.graph.erase_node(cast)


def _hoist(cast: Node, source: Node, loop: Loop, outer: Context, context: Context) -> None:
    wanted = {wanted_format(user, cast, context) for user in cast.users}
    with loop.node.graph.inserting_before(loop.node):
        rounded = loop.node.graph.node_copy(cast, lambda _: source)
    _read_copy(cast, edits.add_operand(loop, Group.COPIES, rounded, cast))
    decision = outer.plan[loop.node]
    formats = (*decision.kernel.formats, wanted.pop() if len(wanted) == 1 else None)
    outer.plan[loop.node] = decision._replace(kernel=decision.kernel._replace(formats=formats))


def hoist_casts(graph: Graph, context: Context) -> None:
    if context.loop is None or context.outer is None:
        return
    constants = context.loop.operands(Group.CONSTANTS)
    for cast in context.walk(graph.find_nodes(op="call_function", target=casts.narrow)):
        if cast.args[0] in constants:
            _hoist(cast, constants[cast.all_input_nodes[0]], context.loop, context.outer, context)
