"""Layers that a frame is given, as a helper with a graph break is, and not its own module's.

Dynamo would run the graph of one such layer for any other of the same shapes, whatever their rules.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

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


class _Entry(NamedTuple):
    """It refers to the layer, since `swap_tensors` refuses a tensor that has a weak reference."""

    layer: Callable[[], nn.Module | None]
    name: str
    treatment: Hashable

    def is_for(self, parameter: Tensor) -> bool:
        return getattr(self.layer(), self.name, None) is parameter


class Treatments:
    """What a policy's rules do to each parameter's layer; None if it is in no known model."""

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self._model, self._policy = weakref.ref(model), policy
        self._entries: dict[int, _Entry | None] = {}

    def __call__(self, parameter: Tensor) -> Hashable:
        entry = self._entries.get(key := id(parameter))
        if key not in self._entries or (entry and not entry.is_for(parameter)):
            from fxcast.torch_internals.frames import running_modules

            # The model may have got new parameters, or the graph may now serve a copy of it.
            self._entries[key] = None
            running, own = running_modules()[0], self._model()
            if running is not None and running is not own:
                self._learn(running)
            if own is not None:
                self._learn(own)
            entry = self._entries[key]
        return entry and entry.treatment

    def _learn(self, model: nn.Module) -> None:
        scopes = Scopes(model)
        for layer in model.modules():
            for name, parameter in layer.named_parameters(recurse=False):
                treatment = scopes.treatment(parameter, self._policy)
                self._entries[id(parameter)] = _Entry(weakref.ref(layer), name, treatment)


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
