"""One trace of a loop's step, into a graph of its own."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import Node, Proxy

from fxcast.capture.loops import attempts, dynamo, trees
from fxcast.capture.loops.attempts import Misfit, Remedy, Site
from fxcast.capture.loops.dynamo import Size, Variable
from fxcast.reporting.unrolled import Reason
from fxcast.torch_internals import memory


class Unsettled(Exception):
    """The step has to be traced again, in the light of what this trace changed."""


class Row(NamedTuple):
    """An input of the step that is another tensor at each step."""

    variable: Variable
    read: Callable[[], Variable]
    """Adds all the rows to the enclosing graph, in the order of the steps."""
    write: Callable[[Variable], None] | None = None
    """Puts such rows back. None if that cannot be done, as where they overlap."""


class _Before(NamedTuple):
    version: int
    layout: tuple[Size, ...]
    requires_grad: bool


def _before(tensor: Tensor) -> _Before:
    return _Before(memory.version(tensor), dynamo.layout_of(tensor), tensor.requires_grad)


class _Tracer(SubgraphTracer):
    def __init__(self, output: Any) -> None:
        super().__init__(output, parent=output.current_tracer, source_target="loop")
        self.before: dict[Node, _Before] = {}

    def create_graph_input(self, *args: Any, **kwargs: Any) -> Proxy:
        proxy = super().create_graph_input(*args, **kwargs)
        if isinstance(value := proxy.node.meta["example_value"], Tensor):
            self.before[proxy.node] = _before(value)
        return proxy


def blank(like: Tensor, requires_grad: bool, *rows: Size) -> Tensor:
    """A fake tensor with memory of its own, which is no leaf."""
    with dynamo.faking(), torch.enable_grad():
        like = like.detach()
        tensor = like.new_empty(*rows, *like.shape) if rows else torch.empty_like(like)
        return tensor.requires_grad_().clone() if requires_grad else tensor


class Body:
    def __init__(self, site: Site, length: Size | None, fed_back: set[Hashable]) -> None:
        """A `while` loop has no length until one of its steps has been traced.

        `fed_back` gathers, from trace to trace, the keys of the rows that an earlier step writes.
        """
        self.fed_back = fed_back
        self.earlier_rows: dict[Hashable, Variable] = {}
        """The states that stand for those rows."""
        self.later_rows: dict[Hashable, Variable] = {}
        """By the key of a row, the row that will be in its place at the next step."""
        self.site, self.length = site, length
        self.tracer = _Tracer(dynamo.output())
        self.depth = len(dynamo.output().tracers)
        self.records_gradients = torch.is_grad_enabled()
        self.rows: dict[Hashable, Row] = {}
        self.states: dict[Node, Variable] = {}
        """The first value of each."""
        self._stand_ins: dict[int, Variable] = {}
        """By identity, what stands for another object at each step."""
        self.copied_views: list[Tensor] = []
        """Copies in the graph, of what are views in eager code."""
        self.asks_about_gradients = False
        self.reads_numbers = False
        """Whether an op takes a Python number that changes from step to step."""

    @property
    def is_over_time(self) -> bool:
        """As far as can be told from what has been traced."""
        return bool(self.rows) or not dynamo.is_static(self.length)

    def misfit(self, reason: Reason | None, remedy: Remedy = Remedy.UNROLL) -> Misfit:
        return Misfit(self.site, reason, remedy)

    def early_misfit(self, reason: Reason) -> Misfit:
        """Of a state's form, which one may hand to another, as a delay line or an LSTM does."""
        is_later = attempts.plan_for(self.site).steps_before
        return self.misfit(reason, Remedy.SECOND_APART if is_later else Remedy.FIRST_APART)

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        """Unlike Dynamo's own subgraphs, it may change whatever the code around it may."""
        output, bodies = dynamo.output(), attempts.current().bodies
        output.tracers.append(self.tracer)
        bodies.append(self)
        try:
            # A symbolic float would be made in this graph, and be remembered for others.
            with torch._dynamo.config.patch(specialize_float=True):
                yield
        finally:
            bodies.pop()
            output.tracers.pop()

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Nodes go to the graph around the loop."""
        tracers = dynamo.output().tracers
        inner, tracers[self.depth :] = tracers[self.depth :], []
        try:
            yield
        finally:
            tracers += inner

    def _input(self, name: str, example: Tensor) -> Variable:
        proxy = self.tracer.create_graph_input(name, type(example), example)
        return wrap_fx_proxy(dynamo.translator(), proxy, example_value=example)

    def state(self, first: Variable, requires_grad: bool) -> Variable:
        tensor = dynamo.fake(first)
        variable = self._input("state", blank(tensor, requires_grad or tensor.requires_grad))
        self.states[variable.as_proxy().node] = first
        return self.stand_in(variable)

    def stand_in(self, variable: Variable) -> Variable:
        return self._stand_ins.setdefault(dynamo.identity(variable), variable)

    def row(
        self,
        key: Hashable,
        example: Tensor,
        read: Callable[[], Variable],
        write: Callable[[Variable], None] | None = None,
    ) -> Variable:
        if key not in self.rows:
            self.rows[key] = Row(self._input("row", example), read, write)
        return self.rows[key].variable

    def rows_fed_back(self) -> list[tuple[Variable, Variable]]:
        """A step that writes `out[t]` hands it on as a state, for the next one's `out[t - 1]`."""
        if found := {
            key
            for key in self.rows.keys() & self.later_rows.keys()
            if self.is_written(self.later_rows[key].as_proxy().node)
        }:
            self.fed_back |= found
            raise Unsettled
        if not self.earlier_rows.keys() <= self.later_rows.keys() or any(
            self.is_written(state.as_proxy().node) for state in self.earlier_rows.values()
        ):
            raise self.misfit(Reason.WRITE)
        return [(state, self.later_rows[key]) for key, state in self.earlier_rows.items()]

    def is_outside(self, variable: Variable) -> bool:
        return variable.as_proxy().tracer in dynamo.output().tracers[: self.depth]

    def node_of(self, variable: Variable) -> Node:
        return self.tracer.maybe_lift_tracked_freevar_to_input(variable.as_proxy()).node

    def check_identity_test(self, left: Variable, right: Variable) -> None:
        """`is` may hold at some step between a state and anything that this step has not made."""
        identities = {dynamo.identity(left), dynamo.identity(right)}
        if len(identities) > 1 and identities & self._stand_ins.keys():
            if self._may_be_state(left) and self._may_be_state(right):
                raise self.misfit(Reason.TENSOR)

    def _may_be_state(self, variable: Variable) -> bool:
        if not dynamo.is_tensor(variable):
            return trees.branch_of(variable) is not None
        inputs = (node.meta["example_value"] for node in self.tracer.before)
        return self.is_outside(variable) or any(x is dynamo.fake(variable) for x in inputs)

    def is_written(self, placeholder: Node) -> bool:
        now = memory.version(placeholder.meta["example_value"])
        return now != self.tracer.before[placeholder].version

    def check_inputs(self) -> None:
        """A step may change its inputs' values, and nothing else about them."""
        for placeholder, before in self.tracer.before.items():
            now = _before(placeholder.meta["example_value"])
            is_switched = (
                now.requires_grad != before.requires_grad and now.version == before.version
            )
            if is_switched or not dynamo.are_equal(now.layout, before.layout):
                raise self.misfit(Reason.WRITE)

    def _constants(self) -> list[Node]:
        lifted = (proxy.node for proxy in self.tracer.lifted_freevars.values())
        return [node for node in lifted if node in self.tracer.before]

    def writes_constants(self) -> bool:
        return any(map(self.is_written, self._constants()))

    def made_a_constant_differentiable(self) -> bool:
        """Then its later steps would not be traced as its first was."""
        return any(
            node.meta["example_value"].requires_grad != self.tracer.before[node].requires_grad
            for node in self._constants()
        )
