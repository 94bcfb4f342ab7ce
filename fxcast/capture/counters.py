"""Make an `int` on a module dynamic once it has changed, as Dynamo does with an argument.

Dynamo takes it for a constant, so a count of calls or a position in a stream would compile again
on each call, and then stay float32. Its own switch would also free a size that only differs between
two layers.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fxcast.torch_internals import patches, regions

_traced_values = WeakIdKeyDictionary()
"""By module and attribute."""


def _has_changed(module: nn.Module, name: str, value: int) -> bool:
    values = _traced_values.setdefault(module, {}).setdefault(name, set())
    values.add(value)
    return len(values) > 1


def _is_constant(is_constant: Callable[[int, Any], bool], value: int, source: Any) -> bool:
    from torch._dynamo.source import AttrSource

    if not is_constant(value, source):
        return False
    if type(source) is not AttrSource or not regions.compiling_for_fxcast():
        return True
    owner = regions.value_at(source.base)
    return not (isinstance(owner, nn.Module) and _has_changed(owner, source.member, value))


PATCH = patches.wrapping(
    "Dynamo: free a module's int that changes",
    "a module that counts its calls is compiled again for each",
    "torch._dynamo.variables.builder:is_int_specialization_case",
    _is_constant,
    ["torch._guards:Source.get_value"],
)
