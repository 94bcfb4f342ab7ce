"""Products whose results are angles or masked scores, as the next few ops show."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.facts import Facts
from fxcast.analysis.nodes import op_name
from fxcast.policy import lists
from fxcast.torch_internals import fakes

_ON_THE_WAY = lists.TERMS | lists.CLAMPS | lists.REMAINDERS | lists.ops("nan_to_num setitem")
_MOST_NODES_ON_THE_WAY, _MOST_USERS = 16, 4
_TAKE_SCORES = lists.ops("cross_entropy exp log_softmax logsumexp softmax softmin")
_MOST_COORDINATES, _FEWEST_FREQUENCIES = 3, 16


def _consumers(node: Node) -> Iterator[Node]:
    """The first ops that a value reaches through views, scaling and masking alone."""
    way = [node]
    for reached in way:
        for user in itertools.islice(reached.users, _MOST_USERS):
            yield user
            is_on_the_way = op_name(user) in _ON_THE_WAY and user not in way
            if is_on_the_way and len(way) < _MOST_NODES_ON_THE_WAY:
                way.append(user)


def _takes_an_angle(node: Node) -> bool:
    name = op_name(node)
    return name in ("cos", "polar", "sin") or (name == "exp" and nodes.is_complex(node))


def _are_frequencies(shape: Sequence[int]) -> bool:
    """As in Fourier features, which map a few coordinates to many angles."""
    sizes = [fakes.size_hint(size) for size in shape] or [1]
    return min(sizes) <= _MOST_COORDINATES and max(sizes) >= _FEWEST_FREQUENCIES


def gives_angles(product: Node, weights: Sequence[Node], facts: Facts) -> bool:
    if op_name(product) in lists.CONVOLUTIONS:
        shape = getattr(facts.example_of(nodes.argument(product, 1, "weight")), "shape", ())
        sizes = [fakes.size_hint(size) for size in shape]
        is_pointwise = len(sizes) > 2 and math.prod(sizes[2:]) == 1
        may = is_pointwise and sizes[0] > sizes[1] and _are_frequencies(sizes[:2])
    else:
        shapes = (facts.tensors[weight].shape for weight in weights)
        may = op_name(product) in lists.MATMULS and all(map(_are_frequencies, shapes))
    return may and any(map(_takes_an_angle, _consumers(product)))


def gives_scores(product: Node) -> bool:
    return any(op_name(x) in _TAKE_SCORES for x in _consumers(product))


def may_add_mask(product: Node, facts: Facts) -> bool:
    if (addend := nodes.addend(product)) is None or op_name(product) in lists.CONVOLUTIONS:
        return False
    is_vector = facts.rank_of(addend) in (None, 0, 1)
    if not (is_vector or nodes.is_parameter(nodes.base(addend), facts.tensors)):
        return gives_scores(product)
    # It is likely a head's bias, but `addmm` is also how attention adds a mask for its keys.
    return op_name(product) != "linear" and "softmax" in map(op_name, _consumers(product))
