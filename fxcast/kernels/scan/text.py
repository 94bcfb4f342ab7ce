"""What the writers of C++ and of Triton share."""

import abc
import contextlib
import itertools
from collections.abc import Iterator

from fxcast.kernels.scan import pointwise
from fxcast.kernels.scan.program import Access, Apply, Expression, Store


class Text:
    def __init__(self, indent: str) -> None:
        self._lines, self._indent, self._depth = list[str](), indent, 0
        self.names = (f"v{number}" for number in itertools.count())

    def __str__(self) -> str:
        return "\n".join([*self._lines, ""])

    def add(self, *lines: str) -> None:
        self._lines += [self._indent * self._depth + line for line in lines]

    @contextlib.contextmanager
    def indented(self, opening: str, *closing: str) -> Iterator[None]:
        self.add(opening)
        self._depth += 1
        yield
        self._depth -= 1
        self.add(*closing)


class PointWriter(abc.ABC):
    """Writes what one point of a nest computes, each value once and on a line of its own."""

    LANGUAGE: str
    """A field of `pointwise.Op`."""
    DEFINITION: str
    """Of a name and its code."""

    def __init__(self, text: Text) -> None:
        self._text, self._names, self._written = text, dict[str, str](), dict[Access, str]()

    @abc.abstractmethod
    def _load(self, access: Access) -> str: ...

    @abc.abstractmethod
    def _constant(self, number: float) -> str: ...

    def _named(self, code: str) -> str:
        if code not in self._names:
            self._names[code] = next(self._text.names)
            self._text.add(self.DEFINITION.format(self._names[code], code))
        return self._names[code]

    def _applied(self, op: str, *operands: str) -> str:
        return getattr(pointwise.OPS[op], self.LANGUAGE).format(*operands)

    def _combined(self, store: Store, one: str, other: str) -> str:
        return self._applied(reduction_of(store).combine, one, other)

    def _value(self, expression: Expression) -> str:
        if isinstance(expression, Access):
            return self._written.get(expression) or self._named(self._load(expression))
        if isinstance(expression, Apply):
            return self._named(self._applied(expression.op, *map(self._value, expression.operands)))
        return self._named(self._constant(expression))


def reduction_of(store: Store) -> pointwise.Reduction:
    return pointwise.REDUCTIONS[store.reduction or ""]
