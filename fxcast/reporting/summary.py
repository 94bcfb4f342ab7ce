"""What ran in which dtype and why, what was shared, and what was lowered."""

import collections
import html
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tabulate import tabulate
from torch import Tensor
from torch.fx import GraphModule

from fxcast.ops import fallback
from fxcast.reporting import lines
from fxcast.reporting.lines import Line
from fxcast.reporting.records import (
    GiveUp,
    GraphRecord,
    Row,
    compiled_graphs,
    give_ups,
    record_of,
    uncompiled_products,
    unmatched_in_all,
)
from fxcast.reporting.tables import fit_columns, fit_lines, terminal_width
from fxcast.runtime import cache

_NO_GRAPH = (
    "fxcast has compiled no graph yet. Call the compiled model first. If you have, the usual "
    "causes are: a method other than forward was called, such as generate; the original model was "
    "called, and not what torch.compile returned; model.compile() was used on a torch.nn class; or "
    "Dynamo gave up, or is off (TORCHDYNAMO_DISABLE, torch.compiler.disable). "
    "fxcast.enable(model) covers each of these, but not a deepcopy or a pickle of the model, which "
    "some libraries make: enable that. For a module from transform, call report(module)."
)
_SHARED = (
    " But a function that is given a layer runs others of its shape in the same graph, and so in "
    "half. fxcast.explain tells them apart."
)
_MOST_UNFOLDED = 6
_GRADIENTS = {
    True: [("gradients", "scaled in the graph")],
    False: [("gradients", "not scaled; they can underflow without a loss scale")],
    None: [],
}


def _may_make(row: Row, calls: fallback.Calls) -> bool:
    is_other_loop = bool(row.steps) and calls.details not in row.steps
    return (row.family, row.device) == (calls.op, calls.device) and not is_other_loop


def _as_it_runs_now(row: Row, graph: int, detours: dict[fallback.Calls, str]) -> Row:
    own = (x for x in detours if x.layer == row.layer and _may_make(row, x))
    routes = " or ".join(dict.fromkeys(detours[calls] for calls in own))
    return row._replace(graph=graph, kernel=f"fxcast {routes}" if routes else row.kernel)


def _share(rows: list[Row], selected: Iterable[Row], runs: Sequence[float] = ()) -> float:
    """The part of the products' FLOPs that is in `selected`; without shapes, of their number."""
    is_counted = any(row.flops is None for row in rows)

    def weight(row: Row) -> float:
        once = row.flops != 0 if is_counted else row.flops or 0
        return once * runs[row.graph] if runs else once

    return sum(map(weight, selected)) / (sum(map(weight, rows)) or 1)


def _once_each(rows: list[Row], records: list[GraphRecord]) -> list[Row]:
    """Without the rows by which one graph repeats another, as a recompiled one does."""
    seen: set[object] = set()
    counts = collections.Counter[object]()
    kept = []
    for row in rows:
        node = (records[row.graph].model, row.module, row.source, row.op, row.dtype, row.reason)
        counts[row.graph, node] += 1
        if (occurrence := (node, counts[row.graph, node])) not in seen:
            seen.add(occurrence)
            kept.append(row)
    return kept


class Report:
    """`print` it, read `rows`, or take `to_dict()`."""

    def __init__(
        self,
        records: Iterable[GraphRecord],
        weights: Iterable[Tensor] | None = (),
        give_ups: Collection[GiveUp] = (),
        runs: Sequence[float] = (),
    ) -> None:
        """The cache's counts are those of `weights`, or with None those of the whole process.

        `runs` says how often each record ran, where one call of the model was watched.
        """
        records = list(records)
        self.graphs = sum(record.is_graph for record in records)
        detours = fallback.detours.copy()
        self.rows = [
            _as_it_runs_now(row, i, detours) for i, r in enumerate(records) for row in r.rows
        ]
        self.half_flops_share = _share(self.rows, (x for x in self.rows if x.planned_half), runs)
        self._has_run, self._distinct = bool(runs), _once_each(self.rows, records)
        self._models = list(dict.fromkeys(record.model for record in records if record.model))
        self.casts_inserted = sum(record.casts_inserted for record in records)
        self.casts_shared = sum(row.shared for row in self.rows)
        cached = {key: size for record in records for key, size in record.cached.items()}
        self.cached_weights, self.cached_bytes = len(cached), sum(cached.values())
        self.cache_hits, self.cache_misses, _, self.cache_bytes_held = cache.statistics(weights)
        self.lowered_ops = dict(collections.Counter(x.op for x in self._distinct if x.family))
        scaled = [x.scales_gradients for x in records if x.scales_gradients is not None]
        self.gradients_scaled = all(scaled) if scaled else None
        self._faster = {x.faster_dtype: None for x in records if x.faster_dtype}
        self.notes = list(dict.fromkeys([*self._gaps(give_ups), *self._notes(records)]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks these."""
        self.gradients_scaled, self._has_run, self._distinct = None, False, state["rows"]
        self._models, self._faster = [], {}
        vars(self).update(state)

    def _gaps(self, give_ups: Collection[GiveUp]) -> Iterable[str]:
        if not self.graphs and not self.rows:
            yield _NO_GRAPH
        for model in (model for model in self._models if model.in_no_graph):
            names = model.in_no_graph
            shown = names if len(names) <= _MOST_UNFOLDED else map(lines.folded, names)
            yield (
                f"These layers are in no graph, so they stay float32 if they run: "
                f"{lines.listed(name or '(model)' for name in shown)}. "
                "fxcast.enable(model) covers code that is not compiled."
            ) + (_SHARED if model.shares_graphs else "")
        yield from (str(give_up) for give_up in give_ups if not give_up.is_covered)
        covered = [give_up for give_up in give_ups if give_up.is_covered]
        for reason in dict.fromkeys(give_up.reason for give_up in covered):
            places = (f"{x.function} ({x.source})" for x in covered if x.reason == reason)
            yield (
                f"Dynamo gave up on {lines.listed(places)}: {reason}. "
                "The products there are planned one by one."
            )

    def _notes(self, records: list[GraphRecord]) -> Iterable[str]:
        if kept := [row for row in self.rows if row.planned_half and row.dtype == "float32"]:
            yield (
                f"Planned in half but run in float32: {len(kept)} ops with "
                f"{_share(self.rows, kept):.1%} of the FLOPs, because this CPU has no fast half "
                "kernel for them."
            )
        for record in records:
            yield from record.notes
        for policy in dict.fromkeys(record.policy for record in records):
            for rule in unmatched_in_all([x for x in records if x.policy == policy]):
                yield f"The rule {rule} matches nothing."
        failed: dict[tuple[str, fallback.Failure], dict[str, None]] = {}
        for (calls, _), failure in fallback.failures.copy().items():
            if any(_may_make(row, calls) for row in self.rows):
                failed.setdefault((calls.device, failure), {})[calls.layer] = None
        for (device, failure), layers in failed.items():
            first, more = next(iter(layers)), len(layers) - 1
            yield (
                f"On {device}, some calls of {first}{f' and {more} more' if more else ''} fell "
                f"back to the {failure.successor} route. {failure.cause}"
            )

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` accepts."""
        public = {name: field for name, field in vars(self).items() if name[0] != "_"}
        return {**public, "rows": [row._asdict() for row in self.rows]}

    def _summary(self) -> list[tuple[str, str]]:
        unit = "products" if any(row.flops is None for row in self.rows) else "matmul FLOPs"
        lowered = ", ".join(f"{count} {op}" for op, count in self.lowered_ops.items())
        missed = sum(len(model.in_no_graph) for model in self._models)
        layers = f"{missed} of {sum(model.layers for model in self._models)} layers"
        scope = " in graphs" if missed else ""
        return [
            ("graphs", str(self.graphs)),
            *[("in no graph", layers)] * bool(missed),
            (
                "run in half" if self._has_run else "planned in half",
                f"{self.half_flops_share:.1%} of {unit}{scope}",
            ),
            ("casts", f"{self.casts_inserted} inserted, {self.casts_shared} more shared"),
            ("weight cache", self._cache_summary() if self.cached_weights else "unused"),
            ("lowered", lowered or "nothing"),
            *_GRADIENTS[self.gradients_scaled],
            *(("faster here", f'{name}, which dtype="auto" would choose') for name in self._faster),
        ]

    def _cache_summary(self) -> str:
        return (
            f"{self.cached_weights} weights, {_size(self.cached_bytes)}; {self.cache_hits} hits, "
            f"{self.cache_misses} misses, {_size(self.cache_bytes_held)} held"
        )

    def _table(self) -> tuple[list[Line], list[str]]:
        table, left_out = lines.table_of(self._distinct)
        return table, [*self.notes, *left_out]

    def __str__(self) -> str:
        width = terminal_width()
        table, notes = self._table()
        text = fit_lines(notes, width)
        if not self.graphs and not self.rows:
            return text
        summary = tabulate(
            self._summary(), tablefmt="plain", disable_numparse=True, maxcolwidths=[20, width - 20]
        )
        parts = [
            summary,
            fit_columns(table, Line._fields, width),
            text,
        ]
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table, notes = self._table()
        return "".join(
            [
                tabulate(self._summary(), tablefmt="html", disable_numparse=True),
                tabulate(table, Line._fields, tablefmt="html", disable_numparse=True)
                if table
                else "",
                *(f"<p>{html.escape(note)}</p>" for note in notes),
            ]
        )


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def report(gm: GraphModule | None = None) -> Report:
    """The report of a module from `transform`; with no argument, of every graph compiled so far.

    `torch.compiler.reset()` forgets the compiled graphs.
    """
    if gm is None:
        return Report([*compiled_graphs, *uncompiled_products.copy().values()], None, [*give_ups])
    record = record_of(gm) if isinstance(gm, GraphModule) else None
    if record is None:
        raise ValueError(
            f"this {type(gm).__name__} did not come from fxcast.transform. For a model under "
            "torch.compile, call it and then use fxcast.report() with no argument"
        )
    return Report([record], gm.parameters())
