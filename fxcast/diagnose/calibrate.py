"""Pin to float32 the ops that half precision breaks on the user's own data."""

import collections
import copy
import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcast.diagnose import float32
from fxcast.diagnose.outputs import Subject, plain_runner
from fxcast.diagnose.probes import Probes, Reading, Readings
from fxcast.diagnose.search import Group, Search
from fxcast.diagnose.snapshot import keeping_random_state
from fxcast.diagnose.tracing import Call, Runner, as_call, policy_for, settled_for, tracing
from fxcast.errors import printable, warn
from fxcast.policy import Pin, Policy, PolicyOrPath, lists, names
from fxcast.torch_internals import fx_graphs

_FOLLOWERS = lists.FOLLOW | lists.PROMOTE
# Any rounding swaps a few near ties in a ranking.
_INTEGER_WEIGHT = 0.1


def calibrate(
    model: Callable[..., Any],
    batches: Iterable[Any],
    *,
    policy: PolicyOrPath | None = None,
    headroom: float = 2.0,
    tolerance: float = 1e-2,
) -> Policy:
    """`policy`, with pins under which `model` is accurate on every batch.

    The model, the batches and the random generators are left as they were.

    Args:
        model: a module or a function, as it will be given to `torch.compile`, or already enabled.
        batches: a few inputs, from any finite iterable. A batch is a tensor, a tuple of positional
            arguments or a dict of keywords.
        policy: where to start. By default, that of a compiled or enabled model, or `Policy()`.
        headroom: pin each op whose values, times this, would pass the half dtype's maximum.
        tolerance: then pin more, until no output's relative error is above this.

    Raises:
        ValueError: if there are no batches, or half precision cannot reach `tolerance`.
    """
    from tqdm.auto import tqdm

    start = policy_for(model, policy)
    if not (isinstance(headroom, numbers.Real) and 1 <= headroom < math.inf):
        raise ValueError(f"headroom must be a factor of 1 or more, got {headroom!r}")
    if not (isinstance(tolerance, numbers.Real) and tolerance > 0):
        raise ValueError(f"a tolerance of {tolerance!r} is out of reach: give a number above 0")
    calls = _calls(batches)
    start = settled_for(model, start, calls)
    with tracing(model) as tracer, tqdm(desc="calibrating", unit=" runs") as progress:
        calibration = _Calibration(Subject(tracer), calls, start, progress)
        calibration.fit_range(headroom)
        tracer.warn_of_unchecked()
        calibration.reach(tolerance)
    return calibration.policy


def _calls(batches: Iterable[Any]) -> list[Call]:
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError(
            f"batches must be an iterable of batches, got one {type(batches).__name__}. "
            "For a single batch, pass [batch]"
        )
    # Starting a DataLoader draws a seed.
    with keeping_random_state():
        calls = [_with_own_memory(as_call(batch)) for batch in batches]
    if not calls:
        raise ValueError("calibrate got no batches. Give at least one; an iterator may be used up")
    return calls


def _with_own_memory(call: Call) -> Call:
    """A loader may fill the same buffer with each batch."""
    copies: dict[int, Any] = {}

    def own(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if type(value) is Tensor:
            copies[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
        elif dataclasses.is_dataclass(value) and not callable(value):
            twin = copies[id(value)] = copy.copy(value)
            for name in (x.name for x in dataclasses.fields(value) if hasattr(value, x.name)):
                object.__setattr__(twin, name, fx_graphs.map_leaves(own, getattr(value, name)))
        return copies.get(id(value), value)

    return fx_graphs.map_leaves(own, call)


class _Site(NamedTuple):
    """The calls that one pin covers."""

    modules: frozenset[str]
    op: str
    code: str


@dataclasses.dataclass
class _Usage:
    """What the half ops of a site did in float32, over all batches."""

    module: str
    result_peak: float = 0.0
    operand_peak: float = 0.0
    flops: int = 0

    @property
    def peak(self) -> float:
        return max(self.result_peak, self.operand_peak)

    def add(self, reading: Reading, flops: int) -> None:
        if max(reading.result.peak, reading.operand_peak) > self.peak:
            self.module = reading.module
        self.result_peak = max(self.result_peak, reading.result.peak)
        self.operand_peak = max(self.operand_peak, reading.operand_peak)
        self.flops += flops


class _Calibration:
    def __init__(self, subject: Subject, calls: list[Call], policy: Policy, progress: Any) -> None:
        self.policy = policy
        self._subject, self._calls, self._progress = subject, calls, progress
        self._dtype = names.of_dtype(policy.dtype)
        self._float32 = plain_runner(policy, half=False)
        self._expected: dict[int, list[Tensor]] = {}
        self._lines: dict[tuple[frozenset[str], str], set[str]] = collections.defaultdict(set)
        self._sites: dict[_Site, _Usage] = {}
        self._had_sites = False

    def _measure_sites(self) -> None:
        probes, self._sites = Probes(self.policy), {}
        for batch, call in enumerate(self._calls):
            readings: Readings = {}
            expected = self._subject.expected(call, probes.runner(readings, half=False))
            if failure := float32.failure(self._subject.tracer.model, call, expected, readings):
                if not any(x.isfinite().any() for x in expected if x.is_floating_point()):
                    raise ValueError(f"No pin can mend batch {batch}. {printable(failure.text)}")
                warn(f"On batch {batch}, only the finite outputs are checked. {failure.text}")
            self._expected = {batch: expected}
            self._progress.update()
            for reading in readings.values():
                op, row = reading.op, reading.op.row
                if row and op.is_half and (row.op in names.known() or "::" in row.op):
                    site = _Site(frozenset(op.modules), op.pinned_as, op.code)
                    self._lines[site[:2]].add(site.code)
                    self._sites.setdefault(site, _Usage(reading.module))
                    self._sites[site].add(reading, row.flops or 0)
                    self._had_sites |= self._sites[site].peak > 0
        probes.warn_of_unmatched(self._subject.tracer.model)

    def _with_pins(self, reasons: Mapping[_Site, str]) -> Policy:
        """A pin names its line only where it must, so that it outlives edits to the model."""
        pins = [
            Pin(self._sites[site].module, site.op, self._line(site), reason)
            for site, reason in reasons.items()
        ]
        return dataclasses.replace(self.policy, pins=(*self.policy.pins, *pins))

    def _line(self, site: _Site) -> str:
        # Only its line finds an op of the model itself, once that is inside a wrapper.
        if len(self._lines[site[:2]]) > 1 or "" in site.modules:
            return site.code
        inside = tuple(f"{module}." for module in site.modules)
        others = (name for modules, op in self._lines if op == site.op for name in modules)
        return site.code if any(name.startswith(inside) for name in others) else ""

    def fit_range(self, headroom: float) -> None:
        """Products first: most follow ops that are too large leave half with their producer."""
        maximum, pinned = torch.finfo(self.policy.dtype).max, set[_Site]()
        while True:
            self._measure_sites()
            large = {s: x for s, x in self._sites.items() if x.peak * headroom > maximum}
            large = {site: usage for site, usage in large.items() if site not in pinned}
            if not large:
                return
            chosen = (
                [site for site in large if site.op not in _FOLLOWERS]
                or [site for site, x in large.items() if x.operand_peak * headroom <= maximum]
                or list(large)
            )
            self.policy = self._with_pins({s: self._range_reason(large[s]) for s in chosen})
            pinned.update(chosen)

    def _range_reason(self, usage: _Usage) -> str:
        what = "result" if usage.result_peak >= usage.operand_peak else "operand"
        ratio = usage.peak / torch.finfo(self.policy.dtype).max
        return f"{what} reaches {usage.peak:.3g}, {ratio:.2g}x {self._dtype}'s maximum"

    def _error(self, runner: Runner, batch: int) -> tuple[float, str]:
        call = self._calls[batch]
        if batch not in self._expected:
            self._expected = {batch: self._subject.expected(call, self._float32)}
        attempt = self._subject.attempt(call, runner, self._expected[batch])
        error, failure = attempt.error(integer_weight=_INTEGER_WEIGHT), attempt.failure
        pins = len(tuple(self.policy.pins))
        self._progress.set_postfix(pins=pins, error=f"{error:.1e}", refresh=False)
        self._progress.update()
        return error, failure

    def reach(self, tolerance: float) -> None:
        """Search on the worst batch, until none is left above the tolerance."""
        costs, first_error = self._costs(), None
        while True:
            runner = plain_runner(self.policy, is_strict=True)
            results = [self._error(runner, batch) for batch in range(len(self._calls))]
            error, failure = max(results)
            first_error = error if first_error is None else first_error
            if error <= tolerance:
                break
            if not costs:
                found = f"the run raises {failure}" if failure else f"the error is {error:.2g}"
                raise ValueError(
                    f"a tolerance of {tolerance:g} is out of reach: with every product in float32, "
                    f"{found}. Raise the tolerance, remove rules that force other ops into half, "
                    "and check that two runs of the model give the same result"
                )
            groups = self._search(costs, results.index((error, failure)), error, tolerance)
            self.policy = self._with_pins({s: self._error_reason(x) for s, x in groups.items()})
            costs = {site: cost for site, cost in costs.items() if site not in groups}
        if not self._had_sites:
            warn(
                "calibrate saw no op run in half on any finite value, so it has checked nothing. "
                "Give it real batches and the untransformed model, outside autocast."
            )
        elif not costs:
            self._reject_float32(tolerance, first_error)

    def _search(
        self, costs: dict[_Site, float], batch: int, error: float, tolerance: float
    ) -> dict[_Site, Group]:
        def error_with(sites: list[_Site]) -> float:
            policy = self._with_pins(dict.fromkeys(sites, ""))
            return self._error(plain_runner(policy, is_strict=True), batch)[0]

        return Search(costs, error_with, tolerance).run(error)

    def _costs(self) -> dict[_Site, float]:
        """Each pin costs its FLOPs and a line. Repeated layers, which fail alike, sit together."""
        sites = {s: x for s, x in self._sites.items() if s.op not in _FOLLOWERS}
        flops = sum(usage.flops for usage in sites.values()) or 1
        ordered = sorted(sites, key=lambda s: (re.sub(r"\d+", "", sites[s].module), s.op, s.code))
        return {site: sites[site].flops / flops + 1 / len(sites) for site in ordered}

    def _error_reason(self, group: Group) -> str:
        count = len(group.members)
        ops = "this op alone" if count == 1 else f"its group of {count} ops"
        found = f"an error of {group.error:.2g}" if group.error < math.inf else "no usable result"
        return f"{ops} in {self._dtype} gives {found}"

    def _reject_float32(self, tolerance: float, first_error: float) -> None:
        """Pinning everything meets any tolerance. That is no success if it was too tight."""
        rounding = torch.finfo(self.policy.dtype).eps / 2
        if tolerance < rounding and first_error > tolerance:
            raise ValueError(
                f"a tolerance of {tolerance:g} is out of reach for {self._dtype}, in which one "
                f"rounding errs by up to {rounding:.1e}: no op can stay in half. Before the search "
                f"the error was {first_error:.2g}. Raise the tolerance, or run in float32"
            )
        warn(f"calibrate had to pin every product, so none runs in {self._dtype}.")
