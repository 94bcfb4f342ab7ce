"""`torch.autograd.Variable`, which older code calls at each step, and Dynamo cannot trace.

It gives a detached alias with the same version counter, as `detach` does. But that is always a
plain tensor, and no `__torch_function__` sees the call.
"""

import types

import torch
from torch._dynamo import variables

from fxcast.capture.loops import dynamo
from fxcast.capture.loops.dynamo import Variable, emit, symbolic

CLASS = torch.autograd.Variable


def wrapping(data: Variable, *flags: Variable) -> Variable | None:
    """None if a flag is set: one asks for a leaf that gathers gradients, and the other warns."""
    is_detach = dynamo.is_plain_tensor(data) and all(dynamo.number_in(x) is False for x in flags)
    return emit("detach", data) if is_detach else None


def is_instance(instance: Variable, classes: Variable) -> bool:
    """Every tensor is one. Dynamo, in torch 2.13 at least, says that none is."""
    if symbolic(classes):
        return False
    if type(classes := classes.realize()) is variables.TupleVariable:
        return any(is_instance(instance, cls) for cls in classes.items)
    named = vars(classes).get("value")
    members = named.__args__ if type(named) is types.UnionType else [named]
    if not any(cls is CLASS for cls in members) or not dynamo.is_tensor(instance):
        return False
    return not isinstance(instance.realize(), variables.NumpyNdarrayVariable)
