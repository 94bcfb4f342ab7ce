"""Rewrite each half product that needs it for the kernel that the plan gave it."""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import operands
from fxcast.analysis.decision import Rewrite
from fxcast.analysis.facts import Target
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.ops import sharding
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.runtime import casts, half


def _source_and_copy(operand: Any) -> tuple[Any, Any]:
    if isinstance(operand, Node) and operand.target is casts.reuse:
        return operand.args[0], operand.args[1]
    if isinstance(operand, Node) and operand.target is casts.narrow:
        return operand.args[0], operand
    return operand, operand


def _use_matrix_kernel(node: Node, context: Context) -> None:
    product, old = matrix_product(node), node.all_input_nodes
    assert product is not None
    if context.is_distributed(node):
        sharding.register()
    input, weight, bias = product
    wide_bias, _ = _source_and_copy(bias)
    # The kernel adds a float32 bias for free, and only Inductor need not keep each rounding.
    bias = wide_bias if context.target is Target.INDUCTOR else bias
    weight, rounded = _source_and_copy(weight)
    node.target = half.linear if op_name(node) == "linear" else half.matmul
    node.op = "call_function"
    node.args, node.kwargs = (input, weight, bias, rounded, wide_bias), {}
    for operand in old:
        if operand.target in (casts.narrow, casts.reuse) and not operand.users:
            copy = operand.args[1]
            node.graph.erase_node(operand)
            if isinstance(copy, Node) and copy.target is casts.narrow and not copy.users:
                node.graph.erase_node(copy)


def _emulate(node: Node) -> None:
    graph, rounded = node.graph, operands.with_role(node, Role.HALF, Role.MASK)
    with graph.inserting_before(node):
        wide = {x: builder.call(node, half.emulated, x) for x in dict.fromkeys(rounded)}
    node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: wide.get(x, x))
    users = list(node.users)
    with graph.inserting_after(node):
        result = builder.call(node, half.rounded_like, node, rounded[0], traced=value(node))
    for user in users:
        user.replace_input_with(node, result)


def legalize(graph: Graph, context: Context) -> None:
    for node in context.walk(context.plan):
        rewrite = context.plan[node].kernel.rewrite
        if rewrite is Rewrite.MATRIX_PRODUCT:
            _use_matrix_kernel(node, context)
        elif rewrite is Rewrite.EMULATED:
            _emulate(node)
