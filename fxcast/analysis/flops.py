"""The floating-point operations of a product, from its traced shapes."""

import math

from torch import Tensor
from torch.fx import Node

from fxcast.analysis import nodes, recurrences
from fxcast.analysis.nodes import op_name, value
from fxcast.policy import lists
from fxcast.torch_internals import fakes

_OPERAND_ORDER = (
    *("input", "self", "query", "key", "value", "x", "y", "weight", "other", "tensors"),
    *("mat", "mat1", "mat2", "batch1", "batch2", "vec", "vec1", "vec2"),
)


def _shape(tensor: Tensor) -> list[int]:
    return [fakes.size_hint(size) for size in tensor.shape]


def _einsum(node: Node, shapes: list[list[int]], result: list[int]) -> int:
    if not isinstance(node.args[0], str):
        return math.prod(result)
    inputs, arrow, output = node.args[0].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(inputs.split(","), shapes, strict=False):
        before, _, after = letters.partition("...")
        sizes.update(zip(before, shape, strict=False))
        sizes.update(zip(reversed(after), reversed(shape), strict=False))
    summed = [x for x in sizes if (x not in output if arrow else inputs.count(x) > 1)]
    return math.prod(result) * math.prod(sizes[letter] for letter in summed)


def _of_function(call: Node) -> int | None:
    """The FLOPs of an autograd function's forward, whose products get no rows of their own."""
    counts = [count_flops(node) for node in nodes.attribute(nodes.bodies(call)[0]).graph.nodes]
    return None if None in counts else sum(filter(None, counts))


def count_flops(node: Node) -> int | None:
    """0 for an op that is no product, and None if its shapes are unknown."""
    name = op_name(node)
    if name == "autograd_function_apply":
        return _of_function(node)
    if name not in lists.PRODUCTS or name == "sru":
        return 0
    keywords = [node.kwargs[keyword] for keyword in _OPERAND_ORDER if keyword in node.kwargs]
    given = nodes.nodes_in((node.args, keywords))
    shapes = [_shape(x) for x in nodes.tensors_in([value(x) for x in given]) if not x.is_nested]
    result = next((_shape(x) for x in nodes.tensors_in(value(node)) if not x.is_nested), None)
    if result is None or len(shapes) < 2 or node.op == "call_module":
        return None
    if name in lists.RECURRENT:
        is_ours = nodes.is_fxcast_op(node)
        weights = nodes.nodes_in(recurrences.call_of(node).weights) if is_ours else given[2:]
        matrices = [x for x in map(value, weights) if getattr(x, "ndim", 0) == 2]
        return 2 * math.prod(result[:-1]) * sum(math.prod(_shape(x)) for x in matrices)
    if name in lists.ATTENTION:
        query, key = shapes[:2]
        return 2 * math.prod(result[:-1]) * key[-2] * (query[-1] + result[-1])
    if name in lists.CONVOLUTIONS:
        return (
            2 * math.prod(shapes[0] if "transpose" in name else result) * math.prod(shapes[1][1:])
        )
    if name == "einsum":
        return 2 * _einsum(node, shapes, result)
    left = shapes[-2] if "add" in name else shapes[0]
    return 2 * math.prod(result) * (left[-1] if left and name != "addr" else 1)
