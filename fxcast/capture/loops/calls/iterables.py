"""The calls that make a lazy sequence, or read one."""

import operator
from typing import Any

import torch
from torch._dynamo import variables

from fxcast.capture.loops import dynamo, indexing, lists, numbers, sequences
from fxcast.capture.loops.calls.call import ONE, ZERO, Call, Handler, dim_of, is_iterator
from fxcast.capture.loops.dynamo import Size, Variable, symbolic
from fxcast.capture.loops.lists import Outputs
from fxcast.capture.loops.sequences import Iterator, Lazy
from fxcast.torch_internals.fakes import size_hint

_FEWEST_WIDE_PIECES = 8


def _range(call: Call, start: Variable, stop: Variable = None, step: Variable = ONE) -> Any:
    first, end = map(dynamo.size_in, (ZERO, start) if stop is None else (start, stop))
    if first is None or end is None or not (stride := dynamo.int_in(step)):
        return None
    return call.defer(range, sequences.counting(first, stride, sequences.count(first, end, stride)))


def iterate(call: Call, iterable: Variable) -> Any:
    return call.defer(Iterator, sequences.items_of(iterable))


def _reversed(call: Call, sequence: Variable) -> Any:
    # A tensor's own `__reversed__` gives a flipped copy.
    if not symbolic(sequence) or is_iterator(sequence):
        return None
    items = sequences.items_of(sequence)
    return items and call.defer(Iterator, items.reversed())


def _enumerate(call: Call, iterable: Variable, start: Variable = ZERO) -> Any:
    items, first = sequences.items_of(iterable), dynamo.size_in(start)
    if items is None or first is None:
        return None
    return call.defer(
        Iterator, sequences.zipped([sequences.counting(first, 1, items.length), items])
    )


def _zip(call: Call, *iterables: Variable, strict: Variable = None) -> Any:
    iterators = list(filter(is_iterator, iterables))
    parts: Any = [sequences.items_of(iterable) for iterable in iterables]
    if not parts or None in parts or len(set(iterators)) < len(iterators):
        return None
    if strict is not None and any(part.length != parts[0].length for part in parts):
        return None
    return call.defer(Iterator, sequences.zipped(parts))


def _copying(kind: type) -> Handler:
    def copy(call: Call, iterable: Variable) -> Any:
        if symbolic(iterable, Outputs) and kind is list:
            return Outputs(iterable.site, iterable.parts)
        return call.defer(kind, sequences.items_of(iterable)) if symbolic(iterable) else None

    return copy


def transposed(outputs: Outputs) -> Variable | None:
    """A tuple of what `zip(*outputs)` gives."""

    def as_tuple(column: Outputs) -> Variable | None:
        return _copying(tuple)(Call([column], lambda: dynamo.call(tuple, column)), column)

    columns: list[Variable] = list(map(as_tuple, outputs.columns()))
    return variables.TupleVariable(columns) if columns and None not in columns else None


def length(sequence: Variable) -> Any:
    if symbolic(sequence, Outputs):
        return sequence.length()
    return (
        sequence.current().length
        if symbolic(sequence, Lazy) and not is_iterator(sequence)
        else None
    )


def _len(call: Call, sequence: Variable) -> Any:
    return None if (size := length(sequence)) is None else numbers.as_variable(size)


def subscript(sequence: Variable, key: Variable) -> Any:
    if is_iterator(sequence) or symbolic(key, indexing.Window):
        return None
    if not symbolic(key) and isinstance(key, variables.SliceVariable):
        # In torch 2.15 `getitem` is Python, and would bring a lazy sequence back here.
        call = Call([sequence], lambda: dynamo.call(operator.getitem, sequence.realize(), key))
        return call.defer(sequence.kind, sequences.items_of(sequence).sliced(*key.items))  # type: ignore[union-attr]
    if (index := key if symbolic(key, numbers.Affine) else dynamo.size_in(key)) is None:
        return None
    if symbolic(sequence, Outputs):
        if not symbolic(index) or any(type(x) is lists.Earlier for x in sequence.parts):
            return sequence.item(index)
        if columns := sequence.columns():
            return lists.tuple_of(sequence.site, [subscript(x, key) for x in columns])
        return indexing.row_of(sequence.rows(), 0, index)
    items = sequence.current()
    ends = (index.first, index.last) if symbolic(index) else (index,)
    if all(-items.length <= end < 0 for end in ends):
        return items.at(numbers.combine(operator.add, index, items.length))
    return items.at(index) if all(0 <= end < items.length for end in ends) else None


def _unbind(call: Call, input: Variable, dim: Variable = ZERO) -> Any:
    index = dim_of(input, dim)
    return None if index is None else call.defer(tuple, sequences.rows(input, index))


def _pieces(call: Call, tensor: Variable, dim: int, width: Size) -> Any:
    size = dynamo.fake(tensor).shape[dim]
    # A few wide pieces are a layer's gates or heads.
    is_narrow, count = size_hint(width) == 1, size_hint(size) // max(size_hint(width), 1)
    if not (is_narrow or count >= _FEWEST_WIDE_PIECES) or width < 1 or size % width != 0:
        return None
    return call.defer(tuple, sequences.rows(tensor, dim, int(width)))


def _split(call: Call, tensor: Variable, split_size: Variable, dim: Variable = ZERO) -> Any:
    index, width = dim_of(tensor, dim), dynamo.size_in(split_size)
    return None if index is None or width is None else _pieces(call, tensor, index, width)


def _torch_split(
    call: Call, tensor: Variable, split_size_or_sections: Variable, dim: Variable = ZERO
) -> Any:
    return _split(call, tensor, split_size_or_sections, dim)


def _chunk(call: Call, input: Variable, chunks: Variable, dim: Variable = ZERO) -> Any:
    index, count = dim_of(input, dim), dynamo.size_in(chunks)
    if index is None or count is None or size_hint(count) < 1:
        return None
    size = dynamo.fake(input).shape[index]
    if size_hint(count) == size_hint(size) and count == size:
        return _pieces(call, input, index, 1)
    is_even = size_hint(count) >= _FEWEST_WIDE_PIECES and size % count == 0
    return _pieces(call, input, index, size // count) if is_even else None


METHODS: dict[str, Handler] = {
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "tensor_split": _chunk,
}
FUNCTIONS: dict[Any, Handler] = {
    range: _range,
    iter: iterate,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
    list: _copying(list),
    tuple: _copying(tuple),
    len: _len,
    **{getattr(torch, name): handler for name, handler in METHODS.items()},
    torch.split: _torch_split,
}
