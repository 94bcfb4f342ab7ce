"""What the passes hand to each other."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxcast.analysis import effects
from fxcast.analysis.decision import Decision
from fxcast.analysis.facts import Facts
from fxcast.analysis.loops import Loop
from fxcast.formats.plain import Spans, WeightFormat


class Window(NamedTuple):
    """The block of a weight that a view has."""

    spans: Spans
    is_transposed: bool


@dataclasses.dataclass
class Context(Facts):
    plan: dict[Node, Decision] = dataclasses.field(default_factory=dict)
    half_results: set[Node] = dataclasses.field(default_factory=set)
    """The nodes that give half, noted before later passes hide their operands."""
    shared: dict[Node, int] = dataclasses.field(default_factory=dict)
    """How many of a planned node's operands come from an earlier cast."""
    formats: dict[Node, WeightFormat] = dataclasses.field(default_factory=dict)
    """Of the weights whose copy is not plain."""
    windows: dict[Node, Window] = dataclasses.field(default_factory=dict)
    """Their casts, each with its part of its weight."""
    cached: dict[Node, Tensor] = dataclasses.field(default_factory=dict)
    """The casts that the weight cache has taken over, each with its parameter."""
    trains: bool = False
    """Whether a backward may run through the graph."""
    notes: list[str] = dataclasses.field(default_factory=list)
    outer: "Context | None" = None
    """That of the graph around a subgraph."""
    loop: Loop | None = None
    """Whose step the graph is."""
    is_transformed: bool = False
    """Whether a subgraph is called inside `torch.func` or forward mode."""
    has_unscaled: bool = False
    """Whether some float16 gradient is beyond the scale's reach."""

    def inside_function_transforms(self) -> set[Node]:
        graph = self.module.graph
        return set(
            graph.nodes if self.is_transformed else effects.inside_function_transforms(graph)
        )

    def note_unscaled(self, note: str) -> None:
        self.has_unscaled = True
        self.notes.append(f"{note} Use bfloat16 or a GradScaler.")

    @property
    def rounds_gradients(self) -> bool:
        """To float16, whose range needs a scale."""
        is_half = any(decision.half for decision in self.plan.values())
        return self.trains and is_half and self.policy.dtype == torch.float16

    @property
    def scales_gradients(self) -> bool:
        return self.rounds_gradients and self.policy.scale_gradients
