"""Keep the `maxlen` of a deque from outside the frame, such as a window of past outputs.

Dynamo forgets it, so the traced code would see items that an append has pushed out. With other
backends that spares a recurrent model, which they do not trace.
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from fxcast.torch_internals import backends, patches


def _wrap(wrap: Callable[..., Any], builder: Any, value: Any) -> Any:
    from torch._dynamo import guards, source, variables

    variable = wrap(builder, value)
    if type(value) is collections.deque and backends.is_ours(builder.tx.output.compiler_fn):
        maxlen = source.AttrSource(builder.source, "maxlen")
        guards.install_guard(maxlen.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
        variable.maxlen = variables.ConstantVariable.create(value.maxlen)
    return variable


def _call(call: Callable[..., Any], deque: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Before torch 2.15 a copy has no bound, and a bound of zero keeps everything."""
    result = call(deque, tx, name, args, kwargs)
    if backends.is_ours(tx.output.compiler_fn):
        if name == "copy":
            result.maxlen = deque.maxlen
        elif deque.maxlen.as_python_constant() == 0:
            deque.items.clear()
    return result


def _write_back(
    write: Callable[..., None], effects: Any, codegen: Any, *args: Any, **options: Any
) -> None:
    """Dynamo would refuse a bound, though it only refills the deque with what is left."""
    from torch._dynamo import variables

    with contextlib.ExitStack() as undo:
        if backends.is_ours(codegen.tx.output.compiler_fn):
            for variable in effects.id_to_variable.values():
                if type(variable) is variables.lists.DequeVariable and variable.source:
                    patches.replace(
                        undo, variable, "maxlen", variables.ConstantVariable.create(None)
                    )
        write(effects, codegen, *args, **options)


_HOOKS: dict[str, Callable[..., Any]] = {
    "torch._dynamo.variables.builder:VariableBuilder.wrap_listlike": _wrap,
    "torch._dynamo.variables.lists:DequeVariable.call_method": _call,
    "torch._dynamo.side_effects:SideEffects.codegen_update_mutated": _write_back,
}


def _apply(undo: contextlib.ExitStack) -> None:
    for path, hook in _HOOKS.items():
        patches.wrap(undo, path, hook)


PATCH = patches.Patch(
    "Dynamo: keep a deque's maxlen",
    "a deque that compiled code appends to may outgrow its maxlen there",
    _apply,
    list(_HOOKS),
)
