"""Results as Markdown tables, for the terminal and for the docs."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

from benchmarks.results import Result, verdict

_START, _END = "<!-- results -->", "<!-- end of results -->"
# They guide whoever tunes fxcast, and mean nothing to a reader of the docs.
_TARGET_COLUMNS = ("Must, aim", "Limit", "Met")


def _milliseconds(timing: dict[str, float]) -> str:
    value = 1e3 * timing["median"]
    decimals = sum(value < limit for limit in (0.2, 10, 100))
    return f"{value:.{decimals}f} ±{timing['spread'] / 2:.0%}"


def _timed(contender: dict[str, float]) -> str:
    error = f"{contender['error']:.0e}".replace("e-0", "e-") if contender["error"] else "0"
    return f"{_milliseconds(contender)} ({error})"


def _bfloat16_cells(result: Result) -> dict[str, str]:
    if not (peer := result.get("in_bfloat16")):
        return {}
    ours, theirs = result["contenders"]["fxcast"], result["contenders"][peer]
    return {
        "Fastest in bfloat16": peer.removesuffix(" bfloat16"),
        "Its ms (error)": _timed(theirs),
        "Its ratio": f"{theirs['median'] / ours['median']:.2f}",
    }


def _race_cells(result: Result) -> dict[str, str]:
    ours, peer = result["contenders"]["fxcast"], result["peer"]
    return {
        "Row": result["name"],
        "fxcast, ms (error)": _timed(ours),
        "Fastest peer": peer or "the floor",
        "Peer, ms (error)": _timed(result["contenders"][peer]) if peer else "",
        "Ratio": f"{result['ratio']:.2f}",
        "Must, aim": ", ".join(f"{result[key]:g}" for key in ("must", "aim") if result[key]),
        "Met": verdict(result),
        "Roofline": f"{result['floor'] / ours['median']:.0%}",
        **_bfloat16_cells(result),
    }


def _cost_cells(result: Result) -> dict[str, str]:
    return {
        "Row": result["name"],
        "Cost": f"{result['value']:.3g} {result['unit']}",
        "Limit": f"{result['limit']:.3g}",
        "Met": verdict(result),
        "Measured": result["detail"],
    }


def line(result: Result) -> str:
    """One result, to show as soon as it is known."""
    if "ratio" not in result and "value" not in result:
        return f"{result['name']}: {'; '.join(result['notes'])}"
    cells = _race_cells(result) if "ratio" in result else _cost_cells(result)
    return " | ".join(cells.values())


def _heading(machine: str, races: Sequence[Result]) -> str:
    if not races:
        return f"{machine}."
    by_dtype: dict[str, list[float]] = {}
    for race in races:
        rate = race["roofline"]["flops_per_second"]
        by_dtype.setdefault(race.get("dtype", "float16"), []).append(rate / 1e9)
    rates = [f"{statistics.median(x):.0f} GFLOP/s for {dtype}" for dtype, x in by_dtype.items()]
    traffic = statistics.median(race["roofline"]["bytes_per_second"] for race in races) / 1e9
    return f"{machine}. Roofline: {', '.join(rates)}, {traffic:.0f} GB/s."


def _table(rows: Iterable[dict[str, str]], hidden: Sequence[str]) -> str:
    shown = [{column: row[column] for column in row if column not in hidden} for row in rows]
    return tabulate(shown, "keys", "github", disable_numparse=True) if shown else ""


def _notes(results: Sequence[Result]) -> str:
    """Each note once, after the rows that it is about. An absent extra peer concerns many."""
    rows: dict[str, list[str]] = {}
    for result in results:
        for note in result["notes"]:
            rows.setdefault(note, []).append(result["name"])
    unraced = dict.fromkeys(note for result in results for note in result.get("unraced", ()))
    lines = [*(f"{', '.join(names)}: {note}" for note, names in rows.items()), *unraced]
    return "\n".join(f"- {line}" for line in lines)


def _section(machine: str, results: Sequence[Result], hidden: Sequence[str]) -> list[str]:
    races = [result for result in results if "ratio" in result]
    costs = [result for result in results if "value" in result]
    return [
        _heading(machine, races),
        _table(map(_race_cells, races), hidden),
        _table(map(_cost_cells, costs), hidden),
        _notes(results),
    ]


def markdown(results: Sequence[Result], hidden: Sequence[str] = ()) -> str:
    parts = []
    for machine in dict.fromkeys(result["machine"] for result in results):
        parts += _section(machine, [x for x in results if x["machine"] == machine], hidden)
    return "\n\n".join(filter(None, parts))


def update_page(page: Path, results: Sequence[Result]) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{page} has no place for the tables. Add the lines {_START} and {_END}")
    tables = markdown(results, hidden=_TARGET_COLUMNS)
    page.write_text(f"{before}{_START}\n\n{tables}\n\n{_END}{after}", encoding="utf-8")
