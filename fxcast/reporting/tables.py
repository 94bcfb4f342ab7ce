"""Tables and text that fit a terminal, with no name broken in mid-word."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from fxcast.errors import printable

_PIECES = re.compile(r"[^ .]*\.? *")
_GAP = 2
"""tabulate pads a header by this much, and puts it between columns."""


def terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 80)


def fit_lines(lines: Iterable[str], width: int) -> str:
    return "\n".join(
        textwrap.fill(printable(line), width, break_long_words=False, break_on_hyphens=False)
        for line in lines
        if line.strip()
    )


def fit_columns(table: Sequence[Sequence[Any]], headers: Sequence[str], width: int) -> str:
    """A plain table whose widest columns wrap until it fits in `width`."""
    if not table:
        return ""
    cells = [[printable(str(cell)) for cell in row] for row in table]
    if sum(_narrowest(cells, headers)) + _GAP * (len(headers) - 1) > width:
        headers = [*headers[:-2], "; ".join(headers[-2:])]
        cells = [[*row[:-2], "; ".join(row[-2:])] for row in cells]
    narrowest = _narrowest(cells, headers)
    columns = zip(narrowest, zip(*cells, strict=True), strict=True)
    widths = [max(least, *map(len, column)) for least, column in columns]
    while sum(widths) + _GAP * (len(widths) - 1) > width:
        can_wrap = [index for index, least in enumerate(narrowest) if widths[index] > least]
        widths[max(can_wrap or range(len(widths)), key=widths.__getitem__)] -= 1
    wrapped = [[_wrap(x, room) for x, room in zip(row, widths, strict=True)] for row in cells]
    return tabulate(wrapped, headers, disable_numparse=True)


def _narrowest(cells: list[list[str]], headers: Sequence[str]) -> list[int]:
    return [
        max(len(header) + _GAP, *(len(x.rstrip()) for x in _PIECES.findall(" ".join(column))))
        for header, *column in zip(headers, *cells, strict=True)
    ]


def _wrap(text: str, width: int) -> str:
    """Wrap at spaces and after dots. A word that fits on no line loses its middle."""
    lines = [""]
    for piece in _PIECES.findall(text):
        if len(word := piece.rstrip()) > width:
            piece = f"{word[: width // 2 - 1]}...{piece[len(word) - (width - 3) // 2 :]}"
        if len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)
