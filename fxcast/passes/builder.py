"""Add nodes that carry the origin and the traced value that later passes and compilers read."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import Module

from fxcast.analysis.nodes import CHILD, bodies, stands_for, substitute, tensors_in, value
from fxcast.formats import Key
from fxcast.runtime import copies
from fxcast.torch_internals import fakes

_ORIGIN = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom", CHILD)


def set_value(node: Node, traced: Any, like: Node) -> None:
    if traced is not None:
        node.meta["example_value" if "example_value" in like.meta else "val"] = traced


def call(origin: Node, function: Callable[..., Any], *args: Any, traced: Any = None) -> Node:
    """A new call at the graph's insertion point, which stands for part of `origin`."""
    node = origin.graph.call_function(function, args)
    node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
    set_value(node, traced, origin)
    return node


def repeat(origin: Node, operands: dict[Node, Node], traced: Any) -> Node:
    """The call of `origin` once more, with other operands in the place of some."""
    args, kwargs = map_arg((origin.args, origin.kwargs), lambda x: operands.get(x, x))
    node = origin.graph.create_node(origin.op, origin.target, args, kwargs)  # type: ignore[arg-type]
    node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
    set_value(node, traced, origin)
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def give_body(call: Node, owner: Module, body: Module) -> None:
    """Have one call run `body` in the place of its first subgraph, which others may share."""
    graph, shared, name = call.graph, bodies(call)[0], f"body_of_{call.name}"
    setattr(owner, name, body)
    with graph.inserting_before(call):
        call.replace_input_with(shared, graph.get_attr(name))
    if not shared.users:
        graph.erase_node(shared)


class Retyper:
    """Fake values in another dtype. Each takes about 100 us to make, so equal ones are shared."""

    def __init__(self, dtype: torch.dtype, source: torch.dtype = torch.float32) -> None:
        self.dtype, self._source = dtype, source
        self._made: dict[str, Tensor] = {}

    def __call__(self, traced: Any, format: Key | None = None) -> Any:
        return map_aggregate(traced, lambda x: self._retype(x, format))

    def _retype(self, x: Any, format: Key | None) -> Any:
        if not isinstance(x, Tensor) or x.dtype != self._source or not fakes.fake_mode_of(x):
            return x
        key = f"{x.shape}{x.stride()}{x.device}{x.requires_grad}{format}"
        if key not in self._made:
            self._made[key] = (
                x.to(self.dtype) if format is None else copies.pack_weight(x, self.dtype, format)
            )
        return self._made[key]


class Splicer(GraphAppendingTracer):
    """Traces Python code on proxies into the graph, in the place of `origin`."""

    def __init__(self, origin: Node, graph: Graph | None = None) -> None:
        super().__init__(graph or origin.graph)
        self.origin = origin
        self.result: Any = origin
        self.created: list[Node] = []
        self.meta = {key: origin.meta[key] for key in _ORIGIN if key in origin.meta}
        self.meta["fxcast_part_of"] = stands_for(origin)

    @contextlib.contextmanager
    def part_of(self, op: str) -> Iterator[None]:
        """Have the nodes that are made inside obey the blacklist's word on `op` too."""
        outer = self.meta["fxcast_part_of"]
        self.meta["fxcast_part_of"] = (*outer, op)
        yield
        self.meta["fxcast_part_of"] = outer

    @contextlib.contextmanager
    def in_child(self, name: str) -> Iterator[None]:
        """Have the nodes that are made inside belong to that child of the origin's module."""
        self.meta[CHILD] = name
        yield
        del self.meta[CHILD]

    def proxies(self, argument: Any) -> Any:
        """`argument` with one proxy for each node, so that `is` still compares them."""
        made: dict[Node, Any] = {}
        return map_arg(argument, lambda node: made.setdefault(node, Proxy(node, self)))

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", function, args, kwargs)

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.create_node(kind, target, *args, **kwargs)
        node.meta.update(self.meta)
        self.created.append(node)
        mode = next(map(fakes.fake_mode_of, tensors_in(value(self.origin))), None)
        if mode and kind in ("call_function", "call_method"):
            operands = map_arg((node.args, node.kwargs), lambda x: fakes.moved_to(mode, value(x)))
            with mode, fakes.keeping_sizes_symbolic(), fakes.without_saved_tensor_hooks():
                set_value(node, call_target(node, *operands), self.origin)
        return node

    def finish(self, result: Any) -> None:
        """Have `result` replace `origin`. A tuple goes straight to the users that index it."""
        self.result = self.create_arg(result)


def call_target(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _replace_items(old: Node, new: Any) -> None:
    for user in list(old.users):
        index = user.args[1] if user.target is operator.getitem else None
        if isinstance(new, tuple) and isinstance(index, int):
            _replace_items(user, new[index])
        else:
            substitute(user, old, new)
    old.graph.erase_node(old)


@contextlib.contextmanager
def splicing(origin: Node) -> Iterator[Splicer]:
    splicer = Splicer(origin)
    with origin.graph.inserting_before(origin):
        yield splicer
    last = origin.prev
    if splicer.result is last and last in splicer.created[-1:]:
        # Rewiring the users instead would take time in proportion to all of their operands.
        origin.op, origin.target, origin.meta = last.op, last.target, last.meta
        origin.args, origin.kwargs = last.args, last.kwargs
        origin.graph.erase_node(last)
    else:
        _replace_items(origin, splicer.result)
