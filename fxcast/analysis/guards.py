"""Why code asks whether autocast is on.

Some code asks in order to turn it off around what needs float32, and must hear yes under fxcast.
Other code asks in order to cast down, or to turn it on again later, and must hear the truth. Their
source tells them apart.
"""

import ast
import functools
import inspect
import linecache
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from fxcast.analysis.nodes import tensors_in
from fxcast.errors import is_library_file, warn
from fxcast.runtime.casts import HALF_DTYPES

QUERIES = {
    "is_autocast_enabled": True,
    "is_autocast_cpu_enabled": True,
    "get_autocast_dtype": torch.float16,
}
"""Attributes of `torch`, each with what a guard hears."""

_CASTING_DOWN = frozenset({"half", "bfloat16"}) | {
    f"get_autocast{device}_dtype" for device in ("", "_cpu", "_gpu")
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
LookUp = Callable[[str], Any]


class Asker(NamedTuple):
    """A frame, running or traced, at the line of a call."""

    code: CodeType
    line: int
    look_up: LookUp
    """A variable's value, which for a traced tensor is a fake one. None if it is not known."""
    variables: Iterable[str]


class _Answer(NamedTuple):
    """What a function does with the result of a call."""

    if_yes: list[ast.AST]
    is_returned: bool = False
    escapes: bool = False
    """It is passed on or stored, where its use cannot be seen."""


def _name(expression: ast.AST) -> str:
    return getattr(expression, "attr", None) or getattr(expression, "id", "")


class _Source:
    def __init__(self, text: str) -> None:
        tree = ast.parse(text)
        self._parents = {x: node for node in ast.walk(tree) for x in ast.iter_child_nodes(node)}

    def calls(self, line: int, name: str) -> list[ast.Call]:
        return [
            node
            for node in self._parents
            if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)
            if _name(node.func) == name
        ]

    def _loads(self, variable: ast.Name) -> list[ast.AST]:
        function = self._parents[variable]
        while not isinstance(function, _FUNCTIONS):
            function = self._parents[function]
        names = (x for x in ast.walk(function) if isinstance(x, ast.Name) and x.id == variable.id)
        return [x for x in names if isinstance(x.ctx, ast.Load) and x.lineno >= variable.lineno]

    def _branch(self, test: ast.If | ast.IfExp, is_true: bool) -> list[ast.AST]:
        if isinstance(test, ast.IfExp):
            return [test.body if is_true else test.orelse]
        taken, other = (test.body, test.orelse)[:: 1 if is_true else -1]
        if not other or not isinstance(other[-1], ast.Return):
            return list(taken)
        blocks = (x for _, x in ast.iter_fields(self._parents[test]) if isinstance(x, list))
        return [
            *taken,
            *(x for block in blocks if test in block for x in block[block.index(test) + 1 :]),
        ]

    def follow(self, calls: list[ast.Call]) -> _Answer:
        answer, seen = _Answer([]), set[tuple[ast.AST, bool]]()
        waiting: list[tuple[ast.AST, bool]] = [(call, True) for call in calls]
        while waiting:
            node, is_true = use = waiting.pop()
            if use in seen:
                continue
            seen.add(use)
            match parent := self._parents[node]:
                case (
                    ast.BoolOp()
                    | ast.Call(func=ast.Name(id="bool" | "any"))
                    | ast.Tuple()
                    | ast.List()
                ):
                    waiting.append((parent, is_true))
                case ast.Compare(
                    ops=[ast.Eq() | ast.Is()], comparators=[ast.Attribute(attr="float16")]
                ):
                    waiting.append((parent, is_true))
                case ast.UnaryOp(op=ast.Not()):
                    waiting.append((parent, not is_true))
                case ast.If() | ast.IfExp() if parent.test is node:
                    answer.if_yes.extend(self._branch(parent, is_true))
                case (
                    ast.Assign(targets=[ast.Name() as name])
                    | ast.AnnAssign(target=ast.Name() as name)
                ):
                    waiting += [(load, is_true) for load in self._loads(name)]
                case ast.NamedExpr(target=name):
                    waiting += [(x, is_true) for x in (parent, *self._loads(name))]
                case ast.Return() | ast.Lambda() if is_true:
                    answer = answer._replace(is_returned=True)
                case _:
                    answer = answer._replace(escapes=True)
        return answer


@functools.lru_cache(maxsize=16)
def _source(filename: str) -> _Source | None:
    try:
        return _Source(text) if (text := "".join(linecache.getlines(filename))) else None
    except SyntaxError:  # It has been edited since it was imported.
        return None


@functools.lru_cache(maxsize=1024)
def _answer(code: CodeType, filename: str, line: int, callee: str) -> _Answer:
    if (source := _source(filename)) is None:
        if any(name.endswith("autocast") for name in code.co_names):
            warn(
                f"{code.co_name} asks whether autocast is on, and fxcast cannot read its source to "
                "see why. If that guards float32 code, disable autocast there unconditionally."
            )
        return _Answer([], escapes=True)
    calls = source.calls(line, callee)
    return source.follow(calls) if calls else _Answer([], escapes=True)


def _value(expression: ast.AST, look_up: LookUp) -> Any:
    """None if it cannot be known without running anything."""
    match expression:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return look_up(name)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value(owner, look_up), name, None)
        case ast.UnaryOp(ast.Not(), operand):
            return not flag if isinstance(flag := _value(operand, look_up), bool) else None
    return None


def _is_enabled(args: Iterable[Any], keywords: dict[Any, Any]) -> bool:
    """Of the arguments of `torch.autocast`. Only `enabled` can be False by position."""
    given = [*args, keywords.get("enabled"), keywords.get("dtype")]
    return not any(x is False or x is torch.float32 for x in given)


def _switches(branch: Iterable[ast.AST], look_up: LookUp, depth: int = 1) -> Iterator[bool]:
    """For each autocast block that a branch makes, itself or in a helper, whether it is enabled."""
    for part in (x for node in branch for x in ast.walk(node)):
        bound = _value(part, look_up)
        if isinstance(bound, functools.partial) and bound.func is torch.autocast:
            yield _is_enabled(bound.args, bound.keywords)
        elif isinstance(part, ast.Call):
            helper = _helper(part.func, look_up) if depth else []
            if _name(part.func).endswith("autocast") and (part.args or part.keywords):
                keywords = {x.arg: _value(x.value, look_up) for x in part.keywords}
                yield _is_enabled((_value(x, look_up) for x in part.args), keywords)
            else:
                yield from _switches(helper, lambda _: None, depth - 1)


def _helper(callee: ast.AST, look_up: LookUp) -> list[ast.AST]:
    """The definition of a function or a method, with its decorators."""
    function = _value(callee, look_up)
    body = inspect.unwrap(function) if inspect.isfunction(function) else None
    return _definition(body.__code__) if inspect.isfunction(body) else []


@functools.lru_cache(maxsize=256)
def _definition(code: CodeType) -> list[ast.AST]:
    """By code, because a function's closure may hold a model."""
    try:
        return [ast.parse(textwrap.dedent(inspect.getsource(code)))]
    except (OSError, SyntaxError):
        return []


def _casts_down(node: ast.AST, look_up: LookUp) -> bool:
    """Whether it names a half dtype, other than to compare with it."""
    if isinstance(node, ast.Compare):
        return False
    value = _value(node, look_up)
    if _name(node) in _CASTING_DOWN or any(value is dtype for dtype in HALF_DTYPES):
        return True
    return any(_casts_down(child, look_up) for child in ast.iter_child_nodes(node))


def _would_widen(branch: list[ast.AST], asker: Asker, model: nn.Module | None) -> bool:
    """Whether a branch computes in a program that is not float32, whose dtypes it would change."""
    calls = (x for node in branch for x in ast.walk(node) if isinstance(x, ast.Call))
    if all("autocast" in _name(call.func) for call in calls):
        return False
    if model and any(x.dim() > 1 and x.dtype == torch.float32 for x in model.parameters()):
        return False
    tensors = tensors_in(list(map(asker.look_up, asker.variables)))
    return any(x.is_floating_point() and x.dtype != torch.float32 for x in tensors)


def is_guard(query: str, askers: Iterable[Asker], model: Callable[[], nn.Module | None]) -> bool:
    """Whether a query only serves to turn autocast off. The innermost of `askers` is first."""
    callee, turns_off = query, False
    for asker in askers:
        code = asker.code
        branch, is_returned, escapes = _answer(code, code.co_filename, asker.line, callee)
        switches = set(_switches(branch, asker.look_up))
        if escapes or True in switches or any(_casts_down(x, asker.look_up) for x in branch):
            if switches == {False} and not is_library_file(code.co_filename):
                warn(
                    f"{code.co_name} asks whether autocast is on to turn it off, but also uses the "
                    "answer otherwise, so fxcast leaves it at no and may run that block in half. "
                    "Disable autocast there unconditionally."
                )
            return False
        if switches and _would_widen(branch, asker, model()):
            return False
        turns_off |= bool(switches)
        if not is_returned:
            return turns_off
        callee = code.co_name
    return False
