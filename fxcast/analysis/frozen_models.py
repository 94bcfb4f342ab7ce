"""What `freeze` leaves on a model, for the graphs that are later made of it."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from fxcast.policy import FIELDS, Policy, auto, names
from fxcast.runtime.frozen import FrozenWeight

_ATTRIBUTE = "fxcast_frozen"


class Frozen(NamedTuple):
    policy: Policy
    notes: list[str]


def mark(model: nn.Module, frozen: Frozen) -> None:
    vars(model)[_ATTRIBUTE] = frozen


def mark_of(model: nn.Module | None) -> Frozen | None:
    return None if model is None else vars(model).get(_ATTRIBUTE)


def policy_for(model: nn.Module | None, given: Policy, tensors: Iterable[object]) -> Policy:
    """`given`, with each field that is at its default as it was when the weights were frozen."""
    dtypes = [x.rounded.dtype for x in tensors if isinstance(x, FrozenWeight)]
    frozen, default = mark_of(model), Policy()
    if frozen is None and not dtypes:
        return given
    own = frozen.policy if frozen else Policy(dtypes[0])
    if given.dtype not in (auto.AUTO, default.dtype, own.dtype):
        raise ValueError(
            f"this model is frozen in {names.of_dtype(own.dtype)}, and cannot run in "
            f"{names.of_dtype(given.dtype)}. Leave out the dtype, or freeze a float32 model in it"
        )
    chosen = {x: getattr(given, x) for x in FIELDS if getattr(given, x) != getattr(default, x)}
    return dataclasses.replace(own, **(chosen | {"dtype": own.dtype}))
