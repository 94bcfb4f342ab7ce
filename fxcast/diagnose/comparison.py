"""The result of `compare`, and how it prints."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxcast.diagnose.backward import GradientProblem
from fxcast.diagnose.gradients import Gradients
from fxcast.policy import names
from fxcast.reporting.tables import fit_columns, fit_lines, terminal_width

_MOST_LINES = 5


class ComparedOp(NamedTuple):
    """One op. If it ran many times, the worst of each figure."""

    module: str
    op: str
    source: str
    code: str
    dtype: str
    peak: float
    """In float32, the largest magnitude in its result and in the operands that it rounds."""
    headroom: float | None
    """Half's maximum over `peak`. None for an op that does not run in half."""
    error: float | None
    """Of its result against float32's, relative. None if the run in half did not reach it."""
    error_added: float
    """`error`, less that of its worst operand."""

    @property
    def label(self) -> str:
        return f"{self.op} in {self.module or 'the model itself'}"


class Problem(NamedTuple):
    kind: str
    """One of "overflows", "diverges", "raises" and "fails in float32"."""
    op: ComparedOp
    cause: ComparedOp | None
    """For an op in float32, the half op that its worst operand comes from."""


@dataclasses.dataclass(repr=False)
class Comparison:
    """`print` it, read its fields, or take `to_dict()`."""

    dtype: torch.dtype
    error: float
    """Of the worst output, relative. Infinite after a new NaN or infinity, or a failure."""
    failure: str
    """What the run in half raised, if anything."""
    first_problem: Problem | None
    rows: list[ComparedOp]
    gradients: Gradients | None
    gradient_problem: GradientProblem | None = None
    """Where backward first goes wrong."""
    float32_failure: str = ""
    """Where an output's NaN or infinity comes from, if float32 gives one too."""
    integer_error: float | None = None
    """The share that differs in the worst integer output, if there is one."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` accepts."""
        return {name: _plain(value) for name, value in vars(self).items()}

    def _headline(self) -> str:
        start = f"End-to-end error of {_plain(self.dtype)} against float32: {self.error:.2e}"
        if self.failure:
            return f"{start}. The run raised {self.failure}"
        if math.isinf(self.error) and not self.float32_failure:
            return f"{start}. An output has a new NaN or infinity, or another shape."
        if self.integer_error:
            return f"{start}. In an integer output, {self.integer_error:.1%} of the values differ."
        return start

    def _problem(self) -> list[str]:
        first = self.first_problem
        if first and first.kind == "fails in float32":
            return [f"  {first.op.source}", f"  {first.op.code}"]
        if self.float32_failure and not first:
            return []
        if not any(row.headroom is not None for row in self.rows):
            return ["No op runs in half. fxcast.explain gives the reasons."]
        if self.first_problem is None:
            return ["No op overflows or diverges."]
        kind, op, cause = self.first_problem
        lines = [f"First problem: {op.label} {kind}."]
        if kind == "overflows" and op.headroom is not None and op.headroom <= 1:
            lines[0] += f" It reaches {op.peak:.3g}, {1 / op.headroom:.3g}x the maximum."
        elif kind == "diverges":
            lines[0] += f" Its result has an error of {op.error:.2e}."
        lines += [f"  {op.source}", f"  {op.code}"]
        if cause:
            lines += [f"It runs in float32, on what {cause.label} rounded.", f"  {cause.source}"]
        return [*lines, "fxcast.calibrate finds the ops to keep in float32."]

    def _tables(self, width: int) -> list[str]:
        half = [row for row in self.rows if row.headroom is not None]
        tightest = sorted(half, key=lambda row: -row.peak)[:_MOST_LINES]
        adding = [row for row in self.rows if row.error_added > 0]
        worst = sorted(adding, key=lambda row: -row.error_added)[:_MOST_LINES]
        by_headroom = [[*_place(x), f"{x.peak:.3g}", f"{x.headroom:.3g}x"] for x in tightest]
        by_error = [[*_place(x), x.dtype, f"{x.error_added:.1e}"] for x in worst]
        return [
            f"{title}\n{fit_columns(table, ('module', 'op', 'source', *headers), width)}"
            for title, table, headers in (
                ("Least headroom", by_headroom, ("peak", "headroom")),
                ("Most error added", by_error, ("dtype", "added")),
            )
            if table
        ]

    def _gradients(self) -> list[str]:
        if self.gradients is None:
            return []
        error, lost, scale, scaled_error, needs_scaler, worst = self.gradients
        lines = [
            f"Gradient error: {error:.2e}, most of all in {worst}. {lost:.1%} of the elements "
            f"underflow to zero. With the loss scaled by 2**{math.log2(scale):.0f} the error is "
            f"{scaled_error:.2e}."
        ]
        if self.gradient_problem:
            kind, module, op, source, code = self.gradient_problem
            lines.append(f"In backward, {op} in {module or 'the model itself'} {kind} first.")
            lines += [f"  {source}", f"  {code}"]
        if needs_scaler:
            trouble = "underflow" if math.isfinite(error) else "overflow"
            lines.append(
                f"Gradients {trouble} where the graph does not scale them. "
                "Leave scale_gradients on, or train with torch.amp.GradScaler."
            )
        return lines

    def __str__(self) -> str:
        width = terminal_width()
        parts = [
            fit_lines([self._headline()], width),
            fit_lines([self.float32_failure, *self._problem()], width),
            *self._tables(width),
            fit_lines(self._gradients(), width),
        ]
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__


def _place(row: ComparedOp) -> list[str]:
    return [row.module or "(model)", row.op, Path(row.source).name]


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(item) for name, item in value._asdict().items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return names.of_dtype(value) if isinstance(value, torch.dtype) else value
