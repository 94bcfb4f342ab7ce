"""The lines of a report's table: each layer once, repeated blocks folded, and the news first."""

import collections
import functools
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from fxcast.policy import lists
from fxcast.reporting.records import Row

_FEW_LINES, _MOST_LINES, _MOST_NAMED = 16, 32, 6
_ORDINARY = 3
_RULES = ("pinned", "policy", "amp", "float module", "half module", "autocast is disabled")


class Line(NamedTuple):
    module: str
    op: str
    n: int
    dtype: str
    reason: str
    kernel: str


def folded(module: str) -> str:
    """`layers.3.fc` as `layers.*.fc`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def listed(items: Iterable[str]) -> str:
    """The first few, each with how often it occurs."""
    counted = [x if n == 1 else f"{x} ({n})" for x, n in collections.Counter(items).items()]
    more = len(counted) - _MOST_NAMED
    return ", ".join(counted[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _merge(rows: list[Row], folds: bool) -> list[Line]:
    """A folded name is used where it saves a line."""
    by_module: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for row in rows:
        reason = f"{row.reason}; shares a cast" if row.shared and not folds else row.reason
        kinds = by_module.setdefault(folded(row.module) if folds else row.module, {})
        kinds.setdefault((row.op, row.dtype, reason, row.kernel), []).append(row.module)
    return [
        Line((label if len(set(modules)) > 1 else modules[0]) or "(model)", op, len(modules), *rest)
        for label, kinds in by_module.items()
        for (op, *rest), modules in kinds.items()
    ]


def _rank(products: Container[str], line: Line) -> int:
    """Products in float32, then those in half, then other ops under a rule, then the rest."""
    if line.op in products:
        return int(line.dtype != "float32")
    return 2 if line.reason.startswith(_RULES) and "float" in line.dtype else _ORDINARY


def table_of(rows: list[Row]) -> tuple[list[Line], list[str]]:
    """The lines, and notes on what they leave out."""
    rows, notes = [row for row in rows if row.op not in lists.VIEWS], []
    is_long = len(_merge(rows, folds=False)) > _FEW_LINES
    rank = functools.partial(_rank, lists.PRODUCTS | {row.op for row in rows if row.flops})
    lines = sorted(_merge(rows, folds=is_long), key=rank)
    if is_long:
        ordinary = [line for line in lines if rank(line) == _ORDINARY]
        lines = lines[: len(lines) - len(ordinary)]
        counts = collections.Counter[str]()
        for line in ordinary:
            counts[line.dtype if "float" in line.dtype else "other dtypes"] += line.n
        if others := ", ".join(f"{count} in {dtype}" for dtype, count in counts.most_common()):
            notes.append(f"Not listed, and no products: {others}. `rows` has every node.")
    if len(lines) > _MOST_LINES:
        notes.append(f"{len(lines) - _MOST_LINES} more lines are left out; `rows` has every node.")
    return lines[:_MOST_LINES], notes
