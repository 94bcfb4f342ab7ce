"""Short ways to ask Dynamo about its variables, and to add to the graph that it is tracing."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import NullVariable
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_map
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from fxcast.ops.scan.layouts import inverse
from fxcast.torch_internals import fakes

Variable = Any
"""One of Dynamo's `VariableTracker`s."""
Size = Any
"""An int or a `SymInt`. Python's `bool` of a comparison guards on it."""

_ASKED_IN_PASSING = (
    variables.DeletedVariable,
    variables.NNModuleVariable,
    variables.UnspecializedNNModuleVariable,
    LocalGeneratorObjectVariable,
    NullVariable,
)
"""Dynamo tests for these wherever it moves a value, as into a call or out of a closure."""
_LARGEST_SIZE = 2**28
_OPERATORS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: torch.sym_max,
    functions.Min: torch.sym_min,
}


def translator() -> Any:
    """That of the innermost frame."""
    return InstructionTranslator.current_tx().output.current_tx


def output() -> Any:
    return InstructionTranslator.current_tx().output


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """For ops on fake values that add nothing to the graph."""
    with translator().fake_mode, fakes.keeping_sizes_symbolic():
        yield


def constant(value: Any) -> Variable:
    return variables.ConstantVariable.create(value)


def call(function: Any, *args: Variable) -> Variable:
    """Trace a call of a builtin or a class."""
    tx = translator()
    return variables.VariableTracker.build(tx, function).call_function(tx, list(args), {})


def emit(function: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Variable:
    """Add a call of a function, or of a method by its name, on variables, sizes and constants."""
    kind = "call_method" if isinstance(function, str) else "call_function"
    proxy = output().create_proxy(kind, function, *as_proxies((args, kwargs)))
    return wrap_fx_proxy(translator(), proxy)


def as_proxies(tree: Any) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*map(convert, (value.start, value.stop, value.step)))
        if isinstance(value, torch.SymInt):
            value = of_size(value)
        return value.as_proxy() if isinstance(value, variables.VariableTracker) else value

    return tree_map(convert, tree)


def of_size(size: Size) -> Variable:
    return constant(size) if isinstance(size, int) else _of_expression(size.node.expr)


def _of_expression(expression: sympy.Expr) -> Variable:
    if expression.is_Integer:
        return constant(int(expression))
    if expression.is_Symbol:
        proxy = output().root_tracer.bound_symbols[expression]
        return variables.SymNodeVariable(proxy, proxy.node.meta["example_value"])
    combine = functools.partial(emit, _OPERATORS[type(expression)])
    return functools.reduce(combine, map(_of_expression, expression.args))


def simplified(size: Size) -> Size:
    is_known = isinstance(size, torch.SymInt) and size.node.expr.is_Integer
    return int(size) if is_known else size


def is_static(size: Size) -> bool:
    return isinstance(simplified(size), int)


def fixed_unless_of_sizes(size: Size, length: Size | None) -> Size:
    """How far a loop moves in a step. It stays free if it is made of sizes, such as the batch's.

    A chunk's width is fixed, since a step whose shapes follow the length gets no kernel.
    """
    if is_static(size) or length is None:
        return int(size)
    expression, sources = size.node.expr, size.node.shape_env.var_to_sources
    is_free = expression.is_polynomial() and all(
        symbol not in free_symbols(length) and isinstance(sources[symbol][0], TensorPropertySource)
        for symbol in expression.free_symbols
    )
    return size if is_free else int(size)


def are_equal(ones: Sequence[Size], others: Sequence[Size]) -> bool:
    """For every call of the graph, as far as is known. It adds no guard."""
    return len(ones) == len(others) and all(
        one is other or statically_known_true(one == other)
        for one, other in zip(ones, others, strict=True)
    )


def is_below(size: Size, limit: int) -> bool:
    """With no guard if only absurd sizes reach it, since an export would refuse that guard."""
    if isinstance(size, torch.SymInt):
        # An int that may be negative, such as a seed, is no size.
        expression, known = size.node.expr, size.node.shape_env.var_to_range
        sizes = [symbol for symbol in expression.free_symbols if known[symbol].lower >= 0]
        ranges = dict.fromkeys(sizes, ValueRanges(1, _LARGEST_SIZE))
        if bound_sympy(expression, ranges).upper < limit:
            return True
    return bool(size < limit)


def layout_of(tensor: Tensor) -> tuple[Size, ...]:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if is_strided else ()


def copy_in_order(tensor: Variable, order: tuple[int, ...]) -> Variable:
    """A dense copy, whose dimensions lie in memory in that order from the outermost."""
    if (places := inverse(order)) is None:
        return emit("clone", tensor, memory_format=torch.contiguous_format)
    copy = emit("clone", emit("permute", tensor, order), memory_format=torch.contiguous_format)
    return emit("permute", copy, places)


def reordered(tensor: Variable, order: tuple[int, ...]) -> Variable:
    """For a contiguous tensor that nothing else reaches."""
    return copy_in_order(tensor, order) if inverse(order) else tensor


def is_expressible(size: Size) -> bool:
    """Whether `of_size` can rebuild it from the graph's inputs, and guards can be put on it."""
    return isinstance(size, int) or (
        size.node.has_hint()
        and all(
            part.is_Integer
            or part in output().root_tracer.bound_symbols
            or type(part) in _OPERATORS
            for part in sympy.preorder_traversal(size.node.expr)
        )
    )


class Symbolic(LazyVariableTracker):
    """What stands for a value for as long as every use of it is foreseen."""

    kind: type
    """The Python type of the value."""

    def __init__(self) -> None:
        variables.VariableTracker.__init__(self)
        self._cache: Any = _Cache(self)

    def misfit(self) -> BaseException:
        """What to raise where Dynamo needs the value, and it cannot be had."""
        raise NotImplementedError

    def settle(self) -> Variable:
        """Dynamo's own variable for the value."""
        raise self.misfit()

    def lazy_isinstance(self, cls: type) -> bool:
        return not issubclass(cls, _ASKED_IN_PASSING) and super().lazy_isinstance(cls)

    def peek_type(self) -> type:
        return self.kind

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    __str__ = __repr__


class _Cache:
    def __init__(self, owner: Symbolic) -> None:
        self.owner, self.vt = owner, None

    def realize(self) -> None:
        self.vt = self.owner.settle().realize()

    def __getattr__(self, name: str) -> Any:
        """Dynamo peeks at the value behind a lazy variable, and here there is none to see."""
        raise self.owner.misfit()


def symbolic(variable: Any, cls: type = Symbolic) -> bool:
    """Like `isinstance`, which on a lazy variable would ask for its value."""
    return issubclass(type(variable), cls) and not variable.is_realized()


def is_tensor(variable: Variable) -> bool:
    return not symbolic(variable) and variable.realize().is_tensor()


def fake(variable: Variable) -> Tensor:
    return variable.as_proxy().node.meta["example_value"]


def is_plain_tensor(variable: Variable) -> bool:
    if not is_tensor(variable) or type(variable.realize()) is not variables.TensorVariable:
        return False
    tensor = fake(variable)
    return (
        type(tensor) is torch._subclasses.FakeTensor
        and variable.python_type() in (Tensor, torch.nn.Parameter, torch.nn.Buffer)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and all(map(is_expressible, tensor.shape))
    )


def have_one_form(one: Tensor, other: Tensor) -> bool:
    forms = [(x.dtype, x.device, x.dim()) for x in (one, other)]
    return forms[0] == forms[1] and all(map(operator.eq, one.shape, other.shape))


def number_in(variable: Variable) -> Any:
    """The bool, int, float or `SymInt` that a variable holds, or None."""
    if symbolic(variable):
        return None
    variable = variable.realize()
    if isinstance(variable, variables.SymNodeVariable):
        if isinstance(variable.sym_num, torch.SymInt):
            return simplified(variable.sym_num) if is_expressible(variable.sym_num) else None
        is_guarded = variable.sym_num.node.has_hint() and not has_float_remainder(variable.sym_num)
        return variable.evaluate_expr() if is_guarded else None
    is_constant = isinstance(variable, variables.ConstantVariable)
    return variable.value if is_constant and type(variable.value) in (bool, int, float) else None


def symbolic_float_in(variable: Variable) -> torch.SymFloat | None:
    number = vars(variable.unwrap()).get("sym_num")
    return number if isinstance(number, torch.SymFloat) else None


def has_float_remainder(number: torch.SymFloat | torch.SymBool) -> bool:
    """torch takes any remainder for an int, so a guard on one of floats may check nothing."""
    remainders = number.node.expr.atoms(functions.Mod, functions.PythonMod)
    return not all(operand.is_integer for x in remainders for operand in x.args)


def is_misread_by_inductor(number: torch.SymFloat) -> bool:
    """In torch 2.11 it truncates the `min` or `max` of floats. In 2.13 it does not."""
    return torch.__version__ < "2.13" and number.node.expr.has(functions.Max, functions.Min)


def size_in(variable: Variable) -> Size | None:
    number = number_in(variable) if symbolic_float_in(variable) is None else None
    return number if type(number) in (int, torch.SymInt) else None


def int_in(variable: Variable) -> int | None:
    """With a guard, if it is symbolic."""
    size = size_in(variable)
    return None if size is None else int(size)


def is_none(variable: Variable) -> bool:
    return not symbolic(variable) and variable.is_constant_none()


def is_null(variable: Variable) -> bool:
    """Whether it is the filler that Python keeps on the stack beside a function."""
    return type(variable) is NullVariable


def identity(variable: Variable) -> int:
    """Equal for variables that `is` holds for."""
    return id(fake(variable) if is_tensor(variable) else variable.unwrap())
