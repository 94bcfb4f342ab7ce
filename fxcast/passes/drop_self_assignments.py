"""Leave only the write of `weight.data *= mask`.

Python goes on to assign the result to `weight.data`. That changes nothing, but AOTAutograd refuses
a tensor that is both written and given other memory.
"""

from typing import Any

from torch.fx import Graph, Node

from fxcast.analysis import effects
from fxcast.analysis.nodes import spelling
from fxcast.passes.context import Context
from fxcast.torch_internals import aten

_ASSIGNMENTS = ("set_", "shallow_copy_data_")
_BOOKKEEPING = "_lower_version_count_by_1"


def _before_writes(node: Any) -> Any:
    while isinstance(node, Node) and node.args and effects.is_in_place(node):
        # A tensor has no `@=` of its own, so that makes a new one.
        if (
            len(node.users) > 1
            or spelling(node) == "imatmul"
            or aten.changes_layout(spelling(node))
        ):
            break
        node = node.args[0]
    return node


def _changes_nothing(assignment: Node) -> bool:
    tensor: Any = assignment.args[0]
    data = _before_writes(assignment.args[1])
    if not isinstance(data, Node) or spelling(data) != "_get_data_attr":
        return False
    is_written_between = any(data < x < assignment for x in tensor.users if effects.is_in_place(x))
    return data.args == (tensor,) and len(data.users) == 1 and not is_written_between


def drop_self_assignments(graph: Graph, context: Context) -> None:
    for node in context.walk(list(graph.nodes)):
        if spelling(node) in _ASSIGNMENTS and len(node.args) == 2 and _changes_nothing(node):
            if all(spelling(user) == _BOOKKEEPING for user in node.users):
                for erased in (*node.users, node):
                    graph.erase_node(erased)
