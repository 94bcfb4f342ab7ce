"""What ran in which dtype and why, what was shared, and what was lowered."""

import collections
import html
import re
import shutil
import textwrap
from collections.abc import Iterable
from typing import Any

from tabulate import tabulate
from torch import Tensor
from torch.fx import GraphModule

from fxcast.ops import fallback
from fxcast.policy import lists
from fxcast.reporting.records import GraphRecord, Row, compiled_graphs, record_of
from fxcast.reporting.tables import fit_columns
from fxcast.runtime import cache

_HEADERS = ("module", "op", "n", "dtype", "reason", "kernel")
_MOST_LINES = 40
_GRADIENTS = {
    True: [("gradients", "scaled in the graph")],
    False: [("gradients", "not scaled; they can underflow without a loss scale")],
    None: [],
}


def _as_it_runs_now(row: Row, graph: int, detours: dict[tuple[str, str, str], str]) -> Row:
    route = detours.get((row.family, row.device, row.layer))
    return row._replace(graph=graph, kernel=f"fxcast {route}" if route else row.kernel)


def _share(rows: list[Row], selected: Iterable[Row]) -> float:
    """The part of the products' FLOPs that is in `selected`; without shapes, of their number."""
    is_counted = any(row.flops is None for row in rows)

    def weight(row: Row) -> int:
        return row.flops != 0 if is_counted else row.flops or 0

    return sum(map(weight, selected)) / (sum(map(weight, rows)) or 1)


class Report:
    """`print` it, read `rows`, or take `to_dict()`."""

    def __init__(
        self, records: Iterable[GraphRecord], weights: Iterable[Tensor] | None = ()
    ) -> None:
        """The cache's counts are those of `weights`, or with None those of the whole process."""
        records = list(records)
        self.graphs = len(records)
        detours = fallback.detours_by_layer()
        self.rows = [
            _as_it_runs_now(row, i, detours) for i, r in enumerate(records) for row in r.rows
        ]
        self.half_flops_share = _share(self.rows, (row for row in self.rows if row.planned_half))
        self.casts_inserted = sum(record.casts_inserted for record in records)
        self.casts_shared = sum(row.shared for row in self.rows)
        cached = {key: size for record in records for key, size in record.cached.items()}
        self.cached_weights, self.cached_bytes = len(cached), sum(cached.values())
        self.cache_hits, self.cache_misses, _, self.cache_bytes_held = cache.statistics(weights)
        self.lowered_ops = dict(collections.Counter(row.op for row in self.rows if row.family))
        scaled = [x.scales_gradients for x in records if x.scales_gradients is not None]
        self.gradients_scaled = all(scaled) if scaled else None
        self.notes = list(dict.fromkeys(self._notes(records)))

    def _notes(self, records: list[GraphRecord]) -> Iterable[str]:
        if kept := [row for row in self.rows if row.planned_half and row.dtype == "float32"]:
            yield (
                f"Planned in half but run in float32: {len(kept)} ops with "
                f"{_share(self.rows, kept):.1%} of the FLOPs, because this CPU has no fast half "
                "kernel for them."
            )
        for record in records:
            yield from record.notes
        for policy, last in {record.policy: record for record in records}.items():
            for rule in last.unmatched_rules:
                if all(rule in x.unmatched_rules for x in records if x.policy == policy):
                    yield f"The rule {rule} matches nothing."
        in_use = {(row.family, row.device) for row in self.rows}
        failed: dict[tuple[str, fallback.Failure], dict[str, None]] = {}
        for (calls, _), failure in fallback.failures.copy().items():
            if (calls.op, calls.device) in in_use:
                failed.setdefault((calls.device, failure), {})[calls.layer] = None
        for (device, failure), layers in failed.items():
            first, more = next(iter(layers)), len(layers) - 1
            yield (
                f"On {device}, some calls of {first}{f' and {more} more' if more else ''} fell "
                f"back to the {failure.successor} route. {failure.cause}"
            )

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` accepts."""
        return {**vars(self), "rows": [row._asdict() for row in self.rows]}

    def _summary(self) -> list[tuple[str, str]]:
        unit = "products" if any(row.flops is None for row in self.rows) else "matmul FLOPs"
        lowered = ", ".join(f"{count} {op}" for op, count in self.lowered_ops.items())
        return [
            ("graphs", str(self.graphs)),
            ("planned in half", f"{self.half_flops_share:.1%} of {unit}"),
            ("casts", f"{self.casts_inserted} inserted, {self.casts_shared} more shared"),
            ("weight cache", self._cache_summary() if self.cached_weights else "unused"),
            ("lowered", lowered or "nothing"),
            *_GRADIENTS[self.gradients_scaled],
        ]

    def _cache_summary(self) -> str:
        return (
            f"{self.cached_weights} weights, {_size(self.cached_bytes)}; {self.cache_hits} hits, "
            f"{self.cache_misses} misses, {_size(self.cache_bytes_held)} held"
        )

    def _table(self) -> tuple[list[list[Any]], list[str]]:
        """Alike rows merged, with numbered modules as `layers.*`; and the notes to go below."""
        shown = [row for row in self.rows if row.op not in lists.VIEWS]
        groups = _grouped(shown, lambda module: module)
        if len(groups) > _MOST_LINES:
            groups = _grouped(shown, lambda module: re.sub(r"\b\d+\b", "*", module))
        if len(groups) <= _MOST_LINES:
            return groups, self.notes
        by_interest = sorted(groups, key=lambda group: -_interest(group))[:_MOST_LINES]
        hidden = f"{len(groups) - _MOST_LINES} more lines are left out; `rows` has every node."
        return [group for group in groups if group in by_interest], [*self.notes, hidden]

    def __str__(self) -> str:
        if not self.graphs:
            return "fxcast has compiled no graph yet. Call the compiled model first."
        width = max(shutil.get_terminal_size().columns, 80)
        table, notes = self._table()
        summary = tabulate(
            self._summary(), tablefmt="plain", disable_numparse=True, maxcolwidths=[20, width - 20]
        )
        parts = [
            summary,
            fit_columns(table, _HEADERS, width),
            "\n".join(textwrap.fill(n, width) for n in notes),
        ]
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table, notes = self._table()
        return "".join(
            [
                tabulate(self._summary(), tablefmt="html", disable_numparse=True),
                tabulate(table, _HEADERS, tablefmt="html", disable_numparse=True) if table else "",
                *(f"<p>{html.escape(note)}</p>" for note in notes),
            ]
        )


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _grouped(rows: list[Row], label: Any) -> list[list[Any]]:
    by_module: dict[str, collections.Counter[tuple[str, ...]]] = {}
    for row in rows:
        reason = f"{row.reason}; shares a cast" if row.shared else row.reason
        counts = by_module.setdefault(label(row.module) or "(model)", collections.Counter())
        counts[row.op, row.dtype, reason, row.kernel] += 1
    return [
        [module, op, count, *rest]
        for module, counts in by_module.items()
        for (op, *rest), count in counts.items()
    ]


def _interest(group: list[Any]) -> int:
    _, op, _, dtype, reason, _ = group
    is_rule = reason.startswith(("pinned", "policy", "amp", "float module", "half module"))
    is_product = op in lists.PRODUCTS
    return 4 * (is_product and dtype == "float32") + 2 * is_product + is_rule + (op in lists.LISTED)


def report(gm: GraphModule | None = None) -> Report:
    """The report of a module from `transform`; with no argument, of every graph compiled so far.

    `torch.compiler.reset()` forgets the compiled graphs.
    """
    if gm is None:
        return Report(compiled_graphs, weights=None)
    record = record_of(gm) if isinstance(gm, GraphModule) else None
    if record is None:
        raise ValueError(
            f"this {type(gm).__name__} did not come from fxcast.transform. For a model under "
            "torch.compile, call it and then use fxcast.report() with no argument"
        )
    return Report([record], gm.parameters())
