"""Find the handler of a call that makes or takes symbolic values."""

import inspect
from typing import Any

from torch._dynamo import variables

from fxcast.capture.loops import dynamo, legacy_variable
from fxcast.capture.loops.calls import arithmetic, iterables, joins
from fxcast.capture.loops.calls.call import Call, Handler
from fxcast.capture.loops.dynamo import Variable, symbolic

_FALSE = dynamo.constant(False)
_IN_PLACE_VIEWS = ("squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_")


def _isinstance(call: Call, instance: Variable, classes: Variable) -> Any:
    if legacy_variable.is_instance(instance, classes):
        return dynamo.constant(True)
    samples = {bool: False, int: 0, float: 0.0, tuple: (), list: []}
    if not symbolic(instance) or instance.kind not in samples:
        return None
    sample = variables.VariableTracker.build(dynamo.translator(), samples[instance.kind])
    return dynamo.call(isinstance, sample, classes)


def _variable(
    call: Call, data: Variable, requires_grad: Variable = _FALSE, volatile: Variable = _FALSE
) -> Any:
    return legacy_variable.wrapping(data, requires_grad, volatile)


def _reshaping_in_place(call: Call, tensor: Variable, *args: Variable, **kwargs: Variable) -> Any:
    """Before torch 2.15, Dynamo would go on answering with the shape that the tensor had."""
    call.stock()
    tensor.synchronize_attributes(dynamo.translator())
    return tensor


_METHODS: dict[str, Handler] = {
    **iterables.METHODS,
    **arithmetic.METHODS,
    **dict.fromkeys(_IN_PLACE_VIEWS, _reshaping_in_place),
}
_FUNCTIONS: dict[Any, Handler] = {
    **iterables.FUNCTIONS,
    **joins.FUNCTIONS,
    **arithmetic.FUNCTIONS,
    isinstance: _isinstance,
    legacy_variable.CLASS: _variable,
}
_BY_IDENTITY = {id(function): handler for function, handler in _FUNCTIONS.items()}


def function_in(callee: Variable) -> Any:
    fields = vars(callee := callee.realize())
    return fields.get("fn", fields.get("value", getattr(type(callee), "_fn", None)))


def intercept(callee: Variable, args: list[Variable], kwargs: dict[str, Variable]) -> Any:
    callee, args, owner = callee.realize(), list(args), []
    fields = vars(callee)
    if type(fields.get("obj")) is variables.TensorVariable:
        handler, owner = (
            _METHODS.get(fields.get("name") or fields.get("method_name", "")),
            [callee.obj],
        )
    else:
        handler = _BY_IDENTITY.get(id(function_in(callee)))
    if handler is None:
        return None
    operands, kwargs = [*owner, *args], dict(kwargs)

    def stock() -> Variable:
        return callee.call_function(dynamo.translator(), operands[len(owner) :], kwargs)

    call = Call(operands, stock, kwargs)
    try:
        bound = inspect.signature(handler).bind(call, *operands, **kwargs)
    except TypeError:
        return None
    return handler(*bound.args, **bound.kwargs)
