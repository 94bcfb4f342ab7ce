"""Which of a compiled model's layers have reached no graph."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fxcast.analysis import nodes
from fxcast.analysis.methods import is_product_layer
from fxcast.analysis.scopes import Scopes
from fxcast.reporting.records import ModelRecord

_models = weakref.WeakKeyDictionary[nn.Module, ModelRecord]()
_warned = weakref.WeakSet[Any]()


def note_graph(gm: GraphModule, examples: Sequence[Any], scopes: Scopes) -> ModelRecord | None:
    """The record of the graph's model, if Dynamo's frame shows which that is."""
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
    return record


def is_first_give_up(model: nn.Module | None) -> bool:
    key = is_first_give_up if model is None else model
    is_first = key not in _warned
    _warned.add(key)
    return is_first


def forget() -> None:
    _models.clear()
    _warned.clear()
