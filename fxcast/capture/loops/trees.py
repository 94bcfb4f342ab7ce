"""Tuples, lists and dicts of variables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationExisting, ValueMutationNew
from torch.utils._pytree import is_namedtuple_class

from fxcast.capture.loops import dynamo
from fxcast.capture.loops.dynamo import Variable, symbolic


class Branch(NamedTuple):
    kind: type
    keys: list[Any]
    children: list[Variable]

    @property
    def is_mutable(self) -> bool:
        return self.kind in (list, dict)

    def is_like(self, other: "Branch | None") -> bool:
        return other is not None and (self.kind, self.keys) == (other.kind, other.keys)

    def holding(self, children: Sequence[Variable]) -> Variable:
        if self.kind is dict:
            items = dict(zip(map(dynamo.constant, self.keys), children, strict=True))
            return variables.ConstDictVariable(items, mutation_type=ValueMutationNew())
        if self.kind is list:
            return variables.ListVariable(list(children), mutation_type=ValueMutationNew())
        if self.kind is tuple:
            return variables.TupleVariable(list(children))
        return dynamo.call(self.kind, *children)


def watch(container: Variable) -> None:
    """Dynamo notes the writes to a container that it takes to be older than the frame."""
    container.mutation_type = ValueMutationExisting()


def was_written(watched: Variable) -> bool:
    """Even if it holds again what it held."""
    return watched.mutation_type.is_modified


def _unpacked(variable: Variable) -> list[Variable]:
    return dynamo.call(tuple, variable).unpack_var_sequence(dynamo.translator())


def _is_plain_namedtuple(kind: type) -> bool:
    return is_namedtuple_class(kind) and kind.__bases__ == (tuple,)


def branch_of(variable: Variable) -> Branch | None:
    if symbolic(variable) or dynamo.is_tensor(variable):
        return None
    try:
        kind = variable.python_type()
    except NotImplementedError:
        return None
    if kind is dict:
        keys = _unpacked(variable)
        if not all(key.is_python_constant() for key in keys):
            return None
        values = _unpacked(variable.call_method(dynamo.translator(), "values", [], {}))
        return Branch(kind, [key.as_python_constant() for key in keys], values)
    if kind in (tuple, list) or _is_plain_namedtuple(kind):
        children = _unpacked(variable)
        return Branch(kind, list(range(len(children))), children)
    return None
