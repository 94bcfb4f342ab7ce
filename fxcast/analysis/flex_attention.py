"""`flex_attention` is attention with a graph for its scores, and two more results."""

import torch
from torch.fx import Node

from fxcast.analysis import nodes, ranges

CAPTURED = 7
"""The position of the tensors that `score_mod` reads. They get gradients, and are never cast."""


def is_one(node: Node) -> bool:
    return nodes.op_name(node) == "flex_attention"


def obstacle(node: Node, dtype: torch.dtype) -> str:
    if any(user.args[1:] != (0,) and user.users for user in node.users):
        return "its log-sum-exp or maximum is read"
    score_mod = nodes.attribute(nodes.bodies(node)[0]).graph
    floating = filter(nodes.may_be_floating, filter(nodes.is_call, score_mod.nodes))
    if any(ranges.has_unfit_constant(x, dtype) for x in floating):
        return "constant outside half's range"
    return ""
