"""Choose the values that each step keeps for its backward: the fewest bytes, as a minimum cut.

Backward computes the rest again, but a product only within the user's checkpoint, and never a
random draw or a custom op. torch's own partitioner would count the weights, which cost a scan
nothing.
"""

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Node

from fxcast.ops.scan import graphs
from fxcast.torch_internals import aten, aten_graphs, fakes

_CHEAP_NAMES = """
    _fused_rms_norm _log_softmax _native_batch_norm_legit_no_training _softmax _to_copy _unsafe_view
    amax amin cat constant_pad_nd copy embedding empty_like full_like gather glu index index_select
    log_sigmoid_forward logsumexp masked_fill max mean native_group_norm native_layer_norm new_zeros
    ones_like select_scatter slice_scatter stack sum var_mean zeros_like
"""
_CHEAP = frozenset(f"aten::{name}" for name in _CHEAP_NAMES.split()) | {"fxcast::peak"}
"""Beside views and pointwise ops."""
_ACTIVATIONS = ("aten::sigmoid", "aten::tanh")
_SOURCE, _SINK = -1, -2


def _is_cheap(node: Node) -> bool:
    if node.op == "placeholder" or graphs.has_effect(node):
        return False
    name = aten.operator_name(node.target)
    return (
        (aten_graphs.is_recomputed(node) and name is not None and not graphs.is_custom(node))
        or node.target is operator.getitem
        or isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        or graphs.is_view(node)
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
        or name in _CHEAP
    )


def _cost(node: Node, rows: Collection[Node]) -> float:
    """A view would keep all of its base. In a tie, a row wins, since it needs no copy.

    Next comes an activation in float64, which is slow to compute again.
    """
    if not graphs.is_tensor(node) or graphs.is_view(node):
        return math.inf
    traced = node.meta["val"]
    is_slow = traced.dtype == torch.float64 and aten.operator_name(node.target) in _ACTIVATIONS
    rank = -2 if node in rows else -1 if is_slow else 1
    return 4 * fakes.size_hint(traced.numel()) * traced.element_size() + rank


def cheapest(
    forward: list[Node],
    needed: Collection[Node],
    rows: Collection[Node],
    free: Collection[Node] = (),
) -> list[Node]:
    """Some of the `forward` nodes, from which the `needed` ones follow with cheap ops alone."""
    import networkx  # type: ignore[import-untyped]

    # Each node is an edge, from an even number to the next, so that cutting it means keeping it.
    entries, network = {node: 2 * i for i, node in enumerate(forward)}, networkx.DiGraph()
    network.add_nodes_from([_SOURCE, _SINK])
    for node, entry in entries.items():
        network.add_edge(entry, entry + 1, capacity=0 if node in free else _cost(node, rows))
        network.add_edges_from(
            (entries[x] + 1, entry) for x in node.all_input_nodes if x in entries
        )
        if not _is_cheap(node):
            network.add_edge(_SOURCE, entry)
    network.add_edges_from((entries[node] + 1, _SINK) for node in forward if node in needed)
    _, (before, _) = networkx.minimum_cut(network, _SOURCE, _SINK)
    cut = {node for node, entry in entries.items() if entry in before and entry + 1 not in before}
    used = graphs.ancestors(needed, cut)
    return [node for node in forward if node in cut and node in used]
