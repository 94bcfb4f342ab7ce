"""Run a graph of ATen ops on `Value`s, for one set of sizes."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.kernels.scan import aten_draws, aten_ops, aten_pointwise, values  # noqa: F401
from fxcast.kernels.scan.aten_products import Weight
from fxcast.kernels.scan.inputs import Inputs, Traced
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.values import Value
from fxcast.torch_internals import aten

_OURS = ("linear", "matmul", "peak")


class Note(NamedTuple):
    """What each node has in `meta["note"]`."""

    traced: Any
    """A `Traced` or a number, with sympy's expressions for sizes, or a list of them."""
    origin: str
    """The op that the node is a part of."""
    weight: tuple[int, int] | None = None
    """Of a product: the operand that is its weight, and that weight's place in a call."""


def rule_name(target: object) -> str | None:
    """A key of `aten_ops.RULES`, if there is one for the op."""
    library, _, name = (aten.operator_name(target) or "").partition("::")
    is_known = library == "fxcast" if name in _OURS else library in ("aten", "prims")
    return name if is_known and name in aten_ops.RULES else None


def _as_stored(value: Value, traced: Traced) -> Value:
    return values.reshape(values.convert(value, traced.dtype), traced.shape)


class Translation:
    def __init__(
        self, graph: Graph, states: int, evaluate: Callable[[Any], Any], keeps_draws: bool
    ) -> None:
        """`evaluate` gives the value of one of sympy's expressions."""
        self._evaluate, self._found = evaluate, dict[Node, Any]()
        arguments = graph.find_nodes(op="placeholder")
        self.inputs = Inputs(len(arguments), keeps_draws)
        for place, node in enumerate(arguments):
            self._found[node] = self._argument(self._sized(node.meta["note"].traced), place)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._found[node] = self._visit(node)
        results = [self._found[node] for node in graph.output_node().args[0]]  # type: ignore[union-attr, index]
        if not all(result.is_exact for result in results):
            raise Unsupported("it carries integers that float32 may not hold")
        self.states = [self._found[node] for node in arguments[:states]]
        self.updates, self.outputs = results[:states], results[states:]

    def _sized(self, traced: Any) -> Any:
        if isinstance(traced, list):
            return list(map(self._sized, traced))
        if not isinstance(traced, Traced):
            return None if traced is None else self._evaluate(traced)
        shape = tuple(map(self._evaluate, traced.shape))
        if 0 in shape:
            raise Unsupported("it has a tensor with no elements")
        return traced._replace(shape=shape)

    def _argument(self, traced: Any, place: int) -> Any:
        if not isinstance(traced, Traced):
            return traced
        if traced.dtype.is_complex or traced.dtype == torch.float64:
            raise Unsupported(f"it computes in {str(traced.dtype).removeprefix('torch.')}")
        return self.inputs.add(traced, place)

    def _visit(self, node: Node) -> Any:
        note: Note = node.meta["note"]
        result = self._sized(note.traced)
        if isinstance(result, int | float):
            return result
        given: Any = map_arg((list(node.args), node.kwargs), self._found.__getitem__)
        args, kwargs = given
        if node.target is operator.getitem:
            return args[0][args[1]]
        if note.weight:
            operand, place = note.weight
            args = [Weight(place) if i == operand else x for i, x in enumerate(args)]
        try:
            if (name := rule_name(node.target)) is None:
                raise Unsupported
            if isinstance(result, Traced) and result.dtype.is_complex:
                raise Unsupported("on complex numbers")
            found = aten_ops.RULES[name](
                aten_ops.Call(node.target, result, self.inputs), *args, **kwargs
            )
            if isinstance(result, list):
                return list(map(_as_stored, found, result))
            return _as_stored(found, result)
        except Unsupported as detail:
            raise Unsupported(f"it has {note.origin} {detail}".strip()) from None
