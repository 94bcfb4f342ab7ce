"""Errors for whoever trains a frozen model. None of them is in the way of its calls.

Its outputs are not marked to refuse a gradient: they would then require one, which breaks
`.numpy()`, and nobody could train a head on them.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxcast.runtime.frozen import NO_TRAINING
from fxcast.torch_internals import autograd_functions, patches

_alive: "weakref.WeakSet[FrozenTrain]" = weakref.WeakSet()


class FrozenTrain:
    """A frozen model's `train`. A copy of the model makes its own, and a pickle names it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        _alive.add(self)
        _watch_training()

    def __setstate__(self, state: dict[str, Any]) -> None:
        FrozenTrain.__init__(self, **state)

    def __call__(self, mode: bool = True) -> nn.Module:
        if mode:
            raise RuntimeError(NO_TRAINING)
        return type(self.model).train(self.model, mode)


def _explain(error: RuntimeError) -> None:
    if _alive and "does not require grad and does not have a grad_fn" in str(error):
        error.args = (f"{error}. The likely cause: {NO_TRAINING}",)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Backward goes through if an input requires a gradient, and the step then does nothing."""
    if torch.compiler.is_compiling() or not _alive:
        return
    groups = [group["params"] for group in optimizer.param_groups]
    if not any(x.requires_grad or x.grad is not None for group in groups for x in group):
        frozen = {x for train in _alive for x in train.model.parameters()}
        if not all(map(frozen.isdisjoint, groups)):
            raise RuntimeError(NO_TRAINING)


_PATCH = autograd_functions.hearing_of_errors(
    "backward from a frozen model's output fails in torch's words alone", _explain
)


@functools.cache
def _watch_training() -> None:
    patches.install(_PATCH)
    register_optimizer_step_pre_hook(_before_step)


def refuse(model: nn.Module) -> None:
    vars(model)["train"] = FrozenTrain(model)
