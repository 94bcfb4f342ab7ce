"""What is known of one graph before any of its nodes is decided."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes
from fxcast.analysis.autocast import Region
from fxcast.analysis.effects import Effects
from fxcast.analysis.loops import is_loop
from fxcast.analysis.scopes import Scopes
from fxcast.analysis.selectors import Scope
from fxcast.policy import Policy, lists
from fxcast.policy.options import Options
from fxcast.torch_internals import subclasses


class Target(enum.Enum):
    """What will run the graph."""

    MODULE = enum.auto()
    """A module from `transform`, which may move to another device."""
    COMPILER = enum.auto()
    """A compiler that keeps each rounding, on the devices that were traced."""
    INDUCTOR = enum.auto()
    EXPORT = enum.auto()
    """As `COMPILER`. With `kernels=False`, fxcast's recurrent ops are replaced after the passes."""

    @classmethod
    def of(cls, options: Options) -> "Target":
        return cls.INDUCTOR if options.compiler == "inductor" else cls.COMPILER


@dataclasses.dataclass
class Facts:
    module: GraphModule
    policy: Policy
    target: Target
    scopes: Scopes
    exact: bool
    """Whether the graph's recorded dtypes hold for every call. Not so after `symbolic_trace`."""
    tensors: dict[Node, Tensor]
    """The example behind each placeholder and attribute, where there is one."""
    examples: dict[Node, Any] = dataclasses.field(default_factory=dict)
    """The example for each placeholder, of any type."""
    region: Region | None = None
    """Of autocast, around the whole graph."""
    regions: dict[Node, Region] = dataclasses.field(default_factory=dict)
    """The one that decides for each node."""
    fixed: set[Node] = dataclasses.field(default_factory=set)
    """Values that depend on no parameter and no floating argument."""
    effects: Effects = dataclasses.field(init=False)
    current: Node | None = None
    """The node being worked on, for the error if a pass fails."""

    def example_of(self, operand: Any) -> Any:
        """The real tensor behind an argument, or else what it was traced as."""
        return self.tensors.get(operand, nodes.value(operand))

    def rank_of(self, operand: Any) -> int | None:
        return getattr(self.example_of(operand), "ndim", None)

    def device_of(self, node: Node) -> torch.device:
        """Where a node ran; in a trace with no values, where the module is."""
        devices = (tensor.device for tensor in self.tensors.values())
        return nodes.device_of(node) or next(devices, torch.device("cpu"))

    def dtype_of(self, node: Node) -> torch.dtype | None:
        """What a node gave as it was traced. None if it is known to give no tensor."""
        traced = nodes.value(node)
        if traced is not None or self.exact:
            return next((tensor.dtype for tensor in nodes.tensors_in(traced)), None)
        if nodes.op_name(node) in lists.QUERIES:
            return None
        weights = [self.tensors[x] for x in node.all_input_nodes if x in self.tensors]
        return weights[0].dtype if weights else torch.float32

    def tensors_around(self, node: Node) -> list[Tensor]:
        """All that is known of a node's operands and result: traced values, and examples."""
        given = node.all_input_nodes
        known = [nodes.value(node), *map(nodes.value, given), *map(self.tensors.get, given)]
        return list(nodes.tensors_in(known))

    def is_distributed(self, node: Node) -> bool:
        return any(map(subclasses.is_distributed, self.tensors_around(node)))

    def has_subclass(self, node: Node) -> bool:
        """One with ops of its own, which fxcast leaves to it. Only products know a DTensor."""
        is_traced_through = self.target is not Target.MODULE
        overrides = subclasses.overrides_dispatch if is_traced_through else subclasses.overrides_ops
        return any(
            nodes.op_name(node) in lists.RECURRENT or not subclasses.is_distributed(tensor)
            for tensor in self.tensors_around(node)
            if overrides(tensor)
        )

    def tensors_read_by(self, node: Node) -> list[Tensor]:
        """The graph's inputs and attributes among a node's operands."""
        return [self.tensors[x] for x in node.all_input_nodes if x in self.tensors]

    def parameters_of(self, node: Node) -> list[Tensor]:
        if is_loop(node):  # Its operands are those of the layers in its step.
            return []
        return [x for x in self.tensors_read_by(node) if isinstance(x, nn.Parameter)]

    def owners_of_views(self, node: Node) -> list[Scope]:
        """The modules whose parameters a product reads through views, as in `x @ head.weight.T`."""
        if nodes.op_name(node) not in lists.PRODUCTS:
            return []
        bases = (
            self.tensors.get(nodes.base(x, lists.VIEWS | lists.CASTS)) for x in node.all_input_nodes
        )
        return self.scopes.of(node, [x for x in bases if isinstance(x, nn.Parameter)])

    def scopes_of(self, node: Node) -> list[Scope]:
        return self.scopes.of(node, self.parameters_of(node), node.meta.get(nodes.CHILD, ""))

    def walk(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """The nodes as they are now, whatever the pass then inserts."""
        for self.current in list(nodes):
            yield self.current
        self.current = None
