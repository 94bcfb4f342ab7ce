"""Results as JSON: one record a row, each naming its machine, so that runs can be merged."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.rows import ROWS

Result = dict[str, Any]

_VERSION = 1


def merge(results: Iterable[Result]) -> list[Result]:
    """The last result of each row on each machine, in the order of the rows."""
    latest = {(result["machine"], result["name"]): result for result in results}
    rows = [(device, row.name) for device in ROWS for row in ROWS[device]]
    order = {row: index for index, row in enumerate(rows)}
    return sorted(latest.values(), key=lambda x: order.get((x["device"], x["name"]), len(order)))


def load(path: Path) -> list[Result]:
    try:
        content = json.loads(path.read_text())
    except json.JSONDecodeError:
        content = None
    if not isinstance(content, dict) or content.get("version") != _VERSION:
        raise ValueError(f"{path} holds no results of version {_VERSION}. Write some with --json")
    return content["results"]


def save(path: Path, results: Iterable[Result]) -> None:
    """Add `results` to those that the file already holds."""
    merged = merge([*(load(path) if path.exists() else ()), *results])
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps({"version": _VERSION, "results": merged}, indent=1) + "\n")
    draft.replace(path)


def verdict(result: Result) -> str:
    """The highest target met. Blank with no target, or if the row did not run as specified."""
    if result["notes"]:
        return ""
    if "limit" in result:
        return "met" if result["value"] <= result["limit"] else "missed"
    if result["must"] is None:
        return ""
    if result["aim"] and result["ratio"] >= result["aim"]:
        return "aim"
    return "must" if result["ratio"] >= result["must"] else "missed"
