"""A tensor that is indexed by the step's number gives the step one row of it."""

import dataclasses
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch._dynamo import variables

from fxcast.capture.loops import attempts, dynamo, numbers
from fxcast.capture.loops.attempts import Misfit
from fxcast.capture.loops.dynamo import Size, Symbolic, Variable, emit, symbolic
from fxcast.capture.loops.numbers import Affine, Number
from fxcast.reporting.unrolled import Reason
from fxcast.torch_internals import memory

_ALL = slice(None)


class Window(Symbolic):
    """A slice of one width, which moves with the step."""

    kind = slice

    def __init__(self, start: Affine, width: Size) -> None:
        super().__init__()
        self.start, self.width, self.body = start, width, start.body

    def misfit(self) -> Misfit:
        return self.start.misfit()


def window(start: Variable, stop: Variable) -> Window:
    ends = [numbers.operand_in(start), numbers.operand_in(stop)]
    if all(symbolic(end, Affine) for end in ends):
        width = numbers.combine(operator.sub, ends[1], ends[0])
        if not symbolic(width) and width > 0:
            return Window(ends[0], dynamo.fixed_unless_of_sizes(width, ends[0].body.length))
    raise next(end for end in ends if symbolic(end)).body.misfit(Reason.INDEX)


def moves(index: Variable) -> bool:
    return symbolic(index, Number) or symbolic(index, Window)


def is_dynamic(index: Variable) -> bool:
    """As the number of a last step that is traced apart. Indexing by it would fix the length."""
    is_symbol = type(index.unwrap()) is variables.SymNodeVariable
    return is_symbol and isinstance(dynamo.size_in(index), torch.SymInt)


def parts_of(key: Variable) -> list[Variable]:
    return key.items if type(key) is variables.TupleVariable else [key]


@dataclasses.dataclass(eq=False)
class _Rows:
    whole: Variable
    dim: int
    index: Number
    width: Size
    """Zero for an index, which drops its dimension."""

    def __post_init__(self) -> None:
        self.is_slice = self.is_disjoint = False
        if not symbolic(self.index, Affine):
            return
        size, ends = dynamo.fake(self.whole).shape[self.dim], (self.index.first, self.index.last)
        low, high = ends if self.index.slope > 0 else ends[::-1]
        if not (low >= (0 if self.width else -size) and high + max(self.width, 1) <= size):
            raise self.index.body.misfit(Reason.INDEX)
        if not self.width and high < 0:
            low, high = low + size, high + size
        stride = self.index.slope if self.index.slope > 0 else -self.index.slope
        self.is_disjoint = bool(low >= 0 and self.width <= stride)
        self.is_slice = self.is_disjoint and not self.width
        is_all = dynamo.are_equal([low, high + 1], [0, size])
        self._slice = slice(low, high + 1, stride)
        self._is_all = is_all and dynamo.are_equal([stride], [1])

    def identity(self, steps_ago: int = 0) -> Hashable:
        place: Any = self.index
        if symbolic(place, Affine):
            place = str(place.first - steps_ago * place.slope), str(place.slope)
        return id(dynamo.fake(self.whole)), self.dim, place, str(self.width)

    def as_state(self) -> Variable:
        body, key = self.index.body, self.identity()
        if not self.is_slice:
            raise body.misfit(Reason.WRITE)
        if key not in body.earlier_rows:
            with body.outside(), torch.set_grad_enabled(body.records_gradients):
                first = emit("clone", emit("select", self.whole, self.dim, self.index.first))
            body.earlier_rows[key] = body.state(first, requires_grad=False)
        return body.earlier_rows[key]

    def example(self) -> torch.Tensor:
        """A view of the whole, so that a write to it shows as one to the whole."""
        whole = dynamo.fake(self.whole)
        with dynamo.faking(), torch.set_grad_enabled(self.index.body.records_gradients):
            return (
                whole.narrow(self.dim, 0, self.width) if self.width else whole.select(self.dim, 0)
            )

    def _key(self) -> tuple[Any, ...]:
        if self.is_slice:
            return (*[_ALL] * self.dim, _ALL if self._is_all else self._slice)
        device = dynamo.fake(self.whole).device
        indices = self.index.values(device)
        if self.width:
            offsets = emit(torch.arange, self.width, device=device)
            indices = emit(operator.add, emit("unsqueeze", indices, 1), offsets)
        return (*[_ALL] * self.dim, indices)

    def _in_order(self, rows: Variable) -> Variable:
        return emit("flip", rows, 0) if self.is_slice and self.index.slope < 0 else rows

    def read(self) -> Variable:
        is_all = self.is_slice and self._is_all
        rows = self.whole if is_all else emit(operator.getitem, self.whole, self._key())
        return self._in_order(emit("movedim", rows, self.dim, 0) if self.dim else rows)

    def write(self, rows: Variable) -> None:
        rows, whole = self._in_order(rows), dynamo.fake(self.whole)
        rows = emit("movedim", rows, 0, self.dim) if self.dim else rows
        if not self.is_slice:
            rows = emit("to", rows, whole.device, whole.dtype)
        emit(operator.setitem, self.whole, self._key(), rows)
        if whole._is_view() and whole.requires_grad:
            # Autograd takes a view that has just got a history for a leaf, and refuses writes to
            # it, until it is indexed again. An empty write does that, and is never dead code.
            emit(operator.setitem, self.whole, slice(0, 0), 0)
        self.whole.requires_grad = whole.requires_grad


def row_of(whole: Variable, dim: int, index: Number, width: Size = 0) -> Variable:
    """`whole.select(dim, index)`, or with a width `whole.narrow(dim, index, width)`."""
    body, whole = index.body, whole.realize()
    if index.kind is not int or body not in attempts.current().bodies:
        raise index.misfit()
    if not dynamo.is_plain_tensor(whole) or torch.is_grad_enabled() > body.records_gradients:
        raise body.misfit(Reason.TENSOR)
    tensor = dynamo.fake(whole)
    if memory.is_parameter_or_view(tensor) and tensor.dim() > 2 and dynamo.is_static(body.length):
        raise body.misfit(None)  # A matrix for each step makes this a loop over layers.
    rows = _Rows(whole, dim, index, width)
    if not body.is_outside(whole):
        return _copy_of_row(rows)
    if (key := rows.identity()) in body.fed_back:
        row = rows.as_state()
    else:
        row = body.row(key, rows.example(), rows.read, rows.write if rows.is_disjoint else None)
    if rows.is_slice:
        body.later_rows[rows.identity(steps_ago=1)] = row
    return row if torch.is_grad_enabled() == body.records_gradients else emit("detach", row)


def _copy_of_row(rows: _Rows) -> Variable:
    """Of a tensor that the step itself has made."""
    whole = dynamo.fake(rows.whole)
    indices = rows.index.as_tensor(torch.int64, whole.device)
    offsets = emit(torch.arange, max(rows.width, 1), device=whole.device)
    key = (*[_ALL] * rows.dim, emit(operator.add, indices, offsets))
    row = emit(operator.getitem, rows.whole, key)
    rows.index.body.copied_views.append(dynamo.fake(row))
    for tensor in (whole, dynamo.fake(row)):
        attempts.current().watch(tensor, rows.index.body.site, Reason.OWN_TENSOR)
    return row if rows.width else emit("squeeze", row, rows.dim)


def _dims_taken(index: Variable) -> int | None:
    if moves(index) or isinstance(index, variables.SliceVariable):
        return 1
    if dynamo.is_tensor(index):
        return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
    if type(index) is variables.ListVariable:
        return 1 if all(dynamo.size_in(x) is not None for x in index.items) else None
    return 0 if dynamo.is_none(index) else None if dynamo.size_in(index) is None else 1


def _is_ellipsis(index: Variable) -> bool:
    return not symbolic(index) and index.is_constant_match(...)


def _is_everything(index: Variable) -> bool:
    is_slice = not symbolic(index) and isinstance(index, variables.SliceVariable)
    return _is_ellipsis(index) or (is_slice and all(map(dynamo.is_none, index.items)))


def _dim_at(position: int, key: list[Variable], rank: int) -> int | None:
    from_end = any(map(_is_ellipsis, key[:position]))
    taken: Any = list(map(_dims_taken, key[position:] if from_end else key[:position]))
    if None in taken or sum(taken) + (not from_end) > rank:
        return None
    return rank - sum(taken) if from_end else sum(taken)


def resolve(tensor: Variable, key: Variable) -> tuple[Variable, Variable | None]:
    """A row and a key with no step's number, which select the same. None selects all the row."""
    key = list(parts_of(key))
    while moving := [position for position, index in enumerate(key) if moves(index)]:
        position = min(moving, key=lambda position: key[position].body.depth)
        index = key[position]
        if (dim := _dim_at(position, key, tensor.ndim)) is None:
            raise index.misfit()
        if not symbolic(index, Window):
            tensor, rest = row_of(tensor, dim, index), []
        elif index.width == 1 and min(index.start.first, index.start.last) >= 0:
            tensor, rest = row_of(tensor, dim, index.start), [dynamo.constant(None)]
        else:
            tensor = row_of(tensor, dim, index.start, index.width)
            rest = [variables.SliceVariable([dynamo.constant(None)] * 3)]
        key[position : position + 1] = rest
    for position in reversed(range(len(key))):
        if is_dynamic(key[position]) and (dim := _dim_at(position, key, tensor.ndim)) is not None:
            tensor = emit("select", tensor, dim, key.pop(position))
    return tensor, None if all(map(_is_everything, key)) else variables.TupleVariable(key)
