"""`for` and `while`. A step that is traced apart is simply left for Dynamo to run."""

import dataclasses
import operator
from typing import Any

from torch import nn
from torch._dynamo import variables

from fxcast.capture.loops import attempts, bytecode, dynamo, numbers, rolling, sequences, worth
from fxcast.capture.loops.attempts import Misfit, Remedy, Site
from fxcast.capture.loops.body import Body
from fxcast.capture.loops.bytecode import Extent
from fxcast.capture.loops.dynamo import Size, Variable, symbolic
from fxcast.capture.loops.numbers import Affine
from fxcast.capture.loops.sequences import Items, Lazy
from fxcast.reporting.unrolled import Reason, Unrolled


def _may_roll(site: Site, extent: Extent) -> bool:
    attempts.current().note_loop(site, extent)
    return Remedy.UNROLL not in attempts.plan_for(site).remedies and rolling.may_roll()


@dataclasses.dataclass
class _For(rolling.Loop):
    items: Items
    first: int

    def start(self, body: Body) -> None:
        dynamo.translator().push(self.items.at(Affine(body, self.first, 1)))


def next_item(tx: Any, iterator: Lazy) -> bool:
    """At the head of a `for` loop. False leaves that instruction, and the stack, to Dynamo."""
    site, items = Site.here(), iterator.current()
    extent = bytecode.for_loop(tx, site.position)
    if bytecode.yields(tx, extent):
        return False
    if _is_over_layers(tx, extent):
        return _unroll(iterator)
    plan = attempts.plan_for(site)
    first, last = plan.steps_before, plan.steps_after
    length = dynamo.simplified(items.length - first - last)
    if not iterator.taken and (not _may_roll(site, extent) or length < 1):
        return _unroll(iterator)
    if iterator.taken == first:
        if not rolling.roll(tx, _For(site, extent, length, items, first)):
            if first:
                raise Misfit(site, None)
            return _unroll(iterator)
        iterator.taken += 1
    if iterator.taken > first + last:
        tx.stack[-1] = dynamo.call(iter, variables.TupleVariable([]))
        return False
    tx.push(items.at(iterator.taken if iterator.taken < first else items.length - 1))
    iterator.taken += 1
    return True


def start_unrolled(tx: Any) -> None:
    """A misfit still has its note where it has made the loop before it give a plain list."""
    site = Site.here()
    attempts.current().note_loop(site, bytecode.for_loop(tx, site.position))


def _is_over_layers(tx: Any, extent: Extent) -> bool:
    """Whatever else it does with its number, it picks a module by it."""
    for owner, name in bytecode.indexed_attributes(tx, extent):
        if (variable := tx.symbolic_locals.get(owner)) is not None and not symbolic(variable):
            module = vars(variable.realize()).get("value")
            if isinstance(module, nn.Module) and name in module._modules:
                return True
    return False


def _unroll(iterator: Lazy) -> bool:
    iterator.excuse()
    return False


@dataclasses.dataclass
class _While(rolling.Loop):
    symbol: str
    gap: Size
    """The left side of the comparison less the right, before the first step."""
    is_last_apart: bool
    stride: int = 0

    @property
    def is_short(self) -> bool:
        """Until a step has shown the stride, the gap is the most steps that it can take."""
        return worth.is_short(abs(self.gap) if self.length is None else self.length)

    def end(self, body: Body) -> None:
        gap = _gap(*dynamo.translator().popn(2))
        if body.length is None and gap is not None and not symbolic(gap):
            self.stride = int(gap - self.gap)
            self.length = self._count(body) - int(self.is_last_apart)
            if self.length < (sequences.SHORTEST if dynamo.is_static(self.length) else 1):
                raise body.misfit(None)
        elif not (
            symbolic(gap, Affine)
            and (gap.body, gap.slope) == (body, self.stride)
            and gap.first == self.gap + self.stride
        ):
            raise body.misfit(Reason.SIDE_EFFECT)

    def _count(self, body: Body) -> Size:
        is_rising = self.symbol.startswith("<") or (self.symbol == "!=" and self.gap < 0)
        stride = self.stride if is_rising else -self.stride
        if stride < 1 or (self.symbol == "!=" and stride != 1):
            raise body.misfit(None)
        stop = (1 if is_rising else -1) * (self.symbol in ("<=", ">="))
        return sequences.count(self.gap, stop, self.stride)


def _gap(left: Variable, right: Variable) -> Any:
    operands = [x if symbolic(x, Affine) else dynamo.size_in(x) for x in (left, right)]
    return None if any(x is None for x in operands) else numbers.combine(operator.sub, *operands)


def branch_on_size(tx: Any) -> None:
    """A `while` loop that does so at step after step is being unrolled for one length."""
    attempt, site = attempts.current(), Site.here()
    attempt.tests_of_sizes[id(tx), site.position] += 1
    if attempt.tests_of_sizes[id(tx), site.position] == sequences.SHORTEST - 1:
        extent = bytecode.while_around(tx, site.position)
        if extent and not attempt.bodies and not attempts.has_note_on(site.code):
            attempt.note(Unrolled(site.source, Reason.TEST, ""), extent)


def compare(tx: Any, symbol: str) -> bool:
    """At a comparison, which may be a `while` loop's. False leaves it to Dynamo."""
    attempt, position = attempts.current(), tx.instruction_pointer - 1
    opening, taken = attempt.first_steps.pop((id(tx), position), (None, 0))
    extent = bytecode.while_loop(tx, opening.position if opening else position)
    if extent is None or symbol == "==":
        return False
    site = opening or Site.here()
    gap = _gap(*tx.stack[-2:])
    if gap is None or symbolic(gap) or not numbers.COMPARISONS[symbol](gap, 0):
        return False
    if dynamo.is_static(gap) and abs(gap) + 1 < sequences.SHORTEST:
        return False
    if not _may_roll(site, extent):
        return False
    if taken < (plan := attempts.plan_for(site)).steps_before:
        attempt.first_steps[id(tx), extent.test] = site, taken + 1
        return False
    operands, is_last_apart = tx.popn(2), bool(plan.steps_after)
    if not rolling.roll(tx, _While(site, extent, None, symbol, gap, is_last_apart)):
        tx.stack += operands
        return False
    tx.instruction_pointer = extent.test + 1
    tx.push(dynamo.constant(is_last_apart))
    return True
