"""Layers that a frame is given, as a helper with a graph break is, and not its own module's.

Dynamo would run the graph of one such layer for any other of the same shapes, whatever their rules.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from fxcast.analysis.scopes import Scopes
from fxcast.policy import Policy
from fxcast.torch_internals import regions

KindOf = Callable[[Tensor], Hashable]


def parameters(gm: GraphModule, scopes: Scopes) -> dict[Any, Tensor]:
    """The graph's parameters that come from a variable other than the module, by their sources."""
    from torch._dynamo.source import LocalSource, get_local_source_name

    found: dict[Any, Tensor] = {}
    for node in gm.graph.find_nodes(op="placeholder"):
        source = getattr(node, "_dynamo_source", None)
        if source and (name := get_local_source_name(source)):
            holder = regions.value_at(LocalSource(name))
            is_own = holder is scopes.frame or holder is scopes.root
            # Not the graph's example, which is a stand-in after DDP's graph splitter.
            if not is_own and isinstance(value := regions.value_at(source), nn.Parameter):
                found[source] = value
    return found


class Treatments:
    """What a policy's rules do to each parameter's layer; None if it is in no known model."""

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self._model, self._policy, self._known = weakref.ref(model), policy, WeakIdKeyDictionary()

    def __call__(self, parameter: Tensor) -> Hashable:
        if parameter not in self._known:
            from fxcast.torch_internals.frames import running_modules

            # The model may have got new parameters, or the graph may now serve a copy of it.
            self._learn(running_modules()[0])
            self._learn(self._model())
        return self._known.setdefault(parameter, None)

    def _learn(self, model: nn.Module | None) -> None:
        if model is not None:
            scopes = Scopes(model)
            self._known.update((x, scopes.treatment(x, self._policy)) for x in model.parameters())


def keep_apart(given: dict[Any, Tensor], kind_of: KindOf) -> None:
    """Keep the graph from serving parameters of another kind in the places of these."""
    for source, parameter in given.items():
        _guard_kind(source, kind_of, kind_of(parameter))


def _guard_kind(source: Any, kind_of: KindOf, kind: Hashable) -> None:
    from torch._dynamo.guards import install_guard

    def add(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda parameter: kind_of(parameter) == kind,
            [f"{guard.name} is under the same rules of fxcast"],
            guard.user_stack,
        )

    install_guard(source.make_guard(add))
