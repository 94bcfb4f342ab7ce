"""What the bytecode of a module's method shows, before anything has run it."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from fxcast.policy import lists, names

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Body(NamedTuple):
    has_loop: bool = False
    has_product: bool = False
    attributes: frozenset[str] = frozenset()
    """Those that it uses as they are: `a` of `self.a(x)`, and not of `self.a.b(x)`."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.cache
def _read(code: CodeType) -> Body:
    steps = list(_instructions(code))
    attributes = frozenset(
        step.argval
        for step, following in itertools.pairwise(steps)
        if step.opname in _ATTRIBUTE_LOADS and following.opname not in _ATTRIBUTE_LOADS
    )
    jumps = (x for x in steps if x.opcode in (*dis.hasjrel, *dis.hasjabs))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} | attributes
    has_operator = any(x.opname == "BINARY_MATRIX_MULTIPLY" or x.argrepr == "@" for x in steps)
    return Body(
        # From Python 3.12, the end of an exception handler jumps back too.
        has_loop=any(x.argval < x.offset and "NO_INTERRUPT" not in x.opname for x in jumps),
        has_product=has_operator
        or not lists.WITH_PRODUCTS.isdisjoint(map(names.canonical, loaded)),
        attributes=attributes,
    )


def body_of(method: Callable[..., Any]) -> Body:
    """Of the function inside any decorators. Empty if it is not written in Python."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return _read(code) if isinstance(code, CodeType) else Body()


def is_product_layer(module: nn.Module) -> bool:
    """Whether a module's forward multiplies by a matrix of its own."""
    is_stock = any(names.of_module(cls) in lists.PRODUCTS for cls in type(module).__mro__)
    if is_stock or isinstance(module, nn.MultiheadAttention):
        return True
    has_matrix = any(x.dim() > 1 for x in module.parameters(recurse=False))
    return has_matrix and body_of(type(module).forward).has_product
