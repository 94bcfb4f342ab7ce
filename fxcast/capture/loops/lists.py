"""A list that a loop has added to, which holds all of that loop's outputs as one tensor."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables

from fxcast.capture.loops import attempts, dynamo, numbers
from fxcast.capture.loops.attempts import Misfit, Site
from fxcast.capture.loops.dynamo import Size, Symbolic, Variable, emit, symbolic
from fxcast.capture.loops.escaping import EscapingList
from fxcast.kernels.scan.inputs import stacked
from fxcast.ops.scan.layouts import inverse, order_of
from fxcast.reporting import unrolled
from fxcast.reporting.unrolled import Reason

_MOST_POPS = 3
"""More are the sign of a loop that empties the list, and so is traced for one length."""


class Block(NamedTuple):
    """Consecutive items, stacked."""

    rows: Variable
    last: Variable | None = None
    """The last item, where a variable has that very tensor."""
    at: Callable[[Size], Variable] | None = None
    """The item at a position from the start. None for a block that is only joined."""
    columns: tuple["Block", ...] = ()
    """Where the items are tuples, a block for each place in them. `rows` are then the first's."""


class Earlier(NamedTuple):
    """While a step is traced, the items that were there before it."""

    length: Callable[[], Any]
    end: Callable[[int], Variable]
    """The item at 0 or at -1."""


Part = Any
"""A `Block`, `Earlier`, or the variable of a single item."""


def _lent(block: Block) -> Variable:
    """Its rows, for a use that may give them other names."""
    attempts.current().unshared.discard(block.rows)
    return block.rows


def _item_of(part: Part, position: Size) -> Variable:
    if type(part) is not Block:
        return part
    _lent(part)
    return part.at(dynamo.simplified(position))  # type: ignore[misc]


def of_tuples(site: Site, columns: Sequence[Block]) -> Block:
    def at(position: Size) -> Variable:
        return tuple_of(site, [_item_of(column, position) for column in columns])

    return Block(columns[0].rows, at=at, columns=tuple(columns))


def tuple_of(site: Site, tensors: list[Variable]) -> Variable:
    """It stands for a tuple that a step has made."""
    copy = variables.TupleVariable(tensors)
    attempts.current().copied_tuples[copy] = site
    return copy


def _places(part: Part) -> Sequence[Part]:
    if type(part) is Block:
        return part.columns
    is_tuple = type(part) is not Earlier and not symbolic(part)
    return part.items if is_tuple and type(part.realize()) is variables.TupleVariable else ()


def columns_of(parts: Sequence[Part]) -> list[tuple[Part, ...]]:
    """What `zip(*parts)` gives, if they are tuples of one length, and alike in each place."""
    places = list(map(_places, parts))
    columns = list(zip(*places, strict=True)) if len(set(map(len, places))) == 1 else []
    return columns if all(map(are_alike, columns)) else []


class Outputs(Symbolic):
    kind = list

    def __init__(self, site: Site, parts: Sequence[Part]) -> None:
        super().__init__()
        self.site, self.parts = site, tuple(parts)
        self.is_iterated, self._pops = False, 0

    def misfit(self) -> Misfit:
        return Misfit(self.site, Reason.OUTPUTS)

    def settle(self) -> Variable:
        """Once the graph has ended, nothing can watch what its items share."""
        output, unshared = dynamo.output(), attempts.current().unshared
        blocks = [part.rows for part in self.parts if type(part) is Block]
        if not output.should_exit or self.is_iterated or not are_tensors(self.parts):
            raise self.misfit()
        for rows in blocks:
            if rows not in unshared:
                raise self.misfit()
            unshared.remove(rows)
        if blocks and output.compile_subgraph_reason.graph_break:
            unrolled.attach(blocks[0].as_proxy().node, unrolled.ListAtBreak(self.site.source))
        return EscapingList([(x.rows, x.last) if type(x) is Block else x for x in self.parts])

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.realize())

    def length(self) -> Any:
        return length_of(self.parts)

    def _become(self, parts: Sequence[Part]) -> None:
        if self.is_iterated:
            raise self.misfit()
        self.parts = tuple(parts)

    def append(self, item: Variable) -> None:
        self._become((*self.parts, item))

    def extend(self, items: Variable) -> None:
        if (parts := parts_of(items)) is None:
            raise self.misfit()
        self._become((*self.parts, *parts))

    def insert(self, position: Variable, item: Variable) -> None:
        if dynamo.int_in(position) != 0:
            raise self.misfit()
        self._become((item, *self.parts))

    def reverse(self) -> None:
        self._check_whole()
        flipped = (self._flipped(x) if type(x) is Block else x for x in reversed(self.parts))
        self._become(list(flipped))

    def pop(self, position: Variable | None = None) -> Variable:
        """The first item or the last, once the loops have ended."""
        index = -1 if position is None else dynamo.int_in(position)
        self._pops += 1
        if index not in (0, -1) or attempts.current().bodies or self._pops > _MOST_POPS:
            raise self.misfit()
        item, parts = self.item(index), list(self.parts)
        if type(end := parts.pop(index)) is Block and length_of([end]) > 1:
            self._check_gradients()
            parts.insert(len(parts) if index else 0, self._without(end, index))
        self._become(parts)
        return item

    def _without(self, block: Block, index: int) -> Block:
        if block.columns:
            return of_tuples(self.site, [self._without(x, index) for x in block.columns])
        rows = emit(operator.getitem, _lent(block), slice(-1) if index else slice(1, None))
        if index:
            return Block(rows, at=block.at)
        return Block(rows, block.last, lambda position: _item_of(block, position + 1))

    def copy(self) -> Variable:
        return Outputs(self.site, self.parts)

    def columns(self) -> list["Outputs"]:
        """Empty unless its items are tuples."""
        return [Outputs(self.site, column) for column in columns_of(self.parts)]

    def _flipped(self, block: Block) -> Block:
        if block.columns:
            return of_tuples(self.site, list(map(self._flipped, block.columns)))
        rows, end = self._watched(emit("flip", _lent(block), 0)), length_of([block]) - 1
        return Block(rows, at=lambda position: _item_of(block, end - position))

    def _watched(self, copy: Variable) -> Variable:
        attempts.current().watch(dynamo.fake(copy), self.site)
        return copy

    def _check_gradients(self) -> None:
        """What is taken from a list without gradients keeps its history, unlike a view or copy."""
        parts = (x for part in self.parts for x in _places(part) or [part])
        tensors = (x.rows if type(x) is Block else x for x in parts if type(x) is not Earlier)
        if not torch.is_grad_enabled() and any(
            dynamo.is_tensor(tensor) and dynamo.fake(tensor).requires_grad for tensor in tensors
        ):
            raise self.misfit()

    def _check_whole(self) -> None:
        self._check_gradients()
        if any(type(part) is Earlier for part in self.parts):
            raise self.misfit()

    def item(self, index: Any) -> Variable:
        from_end = numbers.combine(operator.sub, index, self.length())
        is_known = not symbolic(from_end) and dynamo.is_static(from_end)
        if is_known and from_end < 0 and (symbolic(index) or index >= 0):
            index = from_end
        if symbolic(index):
            raise self.misfit()
        if not dynamo.is_static(index):
            self._check_whole()
            position = index + self.length() if index < 0 else index
            if position < 0:
                raise self.misfit()
            return self.at(position)
        for part in self.parts[:: -1 if index < 0 else 1]:
            if type(part) is Earlier:
                if index not in (0, -1):
                    break
                return part.end(index)
            if type(part) is Block and index == -1 and part.last is not None:
                return part.last
            length = length_of([part])
            if -length <= index < length:
                self._check_gradients()
                return _item_of(part, index + length if index < 0 else index)
            index = int(index + length if index < 0 else index - length)
        raise self.misfit()

    def at(self, position: Size) -> Variable:
        """Any item of a whole list, counted from the start."""
        self._check_whole()
        for part in self.parts:
            if position < (length := length_of([part])):
                return _item_of(part, position)
            position -= length
        raise self.misfit()

    def rows(self) -> Variable:
        """All the items, stacked, for reading only."""
        self._check_whole()
        blocks = [_lent(part) for part in self.parts if type(part) is Block]
        if not are_alike(self.parts):
            raise self.misfit()
        if len(self.parts) == len(blocks) == 1:
            return blocks[0]
        for item in (part for part in self.parts if type(part) is not Block):
            self._watched(item)
        rows = emit(torch.cat, _pieces(self.parts, 0), 0)
        return self._watched(with_rows_like(self.parts[-1], rows))


class Method(variables.VariableTracker):
    """One of `Outputs`, bound."""

    NAMES = ("append", "copy", "extend", "insert", "pop", "reverse")

    def __init__(self, outputs: Outputs, name: str) -> None:
        super().__init__()
        self.outputs, self.name = outputs, name

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Variable:
        method = getattr(self.outputs, self.name)
        spare = method.__code__.co_argcount - 1 - len(args)
        if kwargs or not 0 <= spare <= len(method.__defaults__ or ()):
            raise self.outputs.misfit()
        result = method(*args)
        return dynamo.constant(None) if result is None else result

    def reconstruct(self, codegen: Any) -> None:
        raise self.outputs.misfit()


def parts_of(variable: Variable) -> tuple[Part, ...] | None:
    if symbolic(variable):
        return variable.parts if symbolic(variable, Outputs) else None
    is_sequence = type(variable.realize()) in (variables.ListVariable, variables.TupleVariable)
    return tuple(variable.items) if is_sequence else None


def extend_in_place(variable: Variable, outputs: Outputs) -> bool:
    """False unless `variable` is a list that is being built."""
    if symbolic(variable, Outputs):
        variable.extend(outputs)
    elif type(variable) is variables.ListVariable:
        hold(variable, outputs.site, [*variable.items, *outputs.parts])
    return symbolic(variable, Outputs)


def hold(variable: Variable, site: Site, parts: Sequence[Part]) -> None:
    """Turn Dynamo's list into `Outputs` in place, so that every name for it sees the change."""
    variable.__dict__.clear()
    variable.__class__ = Outputs
    Outputs.__init__(variable, site, parts)


def length_of(parts: Sequence[Part]) -> Any:
    def length(part: Part) -> Any:
        if type(part) is Earlier:
            return part.length()
        return dynamo.fake(part.rows).shape[0] if type(part) is Block else 1

    add = functools.partial(numbers.combine, operator.add)
    return functools.reduce(add, map(length, parts), 0)


def are_tensors(parts: Sequence[Part]) -> bool:
    return all(
        not x.columns if type(x) is Block else type(x) is not Earlier and dynamo.is_plain_tensor(x)
        for x in parts
    )


def example_of(part: Part) -> torch.Tensor:
    """The fake value of an item."""
    if type(part) is not Block:
        return dynamo.fake(part)
    with dynamo.faking():
        return dynamo.fake(part.rows)[0]


def are_alike(parts: Sequence[Part]) -> bool:
    return are_tensors(parts) and all(
        dynamo.have_one_form(example_of(parts[0]), example_of(part)) for part in parts[1:]
    )


def with_rows_like(part: Part, rows: Variable) -> Variable:
    """Stacked rows are contiguous, where eager code's items may have their own order in memory."""
    return dynamo.reordered(rows, stacked(order_of(example_of(part))))


def _joined(
    join: Callable[..., torch.Tensor], parts: Sequence[Part], pieces: list[Variable], dim: int
) -> Variable:
    """Laid out as `join` would, which keeps channels last if every item has them so."""
    joined = pieces[0] if len(pieces) == 1 else emit(torch.cat, pieces, dim)
    examples = list(map(example_of, parts))
    with dynamo.faking(), torch._C._DisableAutocast():
        order = order_of(join(examples * 2, dim))  # A size of 1 would hide its place.
    if len(pieces) > 1 and not inverse(order):
        return emit("contiguous", joined)
    return dynamo.copy_in_order(joined, order)


def _steps_at(block: Block, dim: int) -> Variable:
    return emit("movedim", block.rows, 0, dim) if dim else block.rows


def _pieces(parts: Sequence[Part], dim: int) -> list[Variable]:
    return [_steps_at(x, dim) if type(x) is Block else emit("unsqueeze", x, dim) for x in parts]


def stack(parts: Sequence[Part], dim: int) -> Variable:
    return _joined(torch.stack, parts, _pieces(parts, dim), dim)


def cat(parts: Sequence[Part], dim: int) -> Variable:
    def merged(block: Block) -> Variable:
        if dynamo.is_static(size := example_of(block).shape[dim]) and size == 1:
            return emit("squeeze", _steps_at(block, dim), dim + 1)
        return emit("flatten", _steps_at(block, dim), dim, dim + 1)

    return _joined(torch.cat, parts, [merged(x) if type(x) is Block else x for x in parts], dim)
