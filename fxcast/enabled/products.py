"""One product in uncompiled code, as a graph of its own.

Through the passes it gets the policy, kernels, weight cache and gradient scale of any other graph,
and gives the dtype that it had.
"""

import contextlib
import dataclasses
import linecache
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from fxcast import pipeline
from fxcast.analysis.autocast import Region
from fxcast.analysis.facts import Target
from fxcast.analysis.scopes import Scopes
from fxcast.policy import Policy, lists, names, rules
from fxcast.reporting.records import GraphRecord, uncompiled_products
from fxcast.torch_internals import dispatcher, fakes, memory, modes

Function = Callable[..., Any]

_LITERALS = (bool, int, float, str, type(None), torch.dtype)


class _Operand(NamedTuple):
    traits: tuple[object, ...]
    is_weight: bool = False
    is_transposed: bool = False
    """The graph is given the parameter, so that its copy is cached, and transposes it."""


class _Items(NamedTuple):
    container: type
    items: tuple[Any, ...]


class Call(NamedTuple):
    """All that the plan of a product depends on. Sizes are not among it."""

    function: Function
    arguments: _Items
    file: str
    line: int
    rule: str
    registered_rules: str
    region: Region | None


def describe(item: Any, operands: list[Any]) -> Any:
    """Arguments in a hashable form. What the graph will take as inputs is added to `operands`."""
    if type(item) in _LITERALS:
        return item
    if isinstance(item, list | tuple):
        container = list if isinstance(item, list) else tuple
        return _Items(container, tuple(describe(x, operands) for x in item))
    if not isinstance(item, Tensor):
        operands.append(item)
        return _Operand((type(item),))
    transposed = memory.parameter_transposed_by(item)
    operands.append(tensor := item if transposed is None else transposed)
    identity = id(tensor) if isinstance(tensor, nn.Parameter) else None
    traits = (tensor.dtype, tensor.device, tensor.layout, tensor.dim(), identity)
    return _Operand(traits, memory.is_parameter_or_view(item), transposed is not None)


def _needs_context(name: str, operands: list[_Operand], module: nn.Module | None) -> bool:
    """Scores may get a mask, angles need float32, and weights may be multiplied to be stored."""
    weights = [operand.is_weight for operand in operands]
    has_weight = any(weights) or (name == "linear" and isinstance(module, nn.Linear))
    return name in lists.MATMULS and (not has_weight or all(weights))


def _graph_of(call: Call, module: nn.Module | None) -> GraphModule:
    graph, operands = Graph(), list[_Operand]()
    transposes: list[Node] = []

    def argument(item: Any) -> Any:
        if isinstance(item, _Items):
            return item.container(map(argument, item.items))
        if not isinstance(item, _Operand):
            return item
        operands.append(item)
        with graph.inserting_before(transposes[0]) if transposes else contextlib.nullcontext():
            given = graph.placeholder(f"operand_{len(operands)}")
        if not item.is_transposed:
            return given
        transposes.append(graph.call_method("t", (given,)))
        return transposes[-1]

    args, kwargs = argument(call.arguments)
    spelling = names.spelling(call.function)
    if getattr(Tensor, spelling, None) is call.function:
        node = graph.call_method(spelling, args, dict(kwargs))
    else:
        node = graph.call_function(call.function, args, dict(kwargs))
    graph.output(node)
    code = linecache.getline(call.file, call.line).strip()
    node.meta["stack_trace"] = f'File "{call.file}", line {call.line}, in call\n    {code}\n'
    node.meta["fxcast_needs_context"] = _needs_context(names.canonical(spelling), operands, module)
    if call.rule:
        rules.set_rule(node, call.rule)
    return GraphModule(nn.Module(), graph)


def as_uncompiled(record: GraphRecord, reason: str = "{}; not compiled") -> GraphRecord:
    rows = [row._replace(reason=reason.format(row.reason)) for row in record.rows]
    return dataclasses.replace(record, rows=rows, is_graph=False)


def _under_function_transform(record: GraphRecord) -> GraphRecord:
    """No gradient is scaled there."""
    rows = [row.under_function_transform() for row in record.rows]
    is_scaled = None if record.scales_gradients is None else False
    return dataclasses.replace(record, rows=rows, scales_gradients=is_scaled)


def _reference(module: nn.Module | None) -> Callable[[], nn.Module | None]:
    return type(None) if module is None else weakref.ref(module)


class Product:
    """It refers to modules weakly, since it is kept for as long as its module lives."""

    def __init__(self, call: Call, root: nn.Module | None, module: nn.Module | None) -> None:
        self.call = call
        self._root, self._module = map(_reference, (root, module))
        self.place = self._module, call.function, call.file, call.line
        self._run: Function | None = None

    def graph(self) -> GraphModule:
        return _graph_of(self.call, self._module())

    def scopes(self) -> Scopes:
        return Scopes(self._root(), self._module(), is_exact=True)

    def run(self, policy: Policy, operands: Sequence[Any]) -> Any:
        if self._run is None:
            with modes.without_dispatch_modes():
                examples = list(map(fakes.outside_transforms, operands))
                half = pipeline.rewrite(
                    self.graph(), examples, policy, Target.MODULE, self.scopes(), self.call.region
                )
            record = as_uncompiled(half.meta["fxcast_record"])
            self._records = {False: record, True: _under_function_transform(record)}
            self._run = half.forward
        uncompiled_products[self.place] = self._records[dispatcher.in_function_transform()]
        return self._run(*operands)
