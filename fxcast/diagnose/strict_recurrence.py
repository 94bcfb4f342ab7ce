"""Recurrent ops that round their activations as a GPU does. The CPU's kernels round fewer."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fxcast import formats
from fxcast.analysis import nodes, recurrences
from fxcast.cells.call import STEPS
from fxcast.cells.layer import Layer, layer_by_layer
from fxcast.kernels.reference import rnn, rounded_value, widen
from fxcast.ops import recurrent


def _run(is_step: bool, stack: Layer, rounded: Sequence[Tensor], dropout: float) -> list[Tensor]:
    def through_half(tensor: Tensor) -> Tensor:
        return rounded_value(tensor, tensor.detach().to(rounded[0].dtype))

    copies = formats.unpacked(stack._replace(weights=rounded)).weights
    weights = list(map(rounded_value, stack.weights, copies))
    wide = stack._replace(input=widen(stack.input), weights=weights)
    # cuDNN holds a sequence's state in half. A single step only rounds what it multiplies.
    stores = [through_half] if is_step else [through_half, through_half]
    return layer_by_layer(wide, lambda layer, _: rnn.both_directions(layer, *stores), dropout)


def _strict_call(op: str, *args: Any) -> Any:
    return recurrent.run_call(op, *args, run=functools.partial(_run, op in STEPS))


def round_activations(module: GraphModule) -> GraphModule:
    """Change a transformed module's half recurrent ops in place, unless they are on a GPU."""
    for inner in (x for x in module.modules() if isinstance(x, GraphModule)):
        for node in inner.graph.nodes:
            row, is_ours = node.meta.get("fxcast_row"), nodes.is_fxcast_op(node)
            if is_ours and row and row.op in recurrent.OPS and node.meta["fxcast_is_half"]:
                if not recurrences.is_on_cuda(node):
                    node.target, node.args = _strict_call, (row.op, *node.args)
                    inner.recompile()
    return module
