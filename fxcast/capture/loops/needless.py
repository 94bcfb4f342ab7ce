"""Work that a step does for nothing, and that backward must not enter.

Eager code gives it no gradient. A scan's backward is the same at each step and gives it zeros,
which an infinite derivative turns into NaN, and a custom backward into anything.
"""

from collections.abc import Collection, Iterable, Mapping

from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.nodes import op_name, value
from fxcast.policy import lists

_MAY_SPOIL_ZEROS = lists.ops("""
    acos acosh asin atan2 atanh autograd_function_apply div exp expm1 linalg_norm linalg_vector_norm
    log log10 log1p log2 logaddexp logit logsumexp norm pow reciprocal rsqrt sqrt std xlogy
""")


def _reached_by_backward(results: Iterable[Node], earlier: Mapping[Node, Node]) -> set[Node]:
    found, waiting = set[Node](), list(results)
    while waiting:
        node = waiting.pop()
        if node not in found and any(x.requires_grad for x in nodes.tensors_in(value(node))):
            found.add(node)
            waiting += [earlier[node]] if node in earlier else node.all_input_nodes
    return found


def _may_spoil_zeros(node: Node) -> bool:
    name, number = op_name(node), nodes.argument(node, 1, "other")
    if isinstance(number, int | float) and (name == "div" or (name == "pow" and number >= 1)):
        return False
    return name in _MAY_SPOIL_ZEROS


def spoils_gradients(
    at_each_step: Collection[Node], at_the_end: Collection[Node], next_states: Mapping[Node, Node]
) -> bool:
    """Whether the last step needs another backward than the rest, given the results in use."""
    at_any_step = _reached_by_backward([*at_each_step, *at_the_end], next_states)
    passed_on = (node for state, node in next_states.items() if state in at_any_step)
    in_last_step = _reached_by_backward([*at_each_step, *at_the_end], {})
    in_the_others = _reached_by_backward([*at_each_step, *passed_on], {})
    return any(map(_may_spoil_zeros, in_last_step ^ in_the_others))
