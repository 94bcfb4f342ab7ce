"""Tables that fit a terminal."""

import re
from collections.abc import Iterable
from typing import Any

from tabulate import tabulate


def fit_columns(table: list[list[Any]], headers: Iterable[str], width: int) -> str:
    """A plain table whose widest columns wrap until it fits in `width`."""
    if not table:
        return ""
    headers = list(headers)
    columns = zip(headers, *table, strict=True)
    # tabulate pads a header by two spaces, and puts two between columns.
    widths = [max(len(header) + 2, *(len(str(x)) for x in cells)) for header, *cells in columns]
    while sum(widths) + 2 * (len(widths) - 1) > width:
        widths[widths.index(max(widths))] -= 1
    cells = [[_wrap(str(x), room) for x, room in zip(row, widths, strict=True)] for row in table]
    return tabulate(cells, headers, disable_numparse=True)


def _wrap(text: str, width: int) -> str:
    """Wrap at spaces, and after the dots and underscores of a name."""
    lines = [""]
    for piece in re.findall(rf"[^ ._]{{0,{width - 1}}}.?", text):
        if len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)
