"""What `freeze` leaves on a model and its modules.

Pickles of frozen models name these classes and their fields, so none may move or be renamed.
"""

import dataclasses
import weakref
from typing import Any, NamedTuple

from torch import nn

from fxcast.policy import Policy

by_module: "weakref.WeakValueDictionary[int, Places]" = weakref.WeakValueDictionary()
"""By its `id`, which is all that a graph knows of a module outside the compiled model."""


class Frozen(NamedTuple):
    policy: Policy
    notes: list[str]


@dataclasses.dataclass
class Rules:
    """Of one frozen model, which they do not keep alive."""

    policy: Policy
    float_modules: dict[str, type[nn.Module] | str | None]
    """For the name of each module, the rule that covers it."""


class Place(NamedTuple):
    rules: Rules
    name: str
    twins: list[str]
    """The names of all modules of its class."""


class Places:
    """Of one module, in each model that was frozen. A copy or a pickle makes its own."""

    def __init__(self, module: nn.Module, places: list[Place]) -> None:
        self.module, self.places = module, places
        by_module[id(module)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        Places.__init__(self, **state)


def places_of(identity: int) -> list[Place]:
    return found.places if (found := by_module.get(identity)) else []
