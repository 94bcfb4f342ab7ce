"""Floats such as `1 / length`. To ask for the value of one would take a graph for each length."""

from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg

from fxcast.capture.loops import dynamo
from fxcast.capture.loops.body import Body
from fxcast.capture.loops.dynamo import Variable, emit


def is_one(variable: Variable) -> bool:
    number = dynamo.symbolic_float_in(variable)
    if number is None or dynamo.is_misread_by_inductor(number):
        return False
    return any(symbol.is_integer for symbol in free_symbols(number))


def beside(number: Variable, tensor: Variable) -> Variable:
    """A step is compiled for the value of a float, and for any value of a tensor."""
    other = dynamo.fake(tensor)
    if not dynamo.is_plain_tensor(tensor) or not other.is_floating_point():
        return number
    dtype = torch.promote_types(other.dtype, torch.float32)
    if not other.dim() and dtype != other.dtype:
        return number  # As a tensor it would be rounded to half, or widen the result.
    return emit(torch.full, (), number, dtype=dtype, device=other.device)


def before(body: Body, number: Variable) -> Variable | None:
    """The same float in the graph around the loop, where a step has computed it."""
    if dynamo.has_float_remainder(number.sym_num):
        return None
    if body.is_outside(number):
        return number
    try:
        with body.outside():
            return _computed_again(number.as_proxy().node, number.as_proxy().tracer)
    except _OfTheStep:
        return None


class _OfTheStep(Exception):
    pass


def _computed_again(node: Node, tracer: Any) -> Variable:
    value = node.meta.get("example_value")
    if tracer in dynamo.output().tracers:
        return Proxy(node, tracer)
    if isinstance(value, torch.SymInt) and dynamo.is_expressible(value):
        return dynamo.of_size(value)
    for outer, inner in tracer.lifted_freevars.items():
        if inner.node is node:
            return _computed_again(outer.node, outer.tracer)
    if node.op != "call_function" or not isinstance(value, torch.SymFloat):
        raise _OfTheStep
    return emit(node.target, *map_arg(node.args, lambda x: _computed_again(x, tracer)))  # type: ignore[arg-type]
