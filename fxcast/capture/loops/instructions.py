"""The instructions that can meet a symbolic value. Each returns whether it has done Dynamo's job.

One that has not may have changed its operands on the stack, for ones that Dynamo understands.
"""

import dis
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew

from fxcast.capture.loops import (
    attempts,
    bytecode,
    calls,
    dynamo,
    free_floats,
    indexing,
    lists,
    numbers,
    statements,
    trees,
    unset,
)
from fxcast.capture.loops.attempts import Misfit
from fxcast.capture.loops.calls import iterables
from fxcast.capture.loops.calls.call import Call
from fxcast.capture.loops.dynamo import Variable, symbolic
from fxcast.capture.loops.lists import Outputs
from fxcast.capture.loops.numbers import Number
from fxcast.capture.loops.sequences import Lazy
from fxcast.errors import is_library_file
from fxcast.reporting.unrolled import Reason
from fxcast.torch_internals import backends

Handler = Callable[[Any, Any], bool]
_HOOKS = ("register_hook", "retain_grad")
_ABOUT_GRADIENTS = ("requires_grad", "grad_fn", "is_leaf")
_is_library_file = functools.cache(is_library_file)


def _is_users(tx: Any) -> bool:
    return not _is_library_file(tx.f_code.co_filename)


def _replace(tx: Any, count: int, result: Variable | None) -> bool:
    if result is not None:
        tx.popn(count)
        tx.push(result)
    return result is not None


def _get_iter(tx: Any, instruction: Any) -> bool:
    iterable = tx.stack[-1]
    call = Call([iterable], lambda: dynamo.call(iter, iterable))
    return _is_users(tx) and _replace(tx, 1, iterables.iterate(call, iterable))


def _for_iter(tx: Any, instruction: Any) -> bool:
    if symbolic(iterator := tx.stack[-1], Lazy):
        return statements.next_item(tx, iterator)
    if vars(iterator).get("index") == 0 and _is_users(tx):
        statements.start_unrolled(tx)
    return False


def _on_numbers(tx: Any, function: numbers.Operator | None) -> bool:
    left, right = tx.stack[-2:]
    if function is None or not (symbolic(left, Number) or symbolic(right, Number)):
        return False
    if dynamo.is_plain_tensor(left):
        tx.stack[-1] = right.beside(left)
    elif dynamo.is_plain_tensor(right):
        return _replace(tx, 2, numbers.from_the_left(function, left.beside(right), right))
    elif operands := numbers.operands_of(function, left, right):
        return _replace(tx, 2, numbers.as_variable(numbers.combine(function, *operands)))
    return False


def _repeated_number(items: Variable, count: Variable) -> Variable | None:
    """As in `torch.tensor([t] * batch)`."""
    is_list = type(items) is variables.ListVariable and len(items.items) == 1
    if not is_list or not symbolic(items.items[0], Number) or not (times := dynamo.int_in(count)):
        return None
    return variables.ListVariable(items.items * times, mutation_type=ValueMutationNew())


def _on_stock_values(tx: Any, symbol: str) -> bool:
    """In a step."""
    left, right = tx.stack[-2:]
    function = numbers.ARITHMETIC.get(symbol.removesuffix("="))
    if function and free_floats.is_one(left) and dynamo.is_tensor(right):
        if (number := free_floats.beside(left, right)) is not left:
            return _replace(tx, 2, numbers.from_the_left(function, number, right))
    elif free_floats.is_one(right) and dynamo.is_tensor(left):
        tx.stack[-1] = free_floats.beside(right, left)
    return symbol == "*" and _replace(tx, 2, _repeated_number(left, right))


def _binary_op(tx: Any, instruction: Any) -> bool:
    left, right = tx.stack[-2:]
    if not (symbolic(left) or symbolic(right)):
        is_in_step = bool(attempts.current().bodies)
        return is_in_step and _on_stock_values(tx, bytecode.symbol_of(instruction))
    symbol = bytecode.symbol_of(instruction)
    if symbol == "+=" and symbolic(left, Outputs):
        left.extend(tx.pop())
        return True
    if symbol == "+" and (outputs := [x for x in (left, right) if symbolic(x, Outputs)]):
        if all(type(x.unwrap()) in (Outputs, variables.ListVariable) for x in (left, right)):
            parts = (*lists.parts_of(left), *lists.parts_of(right))  # type: ignore[misc]
            return _replace(tx, 2, Outputs(outputs[0].site, parts))
    return _on_numbers(tx, numbers.ARITHMETIC.get(symbol.removesuffix("=")))


def _compare_op(tx: Any, instruction: Any) -> bool:
    symbol = instruction.argval
    if _is_users(tx) and statements.compare(tx, symbol):
        return True
    return _on_numbers(tx, numbers.COMPARISONS.get(symbol))


def _negate(tx: Any, instruction: Any) -> bool:
    if not symbolic(number := tx.stack[-1], Number):
        return False
    return _replace(tx, 1, numbers.combine(operator.mul, number, -1))


def _truth(tx: Any, instruction: Any) -> bool:
    top = tx.stack[-1]
    if type(top.unwrap()) is variables.SymNodeVariable and _is_users(tx):
        statements.branch_on_size(tx)
    number = top if symbolic(top, Number) else iterables.length(top)
    if number is not None:
        truth = number if symbolic(number, Number) and number.kind is bool else None
        truth = numbers.combine(operator.ne, number, 0) if truth is None else truth
        tx.stack[-1] = truth.realize() if symbolic(truth) else dynamo.constant(bool(truth))
    return False


def _is(tx: Any, instruction: Any) -> bool:
    left, right = tx.stack[-2:]
    if (symbolic(left) and left.kind is not object) and dynamo.is_none(right):
        return _replace(tx, 2, dynamo.constant(bool(instruction.argval)))
    for operand, other in ((left, right), (right, left)):
        if (site := attempts.current().copied_tuples.get(operand)) and not dynamo.is_none(other):
            raise Misfit(site, Reason.OUTPUTS)
    for body in attempts.current().bodies:
        body.check_identity_test(left, right)
    if dynamo.is_tensor(left) and dynamo.is_tensor(right):
        attempts.current().check_identity_test(dynamo.fake(left), dynamo.fake(right))
    return False


def _build_slice(tx: Any, instruction: Any) -> bool:
    bounds = tx.stack[-instruction.argval :]
    if len(bounds) == 3 or not any(symbolic(bound, Number) for bound in bounds):
        return False
    return _replace(tx, 2, indexing.window(*bounds))


def _get_item(tx: Any, instruction: Any) -> bool:
    container, key = tx.stack[-2:]
    if symbolic(container, Lazy) or symbolic(container, Outputs):
        return _replace(tx, 2, iterables.subscript(container, key))
    if not _resolve_key(tx, container, key):
        return False
    return tx.stack[-1] is None and _replace(tx, 2, tx.stack[-2])


def _set_item(tx: Any, instruction: Any) -> bool:
    if _resolve_key(tx, *tx.stack[-2:]) and tx.stack[-1] is None:
        tx.stack[-1] = dynamo.constant(...)
    if symbolic(value := tx.stack[-3], Number) and dynamo.is_plain_tensor(tx.stack[-2]):
        target = dynamo.fake(tx.stack[-2])
        tx.stack[-3] = value.as_tensor(target.dtype, target.device)
    return False


def _delete_item(tx: Any, instruction: Any) -> bool:
    if not symbolic(outputs := tx.stack[-2], Outputs):
        return False
    outputs.pop(tx.popn(2)[1])
    return True


def _delete_local(tx: Any, instruction: Any) -> bool:
    """Dynamo would ask for its value."""
    if is_ours := symbolic(tx.symbolic_locals.get(instruction.argval)):
        del tx.symbolic_locals[instruction.argval]
    return is_ours


def _resolve_key(tx: Any, container: Variable, key: Variable) -> bool:
    parts = indexing.parts_of(key)
    if not (moving := list(filter(indexing.moves, parts))):
        if not (any(map(indexing.is_dynamic, parts)) and dynamo.is_plain_tensor(container)):
            return False
    elif not dynamo.is_tensor(container):
        body = moving[0].body
        is_module = not symbolic(container) and issubclass(container.python_type(), nn.Module)
        raise body.misfit(Reason.NUMBER if body.is_over_time and not is_module else None)
    elif type(container.realize()) is variables.NumpyNdarrayVariable:
        raise moving[0].body.misfit(Reason.NUMBER)
    tx.stack[-2:] = indexing.resolve(container, key)
    return True


def _load_attribute(tx: Any, instruction: Any) -> bool:
    owner, name, attempt = tx.stack[-1], instruction.argval, attempts.current()
    if symbolic(owner, Outputs) and name in lists.Method.NAMES:
        # Dynamo knows what else this Python expects on the stack beside a method.
        depth = len(tx.stack) - 1
        tx.stack[-1] = variables.ListVariable([], mutation_type=ValueMutationNew())
        type(tx).dispatch_table[instruction.opcode](tx, instruction)
        method = lists.Method(owner, name)
        tx.stack[depth:] = [x if dynamo.is_null(x) else method for x in tx.stack[depth:]]
        return True
    if name in _HOOKS and dynamo.is_tensor(owner):
        if attempt.bodies:
            raise attempt.bodies[-1].misfit(Reason.TENSOR)
        attempt.check_unwatched(dynamo.fake(owner))
    if name in _ABOUT_GRADIENTS and _is_users(tx):
        for body in attempt.bodies:
            body.asks_about_gradients = True
    return False


def _store_attribute(tx: Any, instruction: Any) -> bool:
    if symbolic(number := tx.stack[-2], Number):
        raise number.body.misfit(Reason.SIDE_EFFECT)
    return False


def _format(tx: Any, instruction: Any) -> bool:
    """As in `getattr(self, f"layer{i}")`."""
    if symbolic(number := tx.stack[-1], Number) and not number.body.is_over_time:
        raise number.body.misfit(None)
    return False


def _list_append(tx: Any, instruction: Any) -> bool:
    if not symbolic(outputs := tx.stack[-1 - instruction.argval], Outputs):
        return False
    outputs.append(tx.pop())
    return True


def _list_extend(tx: Any, instruction: Any) -> bool:
    """As in `[first, *outputs]`."""
    items, built = tx.stack[-1], tx.stack[-1 - instruction.argval]
    if not symbolic(items, Outputs) or not lists.extend_in_place(built, items):
        return False
    tx.pop()
    return True


def _call_unpacking(tx: Any, instruction: Any) -> bool:
    """`zip(*outputs)` becomes `iter(columns)`. All tuples have one length, so `strict` holds."""
    has_keywords = instruction.argval != 0
    place = -1 - has_keywords
    if not symbolic(outputs := tx.stack[place], Outputs):
        return False
    callee = place - 1 - dynamo.is_null(tx.stack[place - 1])
    is_given = has_keywords and not dynamo.is_null(tx.stack[-1])
    keywords = trees.branch_of(tx.stack[-1]) if is_given else trees.Branch(dict, [], [])
    is_zip = calls.function_in(tx.stack[callee]) is zip
    if is_zip and keywords and keywords.keys in ([], ["strict"]):
        if (columns := iterables.transposed(outputs)) is not None:
            tx.stack[callee] = variables.VariableTracker.build(tx, iter)
            tx.stack[place] = variables.TupleVariable([columns])
            if is_given:
                tx.stack[-1] = trees.Branch(dict, [], []).holding([])
    return False


_HANDLERS: dict[str, Handler] = {
    "GET_ITER": _get_iter,
    "FOR_ITER": _for_iter,
    **dict.fromkeys(bytecode.BINARY_OPS, _binary_op),
    "COMPARE_OP": _compare_op,
    "UNARY_NEGATIVE": _negate,
    **dict.fromkeys(bytecode.TRUTH_TESTS, _truth),
    "IS_OP": _is,
    "BUILD_SLICE": _build_slice,
    "BINARY_SUBSCR": _get_item,
    "STORE_SUBSCR": _set_item,
    "DELETE_SUBSCR": _delete_item,
    "DELETE_FAST": _delete_local,
    "LOAD_ATTR": _load_attribute,
    "LOAD_METHOD": _load_attribute,
    "STORE_ATTR": _store_attribute,
    "FORMAT_VALUE": _format,
    "FORMAT_SIMPLE": _format,
    "LIST_APPEND": _list_append,
    "LIST_EXTEND": _list_extend,
    "CALL_FUNCTION_EX": _call_unpacking,
}


def _execute(
    stock: Callable[..., None], handler: Handler | None, tx: Any, instruction: Any
) -> None:
    attempts.current().before_instruction(tx)
    if handler is None or not handler(tx, instruction):
        stock(tx, instruction)


@functools.cache
def _dispatch_table(cls: Any) -> list[Any]:
    return [
        stock and functools.partial(_execute, stock, _HANDLERS.get(dis.opname[opcode]))
        for opcode, stock in enumerate(cls.dispatch_table)
    ]


def _call_function(tx: Any, callee: Variable, args: Any, kwargs: Any) -> None:
    is_ours = _is_users(tx) or any(map(symbolic, args))
    result = calls.intercept(callee, args, kwargs) if is_ours else None
    if result is None:
        type(tx).call_function(tx, callee, args, kwargs)
    else:
        tx.push(result)


def with_loops(run: Callable[[Any], None]) -> Callable[[Any], None]:
    """Only a translator that traces for fxcast gets the instructions above."""

    @functools.wraps(run)
    def wrapper(tx: Any) -> None:
        if not backends.is_ours(tx.output.compiler_fn):
            return run(tx)
        tx.dispatch_table = _dispatch_table(tx.__class__)
        tx.call_function = functools.partial(_call_function, tx)
        try:
            unset.open_in_cell(tx)
            return run(tx)
        except Misfit as misfit:
            if tx.parent is not None:
                raise
            raise attempts.restart(tx, misfit) from None
        finally:
            del tx.call_function

    return wrapper
