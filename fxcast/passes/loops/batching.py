"""Run a node of a step for all the steps at once, on operands with a new first dimension.

`torch.vmap` would hide the products from the planner, and fix the length in some of its rules.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fxcast.analysis import nodes
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.loops import Loop, mark_as_spanning_steps
from fxcast.analysis.nodes import op_name, value
from fxcast.passes import builder
from fxcast.passes.loops import edits
from fxcast.policy import lists
from fxcast.torch_internals import fakes

_POINTWISE = (lists.FOLLOW - lists.STRUCTURAL - {"glu", "pad"}) | lists.ops("""
    addcdiv addcmul bool clone contiguous cos detach div double dropout eq exp expm1 float ge gt le
    lerp log log1p long lt maximum minimum mul ne pow reciprocal rsqrt sin softplus sqrt square sub
    to type_as where
""")
_OVER_LAST_DIMS = lists.ops("embedding layer_norm linear matmul one_hot rms_norm")
_OVER_A_BATCH = lists.ops("addmm conv1d conv2d conv3d mm")
_RESHAPES = lists.ops("flatten reshape squeeze unflatten unsqueeze view")
_DIM_POSITIONS = {"cat": 1, "chunk": 2, "glu": 1, "log_softmax": 1, "softmax": 1, "split": 2}


class Batcher:
    """Builds nodes at the insertion point of the graph around a loop."""

    def __init__(self, loop: Loop, outside: Callable[[Node], Node]) -> None:
        """`outside` gives an operand there: stacked if it varies, and else as it is."""
        self.loop, self.outside = loop, outside

    def repeat(self, node: Node, operands: dict[Node, Node], traced: Any = None) -> Node:
        copy = self.loop.node.graph.node_copy(node, lambda x: operands.get(x) or self.outside(x))
        traced = edits.stacked_value(self.loop, value(node)) if traced is None else traced
        builder.set_value(copy, traced, node)
        mark_as_spanning_steps(copy)
        return copy

    def view(self, function: Callable[..., Tensor], *args: Any) -> Node:
        with torch.enable_grad(), fakes.keeping_sizes_symbolic():
            traced = function(*map_arg(args, value))
        view = builder.call(self.loop.node, function, *args, traced=traced)
        mark_as_spanning_steps(view)
        return view


Rule = Callable[[Batcher, Node, list[Node]], Node]
"""Also takes the node's operands that vary."""


def _unchanged(batcher: Batcher, node: Node, varying: list[Node]) -> Node:
    return batcher.repeat(node, {})


def _aligned(batcher: Batcher, node: Node, varying: list[Node]) -> Node:
    """Broadcasting counts from the last dimension, and the steps must stay the first."""
    operands = {}
    for operand in varying:
        if missing := value(node).dim() - value(operand).dim():
            key = (slice(None), *[None] * missing)
            operands[operand] = batcher.view(operator.getitem, batcher.outside(operand), key)
    return batcher.repeat(node, operands)


def _in_one_batch(batcher: Batcher, node: Node, varying: list[Node]) -> Node:
    (input,) = varying
    with torch.enable_grad(), fakes.keeping_sizes_symbolic():
        traced = edits.stacked_value(batcher.loop, value(node)).flatten(0, 1)
    merged = batcher.view(torch.flatten, batcher.outside(input), 0, 1)
    result = batcher.repeat(node, {input: merged}, traced)
    return batcher.view(torch.unflatten, result, 0, (batcher.loop.length, -1))


def _reshaped(batcher: Batcher, node: Node, varying: list[Node]) -> Node:
    shape = [size if isinstance(size, int) else -1 for size in value(node).shape]
    return batcher.view(torch.reshape, batcher.outside(varying[0]), (batcher.loop.length, *shape))


def _indexed(batcher: Batcher, node: Node, varying: list[Node]) -> Node:
    copy = batcher.repeat(node, {})
    key = copy.args[1]
    copy.update_arg(1, (slice(None), *(key if isinstance(key, tuple) else (key,))))
    return copy


def _dim_of(node: Node) -> Any:
    return nodes.argument(node, _DIM_POSITIONS[op_name(node)], "dim")


def _along_next_dim(batcher: Batcher, node: Node, varying: list[Node]) -> Node:
    copy, dim, position = batcher.repeat(node, {}), _dim_of(node), _DIM_POSITIONS[op_name(node)]
    if position < len(copy.args):
        copy.update_arg(position, dim + (dim >= 0))
    else:
        others = {key: x for key, x in copy.kwargs.items() if key != "axis"}
        copy.kwargs = {**others, "dim": dim + (dim >= 0)}
    return copy


def _promotes_alike(node: Node, varying: list[Node]) -> bool:
    """A tensor of no dimensions yields its dtype and device to the others, but not once stacked."""
    tensors = list(nodes.tensors_in([value(x) for x in node.all_input_nodes]))
    is_uniform = len({(x.dtype, x.device) for x in tensors}) == 1
    return is_uniform or all(value(x).dim() for x in varying)


def _is_basic(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    return all(x is None or x is Ellipsis or type(x) in (int, slice) for x in items)


def _takes_leading_dims(node: Node) -> bool:
    if op_name(node) == "embedding":
        # A gradient that is scaled by frequency would count the words of all the steps.
        return node.target is F.embedding and not nodes.option(node, "scale_grad_by_freq")
    return op_name(node) != "matmul" or matrix_product(node) is not None


def rule_for(node: Node, varying: Collection[Node]) -> Rule | None:
    """How to batch a node whose operands are steady, or else among those `varying`."""
    name, given = op_name(node), varying_operands(node, varying)
    constants = list(nodes.constants_in(list(nodes.arguments(node).values())))
    if not given or any(isinstance(x, torch.memory_format) for x in constants):
        return None
    if name == "getitem" and isinstance(value(given[0]), tuple | list):
        return _unchanged if len(node.all_input_nodes) == 1 else None
    if not all(isinstance(value(x), Tensor) for x in given):
        return None
    if name in _DIM_POSITIONS:
        tensors = [x for x in node.all_input_nodes if isinstance(value(x), Tensor)]
        fits = tensors == given and all(value(x).dim() for x in given)
        return _along_next_dim if fits and type(_dim_of(node)) is int else None
    if not isinstance(result := value(node), Tensor):
        return None
    if name in _POINTWISE:
        # What only lends its dtype would not give the result a dimension for the steps.
        spans_steps = any(x in given for x in nodes.value_operands(node))
        fits = spans_steps and all(value(x).dim() <= result.dim() for x in given)
        return _aligned if fits and _promotes_alike(node, given) else None
    data = node.args[name == "addmm"] if len(node.args) > (name == "addmm") else None
    if given != [data] or nodes.nodes_in((node.args, node.kwargs)).count(given[0]) > 1:
        return None
    if name in _RESHAPES:
        unknown = sum(not isinstance(size, int) for size in result.shape)
        fits = (
            unknown <= 1
            and result.dtype == value(data).dtype
            and fakes.size_hint(result.numel()) > 0
        )
        return _reshaped if fits else None
    if name == "getitem":
        return _indexed if _is_basic(node.args[1]) else None
    if name in _OVER_LAST_DIMS:
        return _unchanged if _takes_leading_dims(node) else None
    if name in _OVER_A_BATCH:
        weight = value(nodes.argument(node, 1, "weight"))
        is_batched = matrix_product(node) if "mm" in name else weight.dim() == result.dim()
        return _in_one_batch if is_batched else None
    return None


def data_operands(node: Node) -> list[Node]:
    """A reshape takes its sizes from its traced value."""
    return node.all_input_nodes[: 1 if op_name(node) in _RESHAPES else None]


def varying_operands(node: Node, varying: Collection[Node]) -> list[Node]:
    return [operand for operand in data_operands(node) if operand in varying]
