"""What a graph shows about the range of its values, with no data to look at."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.facts import Facts
from fxcast.analysis.nodes import op_name
from fxcast.policy import lists
from fxcast.torch_internals import dispatcher, fx_graphs

_SCALARS = (int, float, torch.SymInt, torch.SymFloat)
_STORE_CONSTANTS = lists.ops("""
    add as_tensor div fill full full_like index_fill masked_fill mul nan_to_num new_full pad
    scalar_tensor setitem sub tensor where
""")
_SCALARS_AS_TENSORS = lists.ops("as_tensor scalar_tensor tensor")
_KEEP_HUGE = _STORE_CONSTANTS | lists.STOCK_PRODUCTS | lists.TERMS | {"abs"}
_KEEP_TINY = lists.COPIES | lists.ops("abs neg")


def _numbers(node: Node) -> list[float]:
    arguments = [*node.args, *node.kwargs.values()]
    if op_name(node) in ("full", "new_full", "setitem", "pad"):
        arguments = [x for x in arguments if not isinstance(x, tuple | list)]
    numbers = (x for x in nodes.constants_in(arguments) if type(x) in (int, float))
    return [abs(number) for number in numbers if number and math.isfinite(number)]


def _overflows(number: float, dtype: torch.dtype) -> bool:
    return number > torch.finfo(dtype).max


def _vanishes(number: float, dtype: torch.dtype) -> bool:
    info = torch.finfo(dtype)
    return number <= info.smallest_normal * info.eps / 2


def has_unfit_constant(node: Node, dtype: torch.dtype) -> bool:
    """Whether half cannot hold one of an op's numbers, or one may change from call to call."""
    if op_name(node) in lists.PRODUCTS:
        scalars = [node.kwargs.get(name) for name in ("alpha", "beta")]
        numbers = [abs(x) for x in scalars if isinstance(x, int | float) and x]
    else:
        numbers = _numbers(node)
        scalars = [x for x in nodes.arguments(node).values() if isinstance(x, Node)]
        if any(isinstance(nodes.value(x), _SCALARS) for x in scalars):
            return True
    return any(_overflows(x, dtype) or _vanishes(x, dtype) for x in numbers)


def _holds_huge_value(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.layout != torch.strided:
        return False
    if tensor.dtype not in (torch.float32, torch.float64) or dispatcher.in_function_transform():
        return False
    return bool((tensor.isfinite() & (tensor.abs() > torch.finfo(dtype).max)).any())


def _factors(node: Node) -> list[float]:
    """The constants that a product or a quotient scales by."""
    divides = op_name(node) == "div" and isinstance(node.args[0] if node.args else node, Node)
    return [1 / number if divides else number for number in _numbers(node)]


def _sources_of_magnitude(node: Node) -> list[Node]:
    if op_name(node) in lists.ATTENTION:
        return nodes.nodes_in(nodes.argument(node, 2, "value"))
    return nodes.value_operands(node)[: 1 if op_name(node) == "div" else None]


def _is_tiny(node: Node, tiny: set[Node], dtype: torch.dtype) -> bool:
    """Unlike a huge value, a tiny one is harmless once it is added to something else."""
    name, sources = op_name(node), _sources_of_magnitude(node)
    if name in ("mul", "div") and any(_vanishes(x, dtype) for x in _factors(node)):
        return True
    if name in _SCALARS_AS_TENSORS and (numbers := _numbers(node)):
        return _vanishes(max(numbers), dtype)
    if tiny.isdisjoint(sources):
        return False
    if name in _KEEP_TINY:
        return all(x in tiny for x in sources if nodes.may_be_floating(x)) or name in lists.VIEWS
    return name in ("mul", "div")


def out_of_range(graph: Graph, facts: Facts) -> set[Node]:
    """Values that a constant has put outside half's range, such as an additive mask of -1e9."""
    dtype, huge, tiny = facts.policy.dtype, set[Node](), set[Node]()
    huge_groups: set[Hashable] = set()
    for node in graph.nodes:
        name, sources = op_name(node), _sources_of_magnitude(node)
        if node in facts.tensors and (node in facts.fixed or fx_graphs.is_from_a_module(node)):
            is_huge = _holds_huge_value(facts.tensors[node], dtype)
        else:
            is_huge = name in _STORE_CONSTANTS and any(_overflows(x, dtype) for x in _factors(node))
        if is_huge or (name in _KEEP_HUGE and not huge.isdisjoint(sources)):
            huge_groups.add(facts.effects.group(node))
        if huge_groups and facts.effects.group(node) in huge_groups:
            if nodes.may_be_floating(node):
                huge.add(node)
        if _is_tiny(node, tiny, dtype):
            tiny.add(node)
    return huge | tiny


def _is_model_state(node: Node) -> bool:
    source = fx_graphs.dynamo_source(node)
    return (
        node.op == "get_attr"
        or source.startswith("L['self']")
        or any(table in source for table in ("._buffers[", "._modules["))
    )


def find_fixed(graph: Graph, facts: Facts) -> None:
    """Add to `facts.fixed` all that depends on no parameter and no floating argument."""
    effects, varying = facts.effects, set[Hashable]()
    for node in graph.nodes:
        if nodes.is_call(node):
            varies = any(effects.group(x) in varying for x in nodes.value_operands(node)) or (
                node.op == "call_module" and _has_parameters(nodes.attribute(node))
            )
        else:
            tensor = facts.tensors.get(node)
            is_weight = nodes.is_parameter(node, facts.tensors) or (
                tensor is not None and tensor.requires_grad
            )
            is_argument = not _is_model_state(node) and nodes.may_be_floating(node)
            varies = (is_weight or is_argument) and node not in facts.fixed
        if varies:
            varying.update(map(effects.group, [node, *effects.written_by(node)]))
        elif effects.group(node) not in varying:
            facts.fixed.add(node)


def _has_parameters(module: Any) -> bool:
    return next(module.parameters(), None) is not None
