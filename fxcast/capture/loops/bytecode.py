"""Where a loop lies among a frame's instructions, and which variables matter around it."""

import dis
from collections.abc import Iterator
from typing import Any, NamedTuple

_READS = ("LOAD_FAST", "DELETE_FAST")
_READS_EVERY_VARIABLE = {"locals", "vars", "eval", "exec"}
_INDEXED_ATTRIBUTE = ["LOAD_FAST", "LOAD_ATTR", "LOAD_FAST", "BINARY_SUBSCR"]
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
LEAVES_FRAME = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "YIELD_FROM", "SEND")
_OPERATORS_BY_NAME = {
    "ADD": "+",
    "SUBTRACT": "-",
    "MULTIPLY": "*",
    "TRUE_DIVIDE": "/",
    "FLOOR_DIVIDE": "//",
    "MODULO": "%",
    "POWER": "**",
}
BINARY_OPS = ["BINARY_OP"] + [
    f"{form}_{name}" for form in ("BINARY", "INPLACE") for name in _OPERATORS_BY_NAME
]
TRUTH_TESTS = ["TO_BOOL", "UNARY_NOT"] + [
    name for name in dis.opmap if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))
]


class Extent(NamedTuple):
    """Positions in the frame's instructions."""

    body: range
    test: int
    """Where a step ends, and Python decides whether another follows."""
    exit: int


def symbol_of(instruction: Any) -> str:
    """Of a binary operator, such as `+` or `+=`."""
    if instruction.opname == "BINARY_OP":
        return dis._nb_ops[instruction.arg][1]  # type: ignore[attr-defined]
    form, _, name = instruction.opname.partition("_")
    return _OPERATORS_BY_NAME[name] + "=" * (form == "INPLACE")


def _jumps_back_to(tx: Any, position: int) -> list[int]:
    target, later = tx.instructions[position], enumerate(tx.instructions[position:], position)
    return [index for index, instruction in later if instruction.target is target]


def for_loop(tx: Any, head: int) -> Extent:
    exit = tx.indexof[tx.instructions[head].target]
    return Extent(range(head + 1, exit), head, exit)


def while_loop(tx: Any, comparison: int) -> Extent | None:
    """The loop that a comparison opens. Python repeats that comparison after the body."""
    test, jump = tx.instructions[comparison : comparison + 2]
    if not jump.opname.endswith("_IF_FALSE") or comparison + 2 >= len(tx.instructions):
        return None
    start = comparison + 2
    for back in _jumps_back_to(tx, start)[-1:]:
        is_direct = tx.instructions[back].opname.endswith("_IF_TRUE")
        if not is_direct and not tx.instructions[back - 1].opname.endswith("_IF_FALSE"):
            return None
        repeat = back - 1 if is_direct else back - 2
        again = tx.instructions[repeat]
        if repeat >= start and (again.opname, again.argval) == (test.opname, test.argval):
            exit = back + 1 if is_direct else tx.indexof[tx.instructions[back - 1].target]
            return Extent(range(start, repeat), repeat, exit)
    return None


def while_around(tx: Any, position: int) -> range | None:
    """The positions in the innermost loop around one, if that is no `for` loop."""
    for end, jump in enumerate(tx.instructions[position:], position):
        if jump.target is not None and (start := tx.indexof[jump.target]) <= position:
            return None if jump.target.opname == "FOR_ITER" else range(start, end + 1)
    return None


def yields(tx: Any, extent: Extent) -> bool:
    return any(tx.instructions[position].opname == "YIELD_VALUE" for position in extent.body)


def indexed_attributes(tx: Any, extent: Extent) -> Iterator[tuple[str, str]]:
    """`owner` and `name` for each `owner.name[i]` in a loop `for i in ...`."""
    target, *body = (tx.instructions[position] for position in extent.body)
    for group in zip(body, body[1:], body[2:], body[3:], strict=False):
        owner, name, index, _ = (instruction.argval for instruction in group)
        if [x.opname for x in group] == _INDEXED_ATTRIBUTE and index == target.argval:
            yield owner, name


def _successors(tx: Any, position: int) -> Iterator[int]:
    instruction = tx.instructions[position]
    if instruction.opname not in _ENDS + _ALWAYS_JUMPS and position + 1 < len(tx.instructions):
        yield position + 1
    if instruction.target is not None:
        yield tx.indexof[instruction.target]


def _handlers(tx: Any) -> set[int]:
    entries = (x if x.opname.startswith("SETUP_") else x.exn_tab_entry for x in tx.instructions)
    return {tx.indexof[entry.target] for entry in entries if entry and entry.target}


def is_read(tx: Any, name: str, start: int, stop: int | None = None) -> bool:
    """Whether a variable's value may be read from `start` on, before any arrival at `stop`.

    Dynamo's own analysis takes too much for read once it has passed a jump.
    """
    waiting, seen = [start, *(_handlers(tx) if stop is None else ())], {stop}
    while waiting:
        if (position := waiting.pop()) in seen:
            continue
        seen.add(position)
        instruction = tx.instructions[position]
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in _READS_EVERY_VARIABLE:
            return True
        if instruction.opname.startswith(_READS) and instruction.argval == name:
            return True
        if instruction.opname != "STORE_FAST" or instruction.argval != name:
            waiting += _successors(tx, position)
    return False
