"""The plots of the docs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import Result

_FASTER, _SLOWER, _INK = "#2a78b5", "#d9822b", "#333333"


def draw(path: Path, results: Sequence[Result]) -> None:
    """A bar for each row: how many times as fast as its fastest peer fxcast is."""
    from matplotlib.figure import Figure

    races = [result for result in results if result.get("peer")]
    if not races:
        raise ValueError("there is nothing to chart: no row was timed against a peer")
    places, ratios = range(len(races)), [race["ratio"] for race in races]
    figure = Figure(figsize=(8, 1.3 + 0.22 * len(races)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(places, ratios, color=[_FASTER if x >= 1 else _SLOWER for x in ratios])
    labels = [f"{race['ratio']:.2f}x {race['peer']}" for race in races]
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, labels, padding=3, fontsize=8, color=_INK, bbox=backing)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_yticks(places, [race["name"] for race in races], fontsize=8)
    axes.set(xlim=(0, 1.3 * max(*ratios, 1)), ylim=(len(races) - 0.4, -0.6))
    axes.set_xlabel("The fastest peer's time over fxcast's. Above 1, fxcast is faster.")
    axes.set_title("\n".join(dict.fromkeys(race["machine"] for race in races)), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def draw_gradient_errors(
    path: Path, sizes: Sequence[float], curves: Mapping[str, Sequence[float]]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, errors), color in zip(curves.items(), (_INK, _SLOWER, _FASTER), strict=True):
        axes.loglog(sizes, errors, color=color, label=name, marker=".")
        last = max(index for index, error in enumerate(errors) if math.isfinite(error))
        if last + 1 < len(sizes):
            place = sizes[last], errors[last]
            axes.annotate("then overflow", place, (0, 8), textcoords="offset points", color=color)
    axes.set(xlabel="The loss, times its usual size", ylabel="Median error of weight gradients")
    axes.legend(frameon=False, loc="upper right")
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "fxcast", "svg.fonttype": "none"}):
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
