"""Cut parts out of a functional graph of ATen ops."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fxcast.torch_internals import aten


def placeholders(module: GraphModule) -> list[Node]:
    return module.graph.find_nodes(op="placeholder")


def results(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def draws(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_custom(node: Node) -> bool:
    """Another library's op, which may draw without saying so."""
    name = aten.operator_name(node.target)
    return name is not None and not name.startswith(("aten::", "prims::", "fxcast::"))


def has_effect(node: Node) -> bool:
    """A draw moves the generator on, and an assertion may raise."""
    return node.op == "call_function" and (draws(node) or node.is_impure())


def descendants(module: GraphModule, roots: Iterable[Node]) -> set[Node]:
    """With the roots themselves."""
    found = set(roots)
    for node in module.graph.nodes:
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def ancestors(leaves: Iterable[Node], given: Collection[Node] = ()) -> set[Node]:
    """The leaves and all that they are computed from, up to and with the nodes that are `given`."""
    found, waiting = set[Node](), list(leaves)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node in given else node.all_input_nodes
    return found


def extract(
    module: GraphModule,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    effects: Iterable[Node] = (),
) -> GraphModule:
    """The part of a graph that gives `outputs` from `inputs`, and runs `effects` on the way."""
    graph, copies = Graph(), dict[Node, Node]()
    for index, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"argument_{index}")
        copies[node].meta["val"] = node.meta["val"]
    needed = ancestors([*outputs, *effects], copies)
    for node in module.graph.nodes:
        if node in needed and node not in copies:
            assert node.op != "placeholder", f"{node} is needed, and is no input"
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(module, graph)


def text_of(module: GraphModule) -> str:
    """All that decides what a graph computes: its code, its subgraphs' and its tensors' values."""
    parts = [module.code]
    for node in module.graph.find_nodes(op="get_attr"):
        held = operator.attrgetter(node.target)(module)
        is_graph = isinstance(held, GraphModule)
        parts.append(text_of(held) if is_graph else f"{held.dtype} {held.tolist()}")
    return "\n".join(parts)


def forget_values(module: GraphModule) -> None:
    """Fake values would keep the whole compilation alive."""
    for node in module.graph.nodes:
        node.meta.clear()
