"""Layers that a frame is given, as a helper with a graph break is, and not its own module's.

Dynamo would run the graph of one such layer for any other of the same shapes, whatever their rules.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from fxcast.analysis.scopes import Scopes


def parameters(gm: GraphModule, examples: Sequence[Any], scopes: Scopes) -> dict[Any, Tensor]:
    """The graph's parameters that come from a variable other than the module, by their sources."""
    from torch._dynamo.source import get_local_source_name

    from fxcast.torch_internals import frames

    found: dict[Any, Tensor] = {}
    for node, example in zip(gm.graph.find_nodes(op="placeholder"), examples, strict=False):
        source = getattr(node, "_dynamo_source", None)
        if source and isinstance(example, nn.Parameter) and (name := get_local_source_name(source)):
            holder = frames.variables().get(name)
            if holder is not scopes.frame and holder is not scopes.root:
                found[source] = example
    return found


def keep_apart(
    given: dict[Any, Tensor], model: nn.Module | None, kind_of: Callable[[Tensor], Hashable]
) -> None:
    """Keep the graph from serving the model's parameters of another kind in the places of these."""
    if not given or model is None:
        return
    kinds = {id(parameter): kind_of(parameter) for parameter in model.parameters()}
    for source, parameter in given.items():
        _guard_kind(source, kinds, kinds.get(id(parameter)))


def _guard_kind(source: Any, kinds: dict[int, Hashable], kind: Hashable) -> None:
    from torch._dynamo.guards import install_guard

    def add(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda parameter: kinds.get(id(parameter), kind) == kind,
            [f"{guard.name} is under the same rules of fxcast"],
            guard.user_stack,
        )

    install_guard(source.make_guard(add))
