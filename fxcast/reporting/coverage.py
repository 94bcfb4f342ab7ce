"""Which of a compiled model's layers have reached no graph, and which rules no layer."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn.parameter import is_lazy

from fxcast.analysis import nodes
from fxcast.analysis.methods import is_product_layer
from fxcast.analysis.scopes import Scopes
from fxcast.errors import warn
from fxcast.reporting import lines
from fxcast.reporting.records import ModelRecord

_models = weakref.WeakKeyDictionary[nn.Module, ModelRecord]()
_warned = weakref.WeakKeyDictionary[Any, set[str]]()


def note_graph(
    gm: GraphModule, examples: Sequence[Any], scopes: Scopes, given: Iterable[Tensor]
) -> ModelRecord | None:
    """The record of the graph's model, if Dynamo's frame shows which that is.

    In the place of a `given` parameter, the graph may later get any other of that shape.
    """
    if (root := scopes.root) is None:
        return None
    if root not in _models:
        # An enabled model's uncompiled layers have rows of their own.
        modules = () if scopes.is_exact else root.named_modules()
        layers = [name for name, module in modules if is_product_layer(module)]
        _models[root] = ModelRecord(len(layers), layers)
    parameters = [x for x in examples if isinstance(x, nn.Parameter)]
    reached = {name for parameter in parameters for name in scopes.readers_of(parameter)}
    for body in (x for x in gm.modules() if isinstance(x, GraphModule)):
        calls = (x for x in body.graph.nodes if nodes.is_call(x) and x.meta.get("nn_module_stack"))
        reached |= {scope.name for node in calls for scope in scopes.of(node)}
    record = _models[root]
    record.in_no_graph = [name for name in record.in_no_graph if name not in reached]
    if shapes := {parameter.shape for parameter in given}:
        names = set(record.in_no_graph)
        missed = (x for x in root.parameters() if scopes.owner_of(x) in names and not is_lazy(x))
        record.shares_graphs |= any(x.shape in shapes for x in missed)
    return record


def is_news(topic: str, model: nn.Module | None) -> bool:
    """True once for each topic and model."""
    told = _warned.setdefault(is_news if model is None else model, set())
    is_first = topic not in told
    told.add(topic)
    return is_first


def warn_of_unmatched(rules: Iterable[str], model: nn.Module | None) -> None:
    if new := [rule for rule in rules if is_news(rule, model)]:
        warn(
            f"The rule {lines.listed(new)} matches nothing in this call. A module rule is "
            "one class, its name, or one glob over the names of named_modules(), such as '*' "
            "for the whole model. A pin needs its module, op and line as they were: after a change "
            "to the model, calibrate again."
        )


def forget() -> None:
    _models.clear()
    _warned.clear()
