"""The calls that make or take symbolic values. Each returns None to leave a call to Dynamo."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables

from fxcast.capture.loops import dynamo, indexing, legacy_variable, lists, numbers, sequences
from fxcast.capture.loops.dynamo import Size, Variable, emit, symbolic
from fxcast.capture.loops.lists import Block, Outputs
from fxcast.capture.loops.numbers import Number
from fxcast.capture.loops.sequences import Items, Iterator, Lazy
from fxcast.ops.scan.layouts import order_of
from fxcast.torch_internals.fakes import size_hint

_ZERO, _ONE, _FALSE = dynamo.constant(0), dynamo.constant(1), dynamo.constant(False)
_FEWEST_WIDE_PIECES = 8
_IN_PLACE_VIEWS = ("squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_")
_MATH = ("cos", "exp", "log", "sin", "sqrt", "tanh")
_BINARY_OPS = ("add", "sub", "mul", "div", "lt", "le", "eq", "ne", "gt", "ge")


class Call(NamedTuple):
    args: list[Variable]
    stock: Callable[[], Variable]
    """Traces it as Dynamo would."""
    kwargs: dict[str, Variable] | None = None

    def defer(self, kind: type, items: Items | None) -> Lazy | None:
        return sequences.defer(kind, items, self.stock, self.args)


def _range(call: Call, start: Variable, stop: Variable = None, step: Variable = _ONE) -> Any:
    first, end = map(dynamo.size_in, (_ZERO, start) if stop is None else (start, stop))
    if first is None or end is None or not (stride := dynamo.int_in(step)):
        return None
    return call.defer(range, sequences.counting(first, stride, sequences.count(first, end, stride)))


def iterate(call: Call, iterable: Variable) -> Any:
    return call.defer(Iterator, sequences.items_of(iterable))


def _is_iterator(variable: Variable) -> bool:
    return symbolic(variable, Lazy) and variable.kind is Iterator


def _reversed(call: Call, sequence: Variable) -> Any:
    # A tensor's own `__reversed__` gives a flipped copy.
    if not symbolic(sequence) or _is_iterator(sequence):
        return None
    items = sequences.items_of(sequence)
    return items and call.defer(Iterator, items.reversed())


def _enumerate(call: Call, iterable: Variable, start: Variable = _ZERO) -> Any:
    items, first = sequences.items_of(iterable), dynamo.size_in(start)
    if items is None or first is None:
        return None
    return call.defer(
        Iterator, sequences.zipped([sequences.counting(first, 1, items.length), items])
    )


def _zip(call: Call, *iterables: Variable, strict: Variable = None) -> Any:
    iterators = list(filter(_is_iterator, iterables))
    parts: Any = [sequences.items_of(iterable) for iterable in iterables]
    if not parts or None in parts or len(set(iterators)) < len(iterators):
        return None
    if strict is not None and any(part.length != parts[0].length for part in parts):
        return None
    return call.defer(Iterator, sequences.zipped(parts))


def _copying(kind: type) -> Callable[..., Any]:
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
        if symbolic(sequence, Lazy) and not _is_iterator(sequence)
        else None
    )


def _len(call: Call, sequence: Variable) -> Any:
    return None if (size := length(sequence)) is None else numbers.as_variable(size)


def subscript(sequence: Variable, key: Variable) -> Any:
    if _is_iterator(sequence) or symbolic(key, indexing.Window):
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


def _int(call: Call, number: Variable) -> Any:
    return number if symbolic(number, Number) and number.kind is int else None


def _float(call: Call, number: Variable) -> Any:
    return numbers.combine(operator.mul, number, 1.0) if symbolic(number, Number) else None


def _of_math(function: Callable[..., Any], call: Call, number: Variable) -> Any:
    return numbers.apply(function, number) if symbolic(number, Number) else None


def _bound(clamp: Callable[..., Any], call: Call, left: Variable, right: Variable) -> Any:
    if not (symbolic(left, Number) or symbolic(right, Number)):
        return None
    return numbers.bound(clamp, numbers.operand_in(left), numbers.operand_in(right))


def _dim_of(tensor: Variable, dim: Variable) -> int | None:
    index = dynamo.int_in(dim) if dynamo.is_plain_tensor(tensor) else None
    return (
        index % tensor.ndim if index is not None and -tensor.ndim <= index < tensor.ndim else None
    )


def _unbind(call: Call, input: Variable, dim: Variable = _ZERO) -> Any:
    index = _dim_of(input, dim)
    return None if index is None else call.defer(tuple, sequences.rows(input, index))


def _pieces(call: Call, tensor: Variable, dim: int, width: Size) -> Any:
    size = dynamo.fake(tensor).shape[dim]
    # A few wide pieces are a layer's gates or heads.
    is_narrow, count = size_hint(width) == 1, size_hint(size) // max(size_hint(width), 1)
    if not (is_narrow or count >= _FEWEST_WIDE_PIECES) or width < 1 or size % width != 0:
        return None
    return call.defer(tuple, sequences.rows(tensor, dim, int(width)))


def _split(call: Call, tensor: Variable, split_size: Variable, dim: Variable = _ZERO) -> Any:
    index, width = _dim_of(tensor, dim), dynamo.size_in(split_size)
    return None if index is None or width is None else _pieces(call, tensor, index, width)


def _torch_split(
    call: Call, tensor: Variable, split_size_or_sections: Variable, dim: Variable = _ZERO
) -> Any:
    return _split(call, tensor, split_size_or_sections, dim)


def _chunk(call: Call, input: Variable, chunks: Variable, dim: Variable = _ZERO) -> Any:
    index, count = _dim_of(input, dim), dynamo.size_in(chunks)
    if index is None or count is None or size_hint(count) < 1:
        return None
    size = dynamo.fake(input).shape[index]
    if size_hint(count) == size_hint(size) and count == size:
        return _pieces(call, input, index, 1)
    is_even = size_hint(count) >= _FEWEST_WIDE_PIECES and size % count == 0
    return _pieces(call, input, index, size // count) if is_even else None


def _select(call: Call, input: Variable, dim: Variable, index: Variable) -> Any:
    if not symbolic(index, Number) or (position := _dim_of(input, dim)) is None:
        return None
    return indexing.row_of(input, position, index)


def _narrow(call: Call, input: Variable, dim: Variable, start: Variable, length: Variable) -> Any:
    if not symbolic(start, numbers.Affine) or (position := _dim_of(input, dim)) is None:
        return None
    width = dynamo.int_in(length)
    return indexing.row_of(input, position, start, width) if width and width > 0 else None


def _parts_of(sequence: Variable) -> tuple[lists.Part, ...] | None:
    if symbolic(sequence, Outputs):
        return sequence.parts if lists.are_tensors(sequence.parts) else None
    is_stacked = (
        symbolic(sequence, Lazy) and not _is_iterator(sequence) and sequence.current().stacked
    )
    return (Block(sequence.current().stacked()),) if is_stacked else None


def _joining(join: Callable[..., Variable], new_dims: int) -> Callable[..., Any]:
    def joined(call: Call, tensors: Variable, dim: Variable = _ZERO, axis: Variable = None) -> Any:
        if not (parts := _parts_of(tensors)):
            return None
        index = dynamo.int_in(dim if axis is None else axis)
        ranks = {lists.example_of(part).dim() + new_dims for part in parts}
        if index is None or len(ranks) > 1 or not -(rank := ranks.pop()) <= index < rank:
            return None
        return join(parts, index % rank)

    return joined


def _along(dim: int) -> Callable[..., Any]:
    """`vstack` and `hstack`, for items that have rows and columns already."""

    def joined(call: Call, tensors: Variable) -> Any:
        parts = _parts_of(tensors)
        has_dims = parts and all(lists.example_of(part).dim() > 1 for part in parts)
        return lists.cat(parts, dim) if parts and has_dims else None

    return joined


def _sum(call: Call, iterable: Variable) -> Any:
    parts = _parts_of(iterable)
    if (
        not parts
        or not lists.are_alike(parts)
        or not lists.example_of(parts[0]).is_floating_point()
    ):
        return None
    first = lists.example_of(parts[0])
    total = emit("sum", lists.stack(parts, 0), 0, dtype=first.dtype)
    return dynamo.reordered(emit("contiguous", total), order_of(first))


def _binary(name: str) -> Callable[..., Any]:
    def apply(call: Call, input: Variable, other: Variable) -> Any:
        if not symbolic(other, Number) or not dynamo.is_plain_tensor(input):
            return None
        return emit(name, input, other.beside(input))

    return apply


def _where(call: Call, condition: Variable, input: Variable, other: Variable) -> Any:
    if symbolic(input, Number) and dynamo.is_plain_tensor(other):
        return emit(torch.where, condition, input.beside(other), other)
    if symbolic(other, Number) and dynamo.is_plain_tensor(input):
        return emit(torch.where, condition, input, other.beside(input))
    return None


def _as_element_of(tensor: Variable, number: Number) -> Variable:
    return number.as_tensor(dynamo.fake(tensor).dtype, dynamo.fake(tensor).device)


def _setting(name: str) -> Callable[..., Any]:
    """For a method whose last argument is a number or a tensor of no dimensions."""

    def apply(call: Call, input: Variable, *args: Variable) -> Any:
        if not args or not symbolic(args[-1], Number) or not dynamo.is_plain_tensor(input):
            return None
        return emit(name, input, *args[:-1], _as_element_of(input, args[-1]))

    return apply


def _filling(position: int) -> Callable[..., Any]:
    """For a function whose argument at `position` is the value of every element."""

    def fill(call: Call, *args: Variable, **kwargs: Variable) -> Any:
        place: Any = position if len(args) > position else "fill_value"
        given: Any = call.args if len(args) > position else call.kwargs
        if len(args) <= position and place not in kwargs:
            return None
        is_list = type(given[place]) is variables.ListVariable and given[place].items
        number, *others = given[place].items if is_list else [given[place]]
        if not symbolic(number, Number) or any(other is not number for other in others):
            return None
        zero = dynamo.constant(number.kind(0))
        given[place] = variables.ListVariable([zero] * (1 + len(others))) if is_list else zero
        blank = call.stock()
        return emit("copy_", blank, _as_element_of(blank, number))

    return fill


_METHODS_AND_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "tensor_split": _chunk,
    "select": _select,
    "masked_fill": _setting("masked_fill"),
    "narrow": _narrow,
    **{name: _binary(name) for name in _BINARY_OPS},
}
_METHODS: dict[str, Callable[..., Any]] = {
    **_METHODS_AND_FUNCTIONS,
    "fill_": _setting("fill_"),
    "masked_fill_": _setting("masked_fill_"),
    "new_full": _filling(2),
    "new_tensor": _filling(1),
    **dict.fromkeys(_IN_PLACE_VIEWS, _reshaping_in_place),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    range: _range,
    iter: iterate,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
    list: _copying(list),
    tuple: _copying(tuple),
    len: _len,
    isinstance: _isinstance,
    int: _int,
    float: _float,
    sum: _sum,
    min: functools.partial(_bound, torch.clamp_max),
    max: functools.partial(_bound, torch.clamp_min),
    **{getattr(math, x): functools.partial(_of_math, getattr(torch, x)) for x in _MATH},
    torch.stack: _joining(lists.stack, 1),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _joining(lists.cat, 0)),
    torch.vstack: _along(0),
    torch.hstack: _along(1),
    torch.where: _where,
    legacy_variable.CLASS: _variable,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.scalar_tensor), _filling(0)),
    torch.full: _filling(1),
    torch.full_like: _filling(1),
    **{getattr(torch, name): handler for name, handler in _METHODS_AND_FUNCTIONS.items()},
    torch.split: _torch_split,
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
