"""What a misfit teaches the next attempt to trace a frame, and what one attempt keeps track of."""

import collections
import dataclasses
import enum
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor
from torch._dynamo.exc import RestartAnalysis
from torch.fx import Node

from fxcast.analysis import effects, nodes
from fxcast.capture.loops import bytecode, dynamo, worth
from fxcast.capture.loops.dynamo import Variable
from fxcast.errors import is_library_file, printable
from fxcast.reporting import unrolled
from fxcast.reporting.unrolled import Reason, Unrolled
from fxcast.torch_internals import memory

# Dynamo gives up on a frame after a hundred, and needs some for its own graph breaks.
_MOST_RESTARTS = 30


class Site(NamedTuple):
    """The instruction at which a loop or a sequence starts."""

    code: CodeType
    position: int
    line: int

    @staticmethod
    def here() -> "Site":
        tx = dynamo.translator()
        return Site(tx.f_code, tx.indexof[tx.current_instruction], tx.lineno)

    @property
    def source(self) -> str:
        return printable(f"{self.code.co_filename}:{self.line}")


class Remedy(enum.Enum):
    FIRST_APART = enum.auto()
    SECOND_APART = enum.auto()
    LAST_APART = enum.auto()
    UNROLL = enum.auto()


class Misfit(BaseException):
    """No `Exception`, so that nothing in Dynamo can take it for the traced program's own."""

    def __init__(
        self, site: Site, reason: Reason | None, remedy: Remedy = Remedy.UNROLL, detail: str = ""
    ) -> None:
        """Without a reason, this is no loop over time, and the report has nothing to say."""
        self.site, self.reason, self.remedy = site, reason, remedy
        self.frame = dynamo.translator()
        self.detail = printable(detail or _users_line(site))


def _users_line(site: Site) -> str:
    tx = dynamo.translator()
    while tx.parent and is_library_file(tx.f_code.co_filename):
        tx = tx.parent
    if (file := tx.f_code.co_filename) != site.code.co_filename:
        return "" if is_library_file(file) else f"{file}:{tx.lineno}"
    return "" if tx.lineno == site.line else f"line {tx.lineno}"


@dataclasses.dataclass
class Plan:
    remedies: set[Remedy] = dataclasses.field(default_factory=set)
    note: Unrolled | None = None
    is_short: bool = False

    @property
    def steps_before(self) -> int:
        """Those that are traced apart, before the scan."""
        return len(self.remedies & {Remedy.FIRST_APART, Remedy.SECOND_APART})

    @property
    def steps_after(self) -> int:
        return int(Remedy.LAST_APART in self.remedies)


@dataclasses.dataclass
class _Lessons:
    plans: dict[Site, Plan] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Plan)
    )
    restarts: int = 0


def _lessons(tx: Any) -> _Lessons:
    """They live on the one object that outlives a restart."""
    return vars(tx.speculation_log).setdefault("fxcast_loops", _Lessons())


def plan_for(site: Site) -> Plan:
    lessons = _lessons(dynamo.translator())
    plan = lessons.plans[site]
    if lessons.restarts >= _MOST_RESTARTS:
        plan.remedies.add(Remedy.UNROLL)
    return plan


def has_note_on(code: CodeType) -> bool:
    plans = _lessons(dynamo.translator()).plans
    return any(site.code is code and plan.note for site, plan in plans.items())


def restart(tx: Any, misfit: Misfit) -> RestartAnalysis:
    """A remedy that has been tried already gives way to unrolling."""
    lessons = _lessons(tx)
    lessons.restarts += 1
    plan = lessons.plans[misfit.site]
    remedy = Remedy.UNROLL if misfit.remedy in plan.remedies else misfit.remedy
    plan.remedies.add(remedy)
    if remedy is Remedy.UNROLL and misfit.reason:
        plan.note = Unrolled(misfit.site.source, misfit.reason, misfit.detail)
    tx.speculation_log.clear()
    cause = misfit.reason.because if misfit.reason else "it is no loop over time"
    return RestartAnalysis(restart_reason=f"fxcast: {remedy.name} {misfit.site.source}: {cause}")


class _Watched(NamedTuple):
    tensor: Tensor
    version: int
    site: Site
    reason: Reason

    def misfit(self) -> Misfit:
        return Misfit(self.site, self.reason)


class _Pending(NamedTuple):
    note: Unrolled
    last_node: Node | None
    frame: int
    extent: range


class _UnrolledLoop(NamedTuple):
    note: Unrolled
    frame: Any
    extent: bytecode.Extent
    steps: worth.UnrolledSteps

    def waits(self, tx: Any) -> bool:
        if tx is not self.frame:
            return True
        position, extent = tx.instruction_pointer - 1, self.extent
        # A `while` loop's closing test lies between its body and its exit.
        is_inside = position in range(extent.body.start - 1, extent.exit)
        has_ended = not is_inside or tx.current_instruction.opname in bytecode.LEAVES_FRAME
        if (has_ended or position == extent.test) and (node := self.steps.end_step()):
            unrolled.attach(node, self.note)
            return False
        return not has_ended


class Attempt:
    """One trace of a frame and of all that it calls."""

    def __init__(self) -> None:
        self.bodies: list[Any] = []
        """The steps that are being traced, outermost first."""
        self.first_steps: dict[tuple[int, int], tuple[Site, int]] = {}
        """Each `while` loop in a step before its scan, and how many those are so far.

        By frame and closing test.
        """
        self.tests_of_sizes: collections.Counter[tuple[int, int]] = collections.Counter()
        """How often each frame has branched on a symbolic size, by position."""
        self.unshared: set[Variable] = set()
        """The stacked outputs whose rows nothing but one list reaches, except for the last."""
        self.copied_tuples: dict[Variable, Site] = {}
        """Those that stand for the items of a list of outputs, so `is` cannot be answered."""
        self._watched: list[_Watched] = []
        self._checked: set[Node] = set()
        self._pending: list[_Pending] = []
        self._unrolled: list[_UnrolledLoop] = []

    def watch(self, tensor: Tensor, site: Site, reason: Reason = Reason.ALIAS) -> None:
        """From now on, a write to `tensor` would not be seen wherever eager code sees it."""
        self._check_new_nodes()
        self._watched.append(_Watched(tensor, memory.version(tensor), site, reason))

    def check_unwatched(self, tensor: Tensor) -> None:
        for watched in self._watched:
            if watched.tensor is tensor:
                raise watched.misfit()

    def _watch_on(self, tensor: Tensor) -> _Watched | None:
        storage = memory.storage_id(tensor)
        return next((x for x in self._watched if memory.storage_id(x.tensor) == storage), None)

    def check_identity_test(self, left: Tensor, right: Tensor) -> None:
        """Two copies may stand for what is one tensor in eager code."""
        if left is not right and self._watch_on(left) and (watched := self._watch_on(right)):
            raise Misfit(watched.site, Reason.TENSOR)

    def _check_new_nodes(self) -> None:
        """No version shows `detach_`, or a write through `data`."""
        for tracer in dynamo.output().tracers:
            for node in reversed(tracer.graph.nodes):
                if node in self._checked:
                    break
                self._checked.add(node)
                if self._watched and (effects.is_in_place(node) or "out" in node.kwargs):
                    written = list(map(nodes.value, effects.written_operands(node)))
                    for watched in filter(None, map(self._watch_on, nodes.tensors_in(written))):
                        raise watched.misfit()

    def note(self, note: Unrolled, extent: range | None = None) -> None:
        """For the report, unless the frame leaves `extent` before it has made a tensor."""
        tx = dynamo.translator()
        self._pending.append(
            _Pending(note, _last_node(), id(tx), extent or range(len(tx.instructions)))
        )

    def note_loop(self, site: Site, extent: bytecode.Extent) -> None:
        """As it starts. Its misfit is for the report if its steps turn out to be over time."""
        tx, plan = dynamo.translator(), plan_for(site)
        if plan.note:
            steps = worth.UnrolledSteps(tx, plan.is_short)
            self._unrolled.append(_UnrolledLoop(plan.note, tx, extent, steps))

    def before_instruction(self, tx: Any) -> None:
        for watched in self._watched:
            if memory.version(watched.tensor) != watched.version:
                raise watched.misfit()
        if self._watched:
            self._check_new_nodes()
        if self._pending:
            self._pending = [x for x in self._pending if self._waits(tx, x)]
        if self._unrolled:
            self._unrolled = [x for x in self._unrolled if x.waits(tx)]

    def _waits(self, tx: Any, pending: _Pending) -> bool:
        node = _last_node()
        if node and node is not pending.last_node and worth.can_hold_note(node):
            unrolled.attach(node, pending.note)
            return False
        return id(tx) != pending.frame or tx.instruction_pointer - 1 in pending.extent


def _last_node() -> Node | None:
    return next(iter(reversed(dynamo.output().graph.nodes)), None)


def current() -> Attempt:
    attributes = vars(dynamo.output())
    return attributes.get("fxcast_loops") or attributes.setdefault("fxcast_loops", Attempt())
