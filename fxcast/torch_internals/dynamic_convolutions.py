"""Keep a convolution's backward from fixing the sizes of its input.

Inductor guards on the value of each stride there, only to learn their order. So a model that
convolves over time would be compiled again for each length, up to the recompile limit.
"""

import contextlib
from typing import Any

import torch

from fxcast.torch_internals import patches
from fxcast.torch_internals.inductor import compiles_for_fxcast


def _would_fix_sizes(graph: Any) -> bool:
    gradient, input = (x.meta["val"] for x in graph.current_node.args[:2])
    becomes_channels_last = graph.layout_opt and input.dim() == 4
    sizes = (*gradient.shape[1:], *input.shape[1:])
    return not becomes_channels_last and any(isinstance(x, torch.SymInt) for x in sizes)


def _apply(undo: contextlib.ExitStack) -> None:
    from torch._inductor import lowering, virtualized

    op = torch.ops.aten.convolution_backward.default
    usual, by_aten = lowering.lowerings[op], lowering.fallback_handler(op, False)

    def lower(*args: Any) -> Any:
        graph = virtualized.V.graph
        if not (compiles_for_fxcast() and _would_fix_sizes(graph)):
            return usual(*args)
        as_traced, _ = lowering.constrain_to_fx_strides(graph.current_node, *args)
        return by_aten(*as_traced)

    undo.callback(lowering.lowerings.__setitem__, op, usual)
    lowering.lowerings[op] = lower


PATCH = patches.Patch(
    "Inductor: keep a convolution's sizes dynamic",
    "training a convolution may compile again for each size",
    _apply,
    [f"torch._inductor.lowering:{x}" for x in ("constrain_to_fx_strides", "fallback_handler")],
)
