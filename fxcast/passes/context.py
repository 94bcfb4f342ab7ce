"""What the passes know about one graph, and what they hand to each other."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes
from fxcast.ops.pack_weight import Packing
from fxcast.policy import Policy

if TYPE_CHECKING:
    from fxcast.analysis.effects import Effects
    from fxcast.analysis.scopes import Scope, Scopes


class Target(enum.Enum):
    """What will run the graph."""

    MODULE = enum.auto()
    """A module from `transform`, which may move to another device."""
    COMPILER = enum.auto()
    """A compiler that keeps each rounding, on the devices that were traced."""
    INDUCTOR = enum.auto()


class Region(NamedTuple):
    """The innermost `torch.autocast` block around a node."""

    device: str
    enabled: bool


class Decision(NamedTuple):
    half: bool
    reason: str
    held: bool = False
    """The result is widened at once, and every consumer starts from that one float32 value."""
    planned_half: bool = False
    """Half on a device that has a kernel for it, though not on this one."""


class Window(NamedTuple):
    """The rows and columns of a weight that a view has, each from and to."""

    spans: tuple[tuple[int, int], tuple[int, int]]
    is_transposed: bool


@dataclasses.dataclass
class Context:
    module: GraphModule
    policy: Policy
    target: Target
    scopes: "Scopes"
    exact: bool
    """Whether the graph's recorded dtypes hold for every call. Not so after `symbolic_trace`."""
    tensors: dict[Node, Tensor]
    """The example behind each placeholder and attribute, where there is one."""
    examples: dict[Node, Any] = dataclasses.field(default_factory=dict)
    """The example for each placeholder, of any type."""
    regions: dict[Node | None, Region] = dataclasses.field(default_factory=dict)
    """By node. Under None is the region around the whole graph."""
    fixed: set[Node] = dataclasses.field(default_factory=set)
    """Values that depend on no parameter and no floating argument."""
    effects: "Effects" = dataclasses.field(init=False)
    plan: dict[Node, Decision] = dataclasses.field(default_factory=dict)
    kernels: dict[Node, str] = dataclasses.field(default_factory=dict)
    """The family of fxcast kernel that runs a planned node, or "emulated" or "opened"."""
    shared: dict[Node, int] = dataclasses.field(default_factory=dict)
    """How many of a planned node's operands come from an earlier cast."""
    packings: dict[Node, Packing] = dataclasses.field(default_factory=dict)
    """The weights that are cut into panels."""
    windows: dict[Node, Window] = dataclasses.field(default_factory=dict)
    """Their casts, each with its part of its weight."""
    cached: dict[Node, Tensor] = dataclasses.field(default_factory=dict)
    """The casts that the weight cache has taken over, each with its parameter."""
    notes: list[str] = dataclasses.field(default_factory=list)
    current: Node | None = None
    """The node being worked on, for the error if a pass fails."""

    def device_of(self, node: Node) -> torch.device:
        """Where a node ran; in a trace with no values, where the module is."""
        devices = (tensor.device for tensor in self.tensors.values())
        return nodes.device_of(node) or next(devices, torch.device("cpu"))

    def scopes_of(self, node: Node) -> "list[Scope]":
        examples = (self.tensors.get(operand) for operand in node.all_input_nodes)
        return self.scopes.of(node, [x for x in examples if isinstance(x, nn.Parameter)])

    def walk(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """The nodes as they are now, whatever the pass then inserts."""
        for self.current in list(nodes):
            yield self.current
        self.current = None
