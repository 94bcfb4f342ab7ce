"""Trace a loop's step until one trace holds for all of them, and put the loop in the graph."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from torch._dynamo import exc

from fxcast.analysis.nodes import tensors_in, value
from fxcast.capture.loops import attempts, bytecode, dynamo, worth
from fxcast.capture.loops.attempts import Misfit, Remedy, Site
from fxcast.capture.loops.body import Body, Unsettled
from fxcast.capture.loops.bytecode import Extent
from fxcast.capture.loops.carried import Carried
from fxcast.capture.loops.dynamo import Size
from fxcast.capture.loops.snapshot import Changes, Slot, Snapshot
from fxcast.reporting.unrolled import Reason
from fxcast.torch_internals import dispatcher

_MOST_TRACES = 6


@dataclasses.dataclass
class Loop:
    site: Site
    extent: Extent
    length: Size | None

    @property
    def is_short(self) -> bool:
        return worth.is_short(self.length)

    def start(self, body: Body) -> None:
        """Put on the stack what the step expects there."""

    def end(self, body: Body) -> None:
        """Take off the stack what the step has left there."""


def may_roll() -> bool:
    """The passes reach the bodies of checkpoints, and a `vmap` would meet the loop's op."""
    bodies = [body.tracer for body in attempts.current().bodies]
    return not dispatcher.in_function_transform() and all(
        tracer in bodies or "checkpoint" in str(tracer.source_target)
        for tracer in dynamo.output().tracers[1:]
    )


def roll(tx: Any, loop: Loop) -> bool:
    """False if it is no loop over time. Then the frame is as it was."""
    plan = attempts.plan_for(loop.site)
    try:
        return _roll(tx, loop)
    except Exception as error:
        raise Misfit(loop.site, Reason.UNTRACEABLE, detail=_describe(error)) from error
    finally:
        plan.is_short = loop.is_short


def _describe(error: Exception) -> str:
    if isinstance(error, exc.ObservedException):
        return "it raises"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _roll(tx: Any, loop: Loop) -> bool:
    extent, known = loop.extent, Changes({}, {})
    frame, stack, blocks = dict(vars(tx)), list(tx.stack), list(tx.block_stack)

    def rewind() -> None:
        vars(tx).update(frame)
        tx.stack[:], tx.block_stack[:] = stack, blocks
        tx.starts_line(loop.site.line)

    is_last_apart = attempts.plan_for(loop.site).steps_after
    is_read = _reading(tx, extent.body.start, extent.test)
    is_kept = _reading(tx, extent.body.start if is_last_apart else extent.exit)
    start, fed_back = Snapshot(loop.site), set[Hashable]()
    for _ in range(_MOST_TRACES):
        body = Body(loop.site, loop.length, fed_back)
        try:
            with body.traced():
                carried = Carried(body, start, known, is_read)
                _trace_step(tx, loop, body)
                changes = carried.entry.changes()
                _check_worthwhile(loop, body, changes, is_settled=False)
                if body.length is None or body.made_a_constant_differentiable():
                    raise Unsettled
                carried.leave(changes, is_kept)
                _check_worthwhile(loop, body, changes, is_settled=True)
        except Unsettled:
            known = Changes(known.slots | changes.slots, changes.lists)
            start.restore()
            rewind()
        except Misfit as misfit:
            # A model has many loops over layers, and to start again for each would be slow.
            is_here = misfit.site == loop.site and misfit.frame is tx
            if misfit.reason or not is_here or len(tx.block_stack) > len(blocks):
                raise
            body.check_inputs()
            carried.entry.changes()  # It raises for what cannot be taken back.
            start.restore()
            rewind()
            return False
        else:
            rewind()
            carried.finish()
            return True
    raise Misfit(loop.site, Reason.STATE, Remedy.FIRST_APART)


def _reading(tx: Any, start: int, stop: int | None = None) -> Callable[[Slot], bool]:
    return lambda slot: slot.owner is not None or bytecode.is_read(tx, slot.key, start, stop)


def _trace_step(tx: Any, loop: Loop, body: Body) -> None:
    # Without a place to resume from, a graph break reaches us as the error that it is.
    tx.current_speculation, tx.instruction_pointer = None, loop.extent.body.start
    loop.start(body)
    while (position := tx.instruction_pointer) != loop.extent.test:
        leaves = tx.instructions[position].opname in bytecode.LEAVES_FRAME
        if leaves or position not in loop.extent.body or not tx.step():
            raise body.misfit(Reason.EXIT)
    loop.end(body)
    body.check_inputs()


def _check_worthwhile(loop: Loop, body: Body, changes: Changes, is_settled: bool) -> None:
    calls = [node for node in body.tracer.graph.nodes if node.op.startswith("call")]
    computes = any(tensor is not None for node in calls for tensor in tensors_in(value(node)))
    # A first step may do no more than to give the state a value.
    left = (x for x in changes.slots.values() if x is not None and not is_settled)
    if not (computes or body.rows or any(map(dynamo.is_tensor, left))):
        raise body.misfit(None)
    has_sequence = bool(body.rows or changes.lists) or body.length is None
    has_state = bool(body.states) or body.writes_constants() or not is_settled
    if not worth.is_over_time(loop.is_short, has_state, has_sequence, len(calls)):
        raise body.misfit(None)
