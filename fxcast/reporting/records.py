"""What the passes did to each graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.fx import GraphModule

from fxcast import ops
from fxcast.analysis.decision import ROUNDED
from fxcast.analysis.replanning import mark_as_planned
from fxcast.policy import Policy


class Row(NamedTuple):
    """One node of a graph."""

    name: str
    module: str
    op: str
    dtype: str
    reason: str
    source: str
    """`file:line` in the user's code, if the tracer kept it."""
    flops: int | None
    """Of a product, at the traced shapes. None if those are unknown."""
    planned_half: bool
    kernel: str = "torch"
    shared: int = 0
    """How many operands come from an earlier cast."""
    graph: int = 0
    family: str = ""
    """With `device` and `layer`, names the calls whose change of route would change `kernel`."""
    device: str = ""
    layer: str = ""
    steps: tuple[str, ...] = ()
    """The keys of a scan's passes. They tell one loop from another, which `layer` does not."""

    def under_function_transform(self) -> "Row":
        """Under `torch.func`, fxcast's ops run on their references."""
        if not self.family:
            return self
        is_rounded = self.dtype in ("float16", "bfloat16")
        return self._replace(kernel=ROUNDED if is_rounded else "torch", family="")


@dataclasses.dataclass(eq=False)
class ModelRecord:
    """Of a model under `torch.compile`: the layers that have a product."""

    layers: int
    in_no_graph: list[str]
    shares_graphs: bool = False
    """Whether one of those may run in the graph of another layer, which Dynamo does not tell."""


class GiveUp(NamedTuple):
    """A frame that Dynamo runs as plain Python."""

    function: str
    source: str
    reason: str
    way_out: str
    is_covered: bool = False
    """Whether it belongs to an enabled model, whose layers run in half without it."""
    is_one_call: bool = False

    def __str__(self) -> str:
        return (
            f"Dynamo gave up on {self.function} ({self.source}): {self.reason}. What it does not "
            f"compile stays float32. Call fxcast.enable(model) in place of torch.compile, or "
            f"{self.way_out}."
        )


@dataclasses.dataclass
class GraphRecord:
    """What the passes did to one graph and its subgraphs."""

    policy: Policy
    rows: list[Row]
    casts_inserted: int
    notes: list[str]
    unmatched_rules: list[str] = dataclasses.field(default_factory=list)
    cached: dict[int, int] = dataclasses.field(default_factory=dict)
    """The bytes of each copy that the graph takes from the weight cache, by its parameter's id."""
    scales_gradients: bool | None = None
    """None if no gradient is rounded to float16."""
    model: ModelRecord | None = None
    is_graph: bool = True
    """False for a product in code that was not compiled."""
    faster_dtype: str | None = None
    """The other half dtype, if the graph's device has faster instructions for it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A loaded module may be the first in its process to call the ops.
        ops.register_flop_counts()
        vars(self).update(state)

    def include(self, body: "GraphRecord") -> None:
        self.rows += body.rows
        self.casts_inserted += body.casts_inserted
        self.notes += body.notes
        self.cached |= body.cached
        if self.scales_gradients is None or body.scales_gradients is False:
            self.scales_gradients = body.scales_gradients


def unmatched_in_all(records: Sequence[GraphRecord]) -> list[str]:
    """The rules and pins that match nothing in any of the graphs of one policy."""
    last = records[-1].unmatched_rules if records else []
    return [rule for rule in last if all(rule in x.unmatched_rules for x in records)]


compiled_graphs: list[GraphRecord] = []
uncompiled_products: dict[object, GraphRecord] = {}
"""Of enabled models: the latest from each module and line."""
give_ups: dict[GiveUp, None] = {}


def forget() -> None:
    for recorded in (compiled_graphs, uncompiled_products, give_ups):
        recorded.clear()


def attach_record(module: GraphModule, record: GraphRecord) -> None:
    # `deepcopy` keeps only `meta`, and pickling keeps everything else.
    module.meta["fxcast_record"] = vars(module)["fxcast_record"] = record
    mark_as_planned(module)


def restore_records(model: nn.Module) -> None:
    """Of the modules from `transform` in a model, whose nodes lose their marks in a pickle."""
    for module in model.modules():
        if isinstance(module, GraphModule):
            record_of(module)


def record_of(module: GraphModule) -> GraphRecord | None:
    if record := module.meta.get("fxcast_record") or vars(module).get("fxcast_record"):
        attach_record(module, record)
    return record
