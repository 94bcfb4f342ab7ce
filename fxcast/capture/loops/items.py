"""Single items of a list of outputs, which are copies of the tensors that eager code has there."""

import dataclasses
import functools

from torch.compiler import is_exporting
from torch.fx import GraphModule

from fxcast.analysis import nodes
from fxcast.capture.loops import attempts, dynamo
from fxcast.capture.loops.attempts import Misfit, Remedy, Site
from fxcast.capture.loops.dynamo import Size, Variable, emit, fake
from fxcast.reporting.unrolled import Reason
from fxcast.torch_internals.memory import storage_id


@dataclasses.dataclass(eq=False)
class StackedItems:
    site: Site
    rows: Variable
    """In the order of the list."""
    per_step: Size
    is_backward: bool
    is_shared: bool
    """Whether eager code may reach an item's memory by another name too."""
    taken: list[tuple[Size, Variable]]
    """By position. It starts with those that variables hold after the last step."""

    def at(self, position: Size) -> Variable:
        output = dynamo.output()
        if self.rows.as_proxy().tracer is not output.current_tracer:
            return emit("select", self.rows, 0, position)  # Only one subgraph will see it.
        for known, item in self.taken:
            # An export would refuse the guard, and both tensors are watched for writes.
            if dynamo.are_equal([known], [position]) or (not is_exporting() and known == position):
                return item
        # Views would share one version, so a write to one item would spoil another for backward.
        item = emit("clone", emit("select", self.rows, 0, position))
        attempts.current().watch(fake(item), self.site)
        self.taken.append((position, item))
        if self.is_shared:
            output.add_graph_finalizer(functools.partial(self._check_unreturned, position, item))
        return item

    def _check_unreturned(self, position: Size, item: Variable, module: GraphModule) -> None:
        """Once the graph has ended, nothing can watch for a write to it or to what it shares."""
        results = list(map(nodes.value, module.graph.output_node().all_input_nodes))
        if storage_id(fake(item)) in map(storage_id, nodes.tensors_in(results)):
            raise Misfit(self.site, Reason.ITEM, self._remedy_for(position))

    def _remedy_for(self, position: Size) -> Remedy:
        front, back = (Remedy.FIRST_APART, Remedy.LAST_APART)[:: -1 if self.is_backward else 1]
        if position < self.per_step:
            return front
        return back if position >= fake(self.rows).shape[0] - self.per_step else Remedy.UNROLL
