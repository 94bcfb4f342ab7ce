"""Half against float32, op by op."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxcast.diagnose import float32
from fxcast.diagnose.comparison import ComparedOp, Comparison, Problem
from fxcast.diagnose.gradients import compare_gradients, find_problem
from fxcast.diagnose.outputs import Subject
from fxcast.diagnose.probes import Op, Probes, Reading, Readings
from fxcast.diagnose.statistics import relative
from fxcast.diagnose.tracing import as_call, policy_for, settled_for, tracing
from fxcast.policy import PolicyOrPath

# In units of the half dtype's epsilon. Ordinary rounding adds up to a few.
_NOTICEABLE_ERROR = 10


def compare(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: PolicyOrPath | None = None,
    gradients: bool = False,
) -> Comparison:
    """Run `model(*args, **kwargs)` in float32 and under a policy, and find where they part.

    Every rounding is real, on any CPU. The model, the arguments and the random generators are
    left as they were.

    Args:
        model: a module or a function.
        args, kwargs: its arguments. A single tensor, or a dict of keywords, will do for `args`.
        policy: by default, that of a compiled or enabled model, or `Policy()`.
        gradients: also compare the gradients of the first scalar output, which should be the loss.
    """
    chosen, call = policy_for(model, policy), as_call(args, kwargs)
    chosen = settled_for(model, chosen, [call])
    noticeable = _NOTICEABLE_ERROR * torch.finfo(chosen.dtype).eps
    with tracing(model) as tracer:
        subject, probes = Subject(tracer, needs_grad=gradients), Probes(chosen)
        # As sizes change, Dynamo adds a dynamic graph, and later runs take that from the start.
        for _ in range(2):
            wide, narrow = Readings(), Readings()
            expected = subject.expected(call, probes.runner(wide, half=False))
            attempt = subject.attempt(call, probes.runner(narrow, half=True), expected)
            if attempt.failure or list(wide) == list(narrow):
                break
        probes.warn_of_unmatched(tracer.model)
        tracer.warn_of_unchecked()
        failure, in_float32 = attempt.failure, float32.failure(tracer.model, call, expected, wide)
        checked = problem = None
        if gradients and not failure:
            checked = compare_gradients(tracer, call, chosen, noticeable)
            if max(checked.error, checked.underflow_share) > noticeable:
                problem = find_problem(tracer, call, chosen)
    walk = _Walk(chosen.dtype, noticeable, has_failed=bool(failure))
    for key, reading in wide.items():
        walk.visit(reading, narrow.get(key))
    rows = list(walk.rows.values())
    first = walk.first_problem()
    if in_float32 and (broken := in_float32.first) and not (first and first.kind == "overflows"):
        first = Problem("fails in float32", walk.rows[broken.op, broken.module], None)
    extras = in_float32.text if in_float32 else "", attempt.integer
    return Comparison(
        chosen.dtype, attempt.error(), failure, first, rows, checked, problem, *extras
    )


class _Walk:
    """Follows the error from op to op, in the order that they ran."""

    def __init__(self, dtype: torch.dtype, noticeable: float, has_failed: bool) -> None:
        self._maximum, self._noticeable = torch.finfo(dtype).max, noticeable
        self._has_failed = has_failed
        self._errors: dict[Op, float] = {}
        self._causes: dict[Op, ComparedOp | None] = {}
        self._problems: dict[str, Problem] = {}
        self.rows: dict[tuple[Op, str], ComparedOp] = {}

    def first_problem(self) -> Problem | None:
        """An overflow goes before a mere loss of accuracy, even an earlier one."""
        return self._problems.get("overflows") or next(iter(self._problems.values()), None)

    def visit(self, wide: Reading, narrow: Reading | None) -> None:
        op = wide.op
        error = narrow.result.error(wide.result) if narrow else None
        self._errors[op] = error or 0.0
        if op.row is None:
            return
        inherited, cause = max(
            ((self._errors.get(x, 0.0), self._causes.get(x)) for x in op.operands),
            key=lambda pair: pair[0],
            default=(0.0, None),
        )
        peak = max(wide.result.peak, wide.operand_peak)
        headroom = relative(self._maximum, peak) if op.is_half else None
        added = error - inherited if error and error > inherited else 0.0
        place = (wide.module, op.row.op, op.row.source, op.code)
        row = ComparedOp(*place, op.row.dtype, peak, headroom, error, added)
        self._causes[op] = row if op.is_half else cause
        self.rows[op, wide.module] = _worst_of(row, self.rows.get((op, wide.module), row))
        if kind := self._trouble(wide, narrow):
            self._problems.setdefault(kind, Problem(kind, row, None if op.is_half else cause))

    def _trouble(self, wide: Reading, narrow: Reading | None) -> str:
        if narrow is None:
            return "raises" if self._has_failed else ""
        if narrow.result.overflowed(wide.result):
            # In float32 a new NaN comes from lost accuracy, as in the root of a small difference.
            return "overflows" if wide.op.is_half else "diverges"
        return "diverges" if self._errors[wide.op] > self._noticeable else ""


def _worst_of(one: ComparedOp, other: ComparedOp) -> ComparedOp:
    errors = [error for error in (one.error, other.error) if error is not None]
    return max(one, other, key=lambda row: row.peak)._replace(
        error=max(errors, default=None), error_added=max(one.error_added, other.error_added)
    )
