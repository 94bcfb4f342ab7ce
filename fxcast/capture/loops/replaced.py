"""The lists and dicts of a state that each step replaces with new ones.

A step may write to the one that it was handed, as in `state["v"] = v; return state.copy()`. A scan
leaves those writes out, so it is eager code's equal only if nothing else reaches that container.
"""

from collections.abc import Iterable

from fxcast.capture.loops import attempts, snapshot
from fxcast.capture.loops.attempts import Remedy
from fxcast.capture.loops.body import Body
from fxcast.capture.loops.dynamo import Variable
from fxcast.capture.loops.snapshot import Slot
from fxcast.reporting.unrolled import Reason


class Replaced:
    def __init__(self, body: Body) -> None:
        self._body = body
        self.firsts: dict[Variable, Variable] = {}
        """By what stands for it, the container that the first step is handed."""
        self.nexts: dict[Variable, Variable] = {}
        """Likewise, the one that a step hands on."""

    def holds(self, slot: Slot) -> bool:
        return not slot.is_attribute and slot.owner in {*self.firsts, *self.firsts.values()}

    def check_writes(self, slots: Iterable[Slot]) -> None:
        """At the end of a step that has changed these."""
        owners = {slot.owner for slot in slots}
        for stand_in, first in self.firsts.items():
            if (stand_in in owners or first in owners) and not self._is_private(stand_in):
                # After a first step apart, the container is one that a step has made.
                raise self._body.misfit(Reason.SHARED_STATE, Remedy.FIRST_APART)

    def _is_private(self, stand_in: Variable) -> bool:
        first = self.firsts[stand_in]
        for containers in (self.firsts, self.nexts):
            own = containers[stand_in]
            is_plain = own.source is None and type(own) is type(stand_in)
            if not is_plain or sum(other is own for other in containers.values()) > 1:
                return False
        # An enclosing loop has to see the write, since it alone knows the other names.
        is_outer_state = any(body.has_stand_in(first) for body in attempts.current().bodies)
        return not is_outer_state and not snapshot.may_be_reached(first)
