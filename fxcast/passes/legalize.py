"""Give each half product a kernel that is fast on its device.

On a CPU without half arithmetic a product with a matrix uses fxcast's kernel. Any other product
widens its rounded operands and calls the float32 kernel. Inductor would drop that rounding, so for
it the planner leaves such an op in float32.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import nodes, operands
from fxcast.analysis.nodes import op_name, value
from fxcast.analysis.operands import Role
from fxcast.kernels.cpu import has_half_arithmetic
from fxcast.ops import dispatch
from fxcast.passes import builder
from fxcast.passes.context import Context, Target
from fxcast.policy import Policy, lists
from fxcast.runtime import casts, half

_STOCK_PRODUCTS = lists.PRODUCTS - lists.RECURRENT


def is_slow_in_half(device: torch.device | None, dtype: torch.dtype) -> bool:
    return device is not None and device.type == "cpu" and not has_half_arithmetic(dtype)


def _matrix_product(node: Node) -> tuple[Any, Any, Any] | None:
    """`(input, weight, bias)` if a node may multiply by one matrix and add one vector."""
    name, count = op_name(node), len(node.args)
    if name == "linear":
        keywords = ("input", "weight", "bias")
        input, weight, bias = (nodes.argument(node, *pair) for pair in enumerate(keywords))
    elif name in ("matmul", "mm") and count == 2 and "rmatmul" not in nodes.spelling(node):
        (input, weight), bias = node.args, None
    elif name == "addmm" and count == 3 and not node.kwargs:
        bias, input, weight = node.args
    else:
        return None
    fits = getattr(value(weight), "ndim", 2) == 2 and getattr(value(bias), "ndim", 1) == 1
    return (input, weight, bias) if fits else None


def lacks_kernel(node: Node, policy: Policy) -> bool:
    return (
        op_name(node) in _STOCK_PRODUCTS
        and is_slow_in_half(nodes.device_of(node), policy.dtype)
        and not (policy.kernels and _matrix_product(node))
    )


def has_no_kernels(device: torch.device) -> bool:
    """A module on the meta device has yet to be given its real one."""
    return device.type != "meta" and dispatch.package("rnn", device.type) == "reference"


def keeps_torchs_rnn(node: Node, context: Context) -> bool:
    return op_name(node) != "sru" and has_no_kernels(context.device_of(node))


def _source_and_copy(operand: Any) -> tuple[Any, Any]:
    if isinstance(operand, Node) and operand.target is casts.reuse:
        return operand.args[0], operand.args[1]
    if isinstance(operand, Node) and operand.target is casts.narrow:
        return operand.args[0], operand
    return operand, operand


def _use_matrix_kernel(node: Node, input: Any, weight: Any, bias: Any, context: Context) -> None:
    old = node.all_input_nodes
    if context.target is Target.INDUCTOR:
        # The kernel adds a float32 bias for free, and only Inductor need not keep each rounding.
        bias, _ = _source_and_copy(bias)
    weight, rounded = _source_and_copy(weight)
    node.op, node.target = (
        "call_function",
        half.linear if op_name(node) == "linear" else half.matmul,
    )
    node.args, node.kwargs = (input, weight, bias, rounded), {}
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
    policy = context.policy
    for node in context.walk(context.plan if policy.kernels else ()):
        name = op_name(node)
        if name in lists.RECURRENT:
            if has_no_kernels(device := context.device_of(node)):
                context.notes.append(
                    f"fxcast has no kernels for {device.type}. LSTMs, GRUs and RNNs run on torch's "
                    "own ops there, and an SRU on a loop in plain torch."
                )
            if nodes.is_fxcast_op(node) and not keeps_torchs_rnn(node, context):
                context.kernels[node] = "sru" if name == "sru" else "rnn"
        elif name in _STOCK_PRODUCTS and context.plan[node].half:
            may_move = context.target is Target.MODULE
            if not may_move and not is_slow_in_half(nodes.device_of(node), policy.dtype):
                continue
            if product := _matrix_product(node):
                _use_matrix_kernel(node, *product, context)
            else:
                _emulate(node)
            context.kernels[node] = "linear" if product else "emulated"
