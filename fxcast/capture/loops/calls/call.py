"""What a handler is given. It returns None to leave the call to Dynamo."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fxcast.capture.loops import dynamo, sequences
from fxcast.capture.loops.dynamo import Variable, symbolic
from fxcast.capture.loops.sequences import Items, Iterator, Lazy

Handler = Callable[..., Any]
ZERO, ONE = dynamo.constant(0), dynamo.constant(1)


class Call(NamedTuple):
    args: list[Variable]
    stock: Callable[[], Variable]
    """Traces it as Dynamo would."""
    kwargs: dict[str, Variable] | None = None

    def defer(self, kind: type, items: Items | None) -> Lazy | None:
        return sequences.defer(kind, items, self.stock, self.args)


def is_iterator(variable: Variable) -> bool:
    return symbolic(variable, Lazy) and variable.kind is Iterator


def dim_of(tensor: Variable, dim: Variable) -> int | None:
    index = dynamo.int_in(dim) if dynamo.is_plain_tensor(tensor) else None
    return (
        index % tensor.ndim if index is not None and -tensor.ndim <= index < tensor.ndim else None
    )
