"""Keep a convolution's backward from fixing the sizes of its input.

Inductor guards on the value of each stride there, only to learn their order. So a model that
convolves over time would be compiled again for each length, up to the recompile limit.
"""

from collections.abc import Callable
from typing import Any

import torch

from fxcast.torch_internals import patches
from fxcast.torch_internals.lowering import lower_for_fxcast

_BACKWARD = torch.ops.aten.convolution_backward.default


def _would_fix_sizes(graph: Any) -> bool:
    gradient, input = (x.meta["val"] for x in graph.current_node.args[:2])
    becomes_channels_last = graph.layout_opt and input.dim() == 4
    sizes = (*gradient.shape[1:], *input.shape[1:])
    return not becomes_channels_last and any(isinstance(x, torch.SymInt) for x in sizes)


def _lower(usual: Callable[..., Any], *args: Any) -> Any:
    from torch._inductor import lowering, virtualized

    graph = virtualized.V.graph
    if not _would_fix_sizes(graph):
        return usual(*args)
    as_traced, _ = lowering.constrain_to_fx_strides(graph.current_node, *args)
    return lowering.fallback_handler(_BACKWARD, False)(*as_traced)


PATCH = patches.Patch(
    "Inductor: keep a convolution's sizes dynamic",
    "training a convolution may compile again for each size",
    lambda undo: lower_for_fxcast(undo, _BACKWARD, _lower),
    [f"torch._inductor.lowering:{x}" for x in ("constrain_to_fx_strides", "fallback_handler")],
)
