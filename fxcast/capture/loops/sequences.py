"""Ranges, the rows of a tensor, and what is made from them, with no item made until it is used."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables

from fxcast.capture.loops import attempts, dynamo, indexing, numbers
from fxcast.capture.loops.attempts import Misfit, Remedy, Site
from fxcast.capture.loops.dynamo import Size, Symbolic, Variable, emit, symbolic
from fxcast.capture.loops.lists import Outputs, tuple_of
from fxcast.reporting.unrolled import Reason, Unrolled
from fxcast.torch_internals import memory

SHORTEST = 4
"""A loop that is known to have fewer steps is left alone."""


class Items(NamedTuple):
    length: Size
    at: Callable[[Any], Variable]
    """For a position in range, which may be the step's number."""
    stacked: Callable[[], Variable] | None = None
    """Where they are the rows of a tensor."""

    def every(self, start: Size, stride: int, length: Size) -> "Items":
        def stacked() -> Variable:
            last = start + stride * (length - 1)
            low, high = (start, last) if stride > 0 else (last, start)
            rows = emit(operator.getitem, self.stacked(), slice(low, high + 1, abs(stride)))  # type: ignore[misc]
            return rows if stride > 0 else emit("flip", rows, 0)

        return Items(
            dynamo.simplified(length),
            lambda index: self.at(numbers.linear(start, stride, index)),
            stacked if self.stacked else None,
        )

    def reversed(self) -> "Items":
        return self.every(self.length - 1, -1, self.length)

    def sliced(self, start: Variable, stop: Variable, step: Variable) -> "Items | None":
        stride = 1 if dynamo.is_none(step) else dynamo.int_in(step)
        if not stride:
            return None
        ends = [0, self.length] if stride > 0 else [self.length - 1, -1]
        for position, bound in enumerate((start, stop)):
            if not dynamo.is_none(bound):
                size = dynamo.size_in(bound)
                if size is None or not -self.length <= size < self.length + int(stride > 0):
                    return None
                ends[position] = size + self.length if size < 0 else size
        return self.every(ends[0], stride, count(ends[0], ends[1], stride))


def count(start: Size, stop: Size, stride: int) -> Size:
    """The length of a range that is not empty."""
    distance = stop - start if stride > 0 else start - stop
    return dynamo.simplified((distance + abs(stride) - 1) // abs(stride))


def counting(start: Size, stride: int, length: Size) -> Items:
    return Items(length, lambda index: numbers.as_variable(numbers.linear(start, stride, index)))


def rows(tensor: Variable, dim: int, width: int = 0) -> Items:
    """With a width, slices of it, which must divide the size."""
    site, example = Site.here(), dynamo.fake(tensor)
    layout, records_gradients = dynamo.layout_of(example), torch.is_grad_enabled()

    def at(index: Any) -> Variable:
        # Eager code has made every view by now, as the tensor and the grad mode were then.
        is_moved = not dynamo.are_equal(layout, dynamo.layout_of(example))
        if is_moved or (records_gradients != torch.is_grad_enabled() and example.requires_grad):
            raise Misfit(site, None)
        if width > 1:
            start = numbers.linear(0, width, index)
            if symbolic(start):
                return indexing.row_of(tensor, dim, start, width)
            return emit("narrow", tensor, dim, start, width)
        if symbolic(index):
            row = indexing.row_of(tensor, dim, index)
        else:
            row = emit("select", tensor, dim, index)
        return emit("unsqueeze", row, dim) if width else row

    return Items(dynamo.simplified(example.shape[dim] // max(width, 1)), at)


def collected(outputs: Outputs) -> Items:
    if columns := list(map(collected, outputs.columns())):
        return Items(
            columns[0].length, lambda i: tuple_of(outputs.site, [x.at(i) for x in columns])
        )
    stacked, as_now = outputs.rows(), outputs.copy()
    length, row_at, _ = rows(stacked, 0)
    return Items(length, lambda i: row_at(i) if symbolic(i) else as_now.at(i), lambda: stacked)


def zipped(parts: Sequence[Items]) -> Items:
    shortest = min(part.length for part in parts)
    return Items(shortest, lambda index: variables.TupleVariable([x.at(index) for x in parts]))


class Iterator:
    """The kind of every iterator."""


class Lazy(Symbolic):
    """A range, a tuple, a list or an iterator. If Dynamo needs it, it is made then."""

    def __init__(
        self, kind: type, items: Items, make: Callable[[], Variable], sources: Sequence[Variable]
    ) -> None:
        super().__init__()
        self.kind, self.contents, self.make, self.site = kind, items, make, Site.here()
        self.sources = [x for x in sources if symbolic(x) or dynamo.is_tensor(x)]
        self.circumstances = self._circumstances()
        self.taken = 0
        """How many items a `for` loop has taken."""
        self.is_shared = self.is_excused = False
        self._lend(True)

    def _lend(self, is_lent: bool) -> None:
        for source in self.sources:
            if symbolic(source, Outputs):
                source.is_iterated |= self.kind is Iterator
            elif symbolic(source, Lazy) and source.kind is Iterator:
                if source.circumstances[0] is not self.circumstances[0]:
                    raise source.misfit()  # Only the first step would find items in it.
                source.is_shared = is_lent

    def _circumstances(self) -> Any:
        tensors = (dynamo.fake(x) for x in self.sources if dynamo.is_tensor(x))
        modes = [(memory.version(x), torch.is_grad_enabled()) for x in tensors]
        lists = [x.is_realized() for x in self.sources if _is_list(x)]
        return dynamo.output().current_tracer, modes, lists

    def misfit(self) -> Misfit:
        """The next attempt makes it at once."""
        return Misfit(
            self.site, None if dynamo.is_static(self.contents.length) else Reason.SEQUENCE
        )

    def current(self) -> Items:
        """Its items, unless something else may have taken or changed them."""
        if self.is_shared or any(_is_list(x) and x.is_realized() for x in self.sources):
            raise self.misfit()
        for source in self.sources:
            if symbolic(source, Lazy) and source.kind is not Iterator:
                source.current()
        return self.contents

    def excuse(self) -> None:
        """The report need not mention it, since its loop has been dealt with."""
        self.is_excused = True

    def settle(self) -> Variable:
        is_too_late = dynamo.output().should_exit or self._circumstances() != self.circumstances
        if is_too_late or self.taken or self.is_shared:
            raise self.misfit()
        if not self.is_excused and (misfit := self.misfit()).reason:
            attempts.current().note(Unrolled(self.site.source, misfit.reason, misfit.detail))
        self._lend(False)
        for source in self.sources:
            if symbolic(source, Lazy):
                source.excuse()
        return self.make()


def _is_list(variable: Variable) -> bool:
    return type(variable) is Lazy and variable.kind is list


def items_of(variable: Variable) -> Items | None:
    if symbolic(variable, Lazy):
        if variable.taken:
            raise variable.misfit()
        return variable.current()
    if symbolic(variable, Outputs):
        return collected(variable)
    return rows(variable, 0) if dynamo.is_plain_tensor(variable) and variable.ndim else None


def defer(
    kind: type, items: Items | None, make: Callable[[], Variable], sources: Sequence[Variable]
) -> Lazy | None:
    """None where Dynamo should make it now."""
    if items is None or not dynamo.is_expressible(items.length):
        return None
    plan = attempts.plan_for(Site.here())
    if Remedy.UNROLL in plan.remedies:
        if plan.note:
            attempts.current().note(plan.note)
        return None
    is_worthwhile = items.length >= (SHORTEST if dynamo.is_static(items.length) else 1)
    has_outputs = any(symbolic(source, Outputs) for source in sources) and items.length >= 1
    return Lazy(kind, items, make, sources) if is_worthwhile or has_outputs else None
