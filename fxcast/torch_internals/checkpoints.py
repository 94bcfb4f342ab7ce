"""Carry thread-local state into an activation checkpoint that Dynamo did not compile.

torch carries autocast's state to the recomputation, and has no hook for anyone else's.
"""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

from torch.utils import checkpoint

from fxcast.torch_internals import patches

Function = Callable[..., Any]
Carrier = Callable[[Function], contextlib.AbstractContextManager[Function]]
"""Its block lasts for the checkpoint's forward, and gives the function to recompute with."""


def carrying(carry: Carrier) -> list[patches.Patch]:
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
