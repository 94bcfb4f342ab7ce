"""Answer yes while Dynamo traces a guard that asks whether autocast is on."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from fxcast.analysis import guards
from fxcast.torch_internals import dispatcher


def is_query(function: Any) -> bool:
    """By name, because `enable` wraps them."""
    return function.__name__ in guards.QUERIES and function.__module__ == "torch"


def _python_value(variable: Any) -> Any:
    from torch._dynamo import variables

    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.TupleVariable | variables.ListVariable):
        return list(map(_python_value, variable.items))
    if variable.is_python_constant():
        return variable.as_python_constant()
    return getattr(variable, "value", None)


def _look_up(tx: Any, name: str) -> Any:
    if (variable := tx.symbolic_locals.get(name)) is None:
        return tx.f_globals.get(name)
    if name in tx.cell_and_freevars():
        try:
            variable = tx.output.side_effects.load_cell(variable)
        except torch._dynamo.exc.Unsupported:  # It has not been assigned yet.
            return None
    return _python_value(variable)


def _askers(tx: Any) -> Iterator[guards.Asker]:
    while tx is not None:
        yield guards.Asker(
            tx.f_code, tx.lineno, functools.partial(_look_up, tx), tx.symbolic_locals
        )
        tx = tx.parent


def answer(tx: Any, query: str) -> Any:
    """None where the truth will do."""
    from fxcast.torch_internals.frames import running_modules

    if dispatcher.any_autocast_enabled():
        return None
    if guards.is_guard(query, _askers(tx), lambda: running_modules()[0]):
        return torch._dynamo.variables.ConstantVariable.create(guards.QUERIES[query])
    return None
