"""Make an activation checkpoint recompute what its forward computed."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import checkpoint

from fxcast.torch_internals import patches

Function = Callable[..., Any]
Carrier = Callable[[Function], contextlib.AbstractContextManager[Function]]
"""Its block lasts for the checkpoint's forward, and gives the function to recompute with."""

_TAGGED = "tag_activation_checkpoint"


def _as_written(body: GraphModule, *args: Any, is_selective: bool, **options: Any) -> Any:
    if torch._guards.detect_fake_mode(args):  # A compiler traces the graph after all.
        return getattr(torch.ops.higher_order, _TAGGED)(body, *args, **options)
    options["use_reentrant"] = False
    if is_selective and (policy := body.meta.get("_checkpoint_context_fn")):
        options["context_fn"] = policy
    # Stopping early would leave a `vmap` in the body open.
    with checkpoint.set_checkpoint_early_stop(False):
        return checkpoint.checkpoint(body, *args, **options)


def replay_draws(module: GraphModule, is_selective: bool = True) -> None:
    """For a graph that may run as it is. Dynamo's op leaves random numbers to a compiler.

    Without one, it would recompute a dropout with another mask. Unless `is_selective`, all is
    recomputed, whatever the checkpoint's own policy.
    """
    op = getattr(torch.ops.higher_order, _TAGGED)
    for owner in (x for x in module.modules() if isinstance(x, GraphModule)):
        if calls := owner.graph.find_nodes(op="call_function", target=op):
            for call in calls:
                call.target = _as_written
                call.update_kwarg("is_selective", is_selective)
            owner.recompile()


def carrying(carry: Carrier) -> list[patches.Patch]:
    """For one that Dynamo did not compile. torch carries only autocast's thread-local state."""

    def reentrant(forward: Function, ctx: Any, function: Function, /, *args: Any) -> Any:
        with carry(function) as carried:
            return forward(ctx, carried, *args)

    def non_reentrant(
        steps: Function, function: Function, /, *args: Any, **kwargs: Any
    ) -> Generator[None]:
        with carry(function) as carried:
            yield from steps(carried, *args, **kwargs)

    without = "a checkpoint that is not compiled may be recomputed in float32"
    steps = "_checkpoint_without_reentrant_generator"
    if hasattr(checkpoint, f"{steps}_impl"):  # From torch 2.15.
        steps += "_impl"
    hooks: dict[str, tuple[str, Function]] = {
        "reentrant": ("checkpoint:CheckpointFunction.forward", reentrant),
        "non-reentrant": (f"checkpoint.{steps}", non_reentrant),
    }
    return [
        patches.wrapping(f"checkpoint: {kind} recomputation", without, f"torch.utils.{path}", hook)
        for kind, (path, hook) in hooks.items()
    ]
