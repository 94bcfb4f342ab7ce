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
from fxcast.errors import warn
from fxcast.runtime.casts import HALF_DTYPES

QUERIES = ("is_autocast_enabled", "is_autocast_cpu_enabled")
"""Attributes of `torch`."""

_CASTING_DOWN = frozenset({"half", "float16", "bfloat16"}) | {
    f"get_autocast{device}_dtype" for device in ("", "_cpu", "_gpu")
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_UNKNOWN = object()


class Asker(NamedTuple):
    """A frame, running or traced, at the line of a call."""

    code: CodeType
    line: int
    look_up: Callable[[str], Any]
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
        self._tree = ast.parse(text)
        self._parents = {
            x: node for node in ast.walk(self._tree) for x in ast.iter_child_nodes(node)
        }

    def calls(self, line: int, names: Iterable[str]) -> list[ast.Call]:
        return [
            node
            for node in self._parents
            if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0)
            if _name(node.func) in names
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
def _answer(code: CodeType, filename: str, line: int, callees: tuple[str, ...]) -> _Answer:
    if (source := _source(filename)) is None:
        if any("autocast" in name and name not in QUERIES for name in code.co_names):
            warn(
                f"{code.co_name} asks whether autocast is on, and fxcast cannot read its source to "
                "see why. If that guards float32 code, disable autocast there unconditionally."
            )
        return _Answer([], escapes=True)
    calls = source.calls(line, callees)
    return source.follow(calls) if calls else _Answer([], escapes=True)


def _value(expression: ast.AST, look_up: Callable[[str], Any]) -> Any:
    if isinstance(expression, ast.Name):
        return look_up(expression.id)
    return expression.value if isinstance(expression, ast.Constant) else _UNKNOWN


def _is_enabled(call: ast.Call, look_up: Callable[[str], Any]) -> bool:
    """Of a call such as `torch.autocast(...)`. Only `enabled` can be False by position."""
    given = [*call.args, *(x.value for x in call.keywords if x.arg == "enabled")]
    return not any(_value(x, look_up) is False for x in given)


def _switches(
    branch: Iterable[ast.AST], look_up: Callable[[str], Any], depth: int = 1
) -> Iterator[bool]:
    """For each autocast block that a branch makes, itself or in a helper, whether it is enabled."""
    for call in (x for node in branch for x in ast.walk(node) if isinstance(x, ast.Call)):
        name, helper = _name(call.func), _helper(call.func, look_up) if depth else []
        if _name(call.func).endswith("autocast") and (call.args or call.keywords or not helper):
            yield _is_enabled(call, look_up)
        elif name not in QUERIES:
            yield from _switches(helper, lambda _: None, depth - 1)


def _helper(callee: ast.AST, look_up: Callable[[str], Any]) -> list[ast.AST]:
    """The definition of a function or a method of `self`, with its decorators."""
    function = _value(callee, look_up)
    if isinstance(callee, ast.Attribute) and _name(callee.value) == "self":
        function = inspect.getattr_static(look_up("self"), callee.attr, None)
    return _definition(function) if inspect.isfunction(function) else []


@functools.lru_cache(maxsize=256)
def _definition(function: Callable[..., Any]) -> list[ast.AST]:
    try:
        return [ast.parse(textwrap.dedent(inspect.getsource(function)))]
    except (OSError, SyntaxError):
        return []


def _casts_down(branch: list[ast.AST], look_up: Callable[[str], Any]) -> bool:
    parts = [
        x for node in branch for x in ast.walk(node) if isinstance(x, ast.Name | ast.Attribute)
    ]
    values = (_value(x, look_up) for x in parts)
    is_named = not _CASTING_DOWN.isdisjoint(map(_name, parts))
    return is_named or any(x is dtype for x in values for dtype in HALF_DTYPES)


def _would_widen(branch: list[ast.AST], asker: Asker, model: nn.Module | None) -> bool:
    """Whether a branch computes in a program that is not float32, whose dtypes it would change."""
    calls = (x for node in branch for x in ast.walk(node) if isinstance(x, ast.Call))
    if all("autocast" in _name(call.func) for call in calls):
        return False
    if model and any(x.dim() > 1 and x.dtype == torch.float32 for x in model.parameters()):
        return False
    tensors = tensors_in(list(map(asker.look_up, asker.variables)))
    return any(x.is_floating_point() and x.dtype != torch.float32 for x in tensors)


def is_guard(askers: Iterable[Asker], model: Callable[[], nn.Module | None]) -> bool:
    """Whether a query only serves to turn autocast off. The innermost of `askers` is first."""
    callees: tuple[str, ...] = QUERIES
    turns_off = False
    for asker in askers:
        branch, is_returned, escapes = _answer(
            asker.code, asker.code.co_filename, asker.line, callees
        )
        switches = set(_switches(branch, asker.look_up))
        if escapes or True in switches:
            return False
        if switches and (
            _casts_down(branch, asker.look_up) or _would_widen(branch, asker, model())
        ):
            return False
        turns_off |= bool(switches)
        if not is_returned:
            return turns_off
        callees = (asker.code.co_name,)
    return False
