"""`flex_attention` is attention with a graph for its scores, and two more results."""

from torch.fx import Node

from fxcast.analysis import nodes

CAPTURED = 7
"""The position of the tensors that `score_mod` reads. They get gradients, and are never cast."""


def is_one(node: Node) -> bool:
    return nodes.op_name(node) == "flex_attention"


def _is_read(node: Node) -> bool:
    """torch rescales both statistics and transformers casts one, even if nothing reads them."""
    idle = "mul", "to", "_assert_tensor_metadata"
    return any(
        nodes.spelling(x) not in idle or "out" in x.kwargs or _is_read(x) for x in node.users
    )


def has_read_statistics(node: Node) -> bool:
    return any(user.args[1:] != (0,) and _is_read(user) for user in node.users)
