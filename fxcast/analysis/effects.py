"""Which values may share memory, which are written, and which are seen outside the graph.

Traced storages and schemas give the facts where there are any. A call that nothing is known
about may write, alias and keep each of its operands.
"""

import functools
import inspect
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxcast.analysis import flex_attention, nodes, recurrences
from fxcast.analysis.nodes import nodes_in, op_name, value
from fxcast.policy import lists, names
from fxcast.torch_internals import aten, memory

ARGUMENTS = "the caller's tensors"
"""Any two of them may overlap in some call, so a write to one counts for all."""

_IN_PLACE_OPERATORS = lists.ops("""
    delitem iadd iand ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor
    setitem
""")
_NORMS_WITH_STATISTICS = lists.ops("""
    batch_norm cudnn_batch_norm instance_norm native_batch_norm
""")
# These reach a tensor's identity, autograd history or memory, which a cast copy does not share.
_INSPECTORS = lists.ops("""
    _base as_strided backward data_ptr grad grad_fn is is_not is_contiguous is_set_to numpy
    register_hook retain_grad storage_offset stride sym_stride untyped_storage
""")
_FRESH = (lists.LISTED - lists.VIEWS - lists.DROPOUTS - {"einsum"}) | lists.QUERIES
_DRAW_IN_PYTHON = lists.ops("fractional_max_pool2d fractional_max_pool3d gumbel_softmax") | (
    lists.DROPOUTS - {"identity"}
)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXPORTED_SHAPE_CHECK = "_guards_fn"
GRAD_SWITCH = "_set_grad_enabled"
_SWITCHES = ("_enter_", "_exit_", "_set_", "set_stream", "wait_", "record_")


def may_draw(node: Node) -> bool:
    """Whether a node may use the random number generator."""
    name = op_name(node)
    is_unknown = nodes.is_call(node) and name not in names.known()
    if is_unknown and _is_arithmetic_on_sizes(node) and not aten.operator_schema(node.target):
        return False
    return is_unknown or name in _DRAW_IN_PYTHON or _is_seeded(name)


@functools.cache
def _is_seeded(name: str) -> bool:
    packets = (getattr(torch.ops.aten, spelling, None) for spelling in (name, f"{name}_"))
    return any(
        torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags
        for packet in packets
        if packet is not None and hasattr(packet, "overloads")
        for overload in packet.overloads()
    )


def has_function_transform(graph: Graph) -> bool:
    """Whether `torch.func` or forward-mode autograd starts in a graph, and wraps its tensors."""
    return next(inside_function_transforms(graph), None) is not None


def inside_function_transforms(graph: Graph) -> Iterator[Node]:
    starts = "increment_nesting", "enter_dual_level"
    ends = "decrement_nesting", "exit_dual_level"
    return (node for node, depth in _depths(graph, starts, ends) if depth)


def outside_jvp(graph: Graph) -> Iterator[Node]:
    """The nodes that no `torch.func.jvp` encloses."""
    starts, ends = ("_jvp_increment_nesting",), ("_jvp_decrement_nesting",)
    return (node for node, depth in _depths(graph, starts, ends) if not depth)


def _depths(
    graph: Graph, starts: tuple[str, ...], ends: tuple[str, ...]
) -> Iterator[tuple[Node, int]]:
    """How many blocks each node is in. The ops around those are given by how their names end."""
    depth = 0
    for node in graph.nodes:
        depth += op_name(node).endswith(starts) - op_name(node).endswith(ends)
        yield node, depth


def switches_mode(node: Node) -> bool:
    """Whether a node changes how later ones run: grad mode, autocast, `torch.func`, a stream."""
    name = op_name(node)
    return name.startswith(_SWITCHES) or name.endswith("_nesting")


def is_in_place(node: Node) -> bool:
    name = nodes.spelling(node)
    return (
        (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "is_"))
        or name.strip("_") in _IN_PLACE_OPERATORS
        or bool(nodes.option(node, "inplace"))
    )


def _is_arithmetic_on_sizes(node: Node) -> bool:
    """Such as `torch.sym_sum` or `math.ceil`."""
    return all(isinstance(value(x), _SYMBOLS) for x in (node, *node.all_input_nodes))


def is_opaque(node: Node) -> bool:
    if aten.operator_schema(node.target) or aten.is_higher_order(node.target):
        return False
    if node.op == "call_module" and node.target == _EXPORTED_SHAPE_CHECK:
        return False
    module = getattr(node.target, "__module__", None) or ""
    is_known = op_name(node) in names.known() or module.startswith("fxcast.")
    return not is_known and not _is_arithmetic_on_sizes(node)


def _updated_statistics(norm: Node) -> list[Node]:
    if not inspect.isfunction(norm.target):  # Only the functional forms name their arguments.
        return norm.all_input_nodes[1:]
    if op_name(norm) == "instance_norm":
        is_on = nodes.option(norm, "use_input_stats") is not False
    else:
        is_on = nodes.option(norm, "training") not in (None, False)
    return nodes_in([nodes.option(norm, x) for x in ("running_mean", "running_var") if is_on])


def written_operands(node: Node) -> list[Node]:
    if is_opaque(node):
        return node.all_input_nodes
    if flex_attention.is_one(node):  # torch refuses a write in its bodies.
        return []
    if aten.is_higher_order(node.target):
        graphs = [nodes.attribute(body).graph for body in nodes.bodies(node)]
        return node.all_input_nodes if not graphs or any(map(_writes_inputs, graphs)) else []
    name, written = op_name(node), nodes_in(node.kwargs.get("out"))
    if schema := aten.operator_schema(node.target):
        for position, parameter in enumerate(schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                written += nodes_in(nodes.argument(node, position, parameter.name))
    elif is_in_place(node):
        written += nodes_in(node.args[0]) if node.args else node.all_input_nodes[:1]
    if name in _NORMS_WITH_STATISTICS:
        written += _updated_statistics(node)
    if name.startswith("embedding") and nodes.option(node, "max_norm") is not None:
        written += node.all_input_nodes[1:]
    return written


def _writes_inputs(graph: Graph) -> bool:
    effects = Effects(graph, {})
    return effects.is_written_memory(ARGUMENTS)


@functools.cache
def _is_pointwise(name: str) -> bool:
    op = getattr(getattr(torch.ops.aten, name, None), "default", None)
    return op is not None and torch.Tag.pointwise in op.tags and not op.is_view


def _has_separate_results(node: Node) -> bool:
    """A model often returns a sequence's last state, which says nothing about its output."""
    return (
        recurrences.is_sequence(node)
        and value(node) is not None
        and all(op_name(user) == "getitem" and value(user) is not None for user in node.users)
    )


def aliased_operands(node: Node) -> list[Node]:
    """The operands whose memory the result may share, beyond what traced storages show."""
    name = op_name(node)
    if "out" in node.kwargs:
        return nodes_in(node.kwargs["out"])
    if name == "getitem" and any(map(_has_separate_results, node.all_input_nodes[:1])):
        return []
    if name in lists.VIEWS or name in lists.DROPOUTS or is_in_place(node):
        return node.all_input_nodes[:1]
    is_traced = value(node) is not None and not is_opaque(node)
    if name in lists.LIKE_ANOTHER and not is_traced:
        return node.all_input_nodes[:1]
    if is_traced or not node.users or name in _FRESH or name == "dtype" or name.startswith("new_"):
        return []
    return [] if name.endswith("_like") or _is_pointwise(name) else node.all_input_nodes


def exposes_operands(node: Node) -> bool:
    return op_name(node) in _INSPECTORS or is_opaque(node)


class Effects:
    def __init__(self, graph: Graph, tensors: dict[Node, Tensor]) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self._tensors = tensors
        self._switches: dict[Node, int] = {}
        self._writes: dict[Node, list[Hashable]] = {}
        self._arguments, self._exposed, self._written = (set[Hashable]() for _ in range(3))
        exposed, arguments = [], []
        for node in graph.nodes:
            self.add(node)
            if node.op == "output" or (nodes.is_call(node) and exposes_operands(node)):
                exposed += node.all_input_nodes
            elif not nodes.is_call(node) and not nodes.is_parameter(node, tensors):
                arguments.append(node)
        self._arguments = set(map(self.group, arguments))
        self._exposed = set(map(self.group, exposed))
        self._written = {memory for node in self._writes for memory in self.writes(node)}

    def add(self, node: Node) -> None:
        """Learn of a node. One that is added later may alias, but not write."""
        self._switches[node] = self._switches_up_to(node.prev) + switches_mode(node)
        traced = None if _has_separate_results(node) else value(node)
        for tensor in nodes.tensors_in([traced, self._tensors.get(node)]):
            if (storage := memory.storage_id(tensor)) is not None:
                self.join(node, storage)
        if not nodes.is_call(node):
            return
        for operand in aliased_operands(node):
            self.join(node, operand)
        written: list[Hashable] = list(written_operands(node))
        if node.op == "call_module" and (is_opaque(node) or nodes.option(node, "max_norm")):
            written += map(memory.storage_id, nodes.attribute(node).parameters())
        if written:
            self._writes[node] = written

    def _switches_up_to(self, node: Node) -> int:
        while node not in self._switches and node.op != "root":
            node = node.prev
        return self._switches.get(node, 0)

    def share_modes(self, group: Iterable[Node]) -> bool:
        """Whether nothing between these nodes switches the grad mode, autocast or the stream."""
        return len(set(map(self._switches_up_to, group))) == 1

    def join(self, new: Hashable, old: Hashable) -> None:
        new, old = self.group(new), self.group(old)
        if new != old:
            self._parent[new] = old
            for groups in (self._arguments, self._exposed, self._written):
                if new in groups:
                    groups.add(old)

    def group(self, item: Hashable) -> Hashable:
        """The same for all values that are, or may be, views of one another."""
        path = []
        while item in self._parent:
            path.append(item)
            item = self._parent[item]
        self._parent.update(dict.fromkeys(path, item))
        return item

    def memory(self, item: Hashable) -> Hashable:
        """The same for all values that one write may change."""
        group = self.group(item)
        return ARGUMENTS if group in self._arguments else group

    def written_by(self, node: Node) -> list[Hashable]:
        return self._writes.get(node, [])

    def writes(self, node: Node) -> list[Hashable]:
        return [self.memory(item) for item in self.written_by(node)]

    def is_written_memory(self, memory: Hashable) -> bool:
        return memory in self._written

    def is_written(self, node: Node) -> bool:
        return self.memory(node) in self._written

    def is_exposed(self, node: Node) -> bool:
        return self.group(node) in self._exposed
