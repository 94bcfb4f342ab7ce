"""The route on which one generated kernel runs all the steps of a scan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast import formats
from fxcast.kernels.scan import aten_ops, values
from fxcast.kernels.scan.inputs import Traced
from fxcast.kernels.scan.plan import Plan
from fxcast.kernels.scan.program import Kernel, Program, Unsupported
from fxcast.kernels.scan.translate import Note, Translation, rule_name
from fxcast.kernels.scan.values import Varying
from fxcast.ops import dispatch
from fxcast.ops.scan import graphs, peak
from fxcast.ops.scan.layouts import in_order, order_of
from fxcast.torch_internals import aten, aten_graphs, fakes

Run = Callable[[int, bool], list[Tensor]]
"""Gives the results of a scan, from its length and whether time runs backwards."""

_MOST_KERNELS = 3
"""Each size of a row takes a build. One that keeps changing is left to the compiled step."""


def _traced(fake: Any) -> Any:
    if isinstance(fake, Tensor):
        return Traced(tuple(map(fakes.expression, fake.shape)), fake.dtype, order_of(fake))
    return list(map(_traced, fake)) if isinstance(fake, tuple | list) else fakes.expression(fake)


def _is_integer(node: Node) -> bool:
    return graphs.is_tensor(node) and values.is_integer(node.meta["val"].dtype)


def _dependents(module: GraphModule, roots: Sequence[Node]) -> set[Node]:
    """On their values. To read a size is not to depend on a tensor."""
    found = set(roots)
    for node in module.graph.nodes:
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        if not is_size and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _with_integers(body: GraphModule, states: int) -> list[Node]:
    """What the step computes from integers in its rows, such as masks. That is done beforehand."""
    own = (node for node in body.graph.nodes if graphs.draws(node) or node.target is peak.op)
    late = _dependents(body, [*graphs.placeholders(body)[:states], *own])
    early = [
        node
        for node in body.graph.nodes
        if node.op == "call_function" and node not in late and graphs.is_tensor(node)
        if not graphs.is_view(node) and any(map(_is_integer, (node, *node.all_input_nodes)))
    ]
    used = graphs.ancestors(graphs.results(body), set(early))
    return [node for node in early if node in used]


def _decomposed(module: GraphModule) -> GraphModule:
    """Fails early on an op that nothing can be made of, which spares the tracing."""
    lacking = [
        node
        for node in module.graph.nodes
        if aten.operator_name(node.target) and not rule_name(node.target)
        if not isinstance(node.meta.get("val"), torch.SymInt)
    ]
    table = aten_graphs.decompositions(lambda op: not rule_name(op))
    for node in lacking:
        if node.target not in table:
            raise Unsupported(f"it has {aten.operator_name(node.target)}")
    return aten_graphs.decompose(module, table) if lacking else module


def _weights_of(module: GraphModule, first_constant: int) -> dict[Node, tuple[int, Node, bool]]:
    """For each product with a constant: which operand that is, and whether to transpose it."""
    varying = [
        *graphs.placeholders(module)[:first_constant],
        *filter(graphs.draws, module.graph.nodes),
    ]
    changing, found = _dependents(module, varying), {}
    for node in module.graph.nodes:
        for place, is_transposed in aten_ops.WEIGHTS.get(rule_name(node.target) or "", {}).items():
            if node.args[place] not in changing:
                found.setdefault(node, (place, node.args[place], is_transposed))
    return found


class _Part(NamedTuple):
    """Some of a step's nodes, as a function of those of its arguments that they need."""

    module: GraphModule
    places: list[int]

    @classmethod
    def of(cls, module: GraphModule, results: Sequence[Node]) -> "_Part":
        given, needed = graphs.placeholders(module), graphs.ancestors(results)
        places = [place for place, node in enumerate(given) if node in needed]
        part = graphs.extract(module, [given[place] for place in places], results)
        graphs.forget_values(part)
        return cls(part, places)


class Generated:
    def __init__(
        self, body: GraphModule, states: int, rows: int, length: Any, keeps_draws: bool
    ) -> None:
        """Raises `Unsupported` unless the sizes that `body` was traced with get a kernel."""
        given, early = graphs.placeholders(body), _with_integers(body, states)
        examples = [node.meta["val"] for node in given]
        self._generator = dispatch.generator(
            next(x.device.type for x in examples if isinstance(x, Tensor))
        )
        self._states, self._rows, self._keeps_draws = states, rows, keeps_draws
        self._early = _Part.of(body, early) if early else None
        self._orders = [(0, *(dim + 1 for dim in order_of(x.meta["val"]))) for x in early]
        effects = filter(graphs.has_effect, body.graph.nodes)
        effects = (
            x for x in effects if aten.operator_name(x.target) != "aten::_assert_tensor_metadata"
        )
        inputs = [*given[: states + rows], *early, *given[states + rows :]]
        module = _decomposed(graphs.extract(body, inputs, graphs.results(body), effects))
        weights = _weights_of(module, states + rows + len(early))
        self._weights = _Part.of(module, [weight for _, weight, _ in weights.values()])
        self._transposes = [is_transposed for *_, is_transposed in weights.values()]
        places = {node: (weight[0], i) for i, (node, weight) in enumerate(weights.items())}
        for node in module.graph.nodes:
            origin = aten_graphs.origin_of(node) or "a tensor that it builds from Python's numbers"
            node.meta = {"note": Note(_traced(node.meta.get("val")), origin, places.get(node))}
        self._graph = module.graph
        self._length = getattr(fakes.expression(length), "free_symbols", set())
        self._sizes = {
            size: (place, dim)
            for place, traced in enumerate(map(_traced, examples))
            for dim, size in enumerate(
                reversed(traced.shape if isinstance(traced, Traced) else [traced])
            )
            if not isinstance(size, int)
        }
        self._kernels = dict[Program, Kernel]()
        self._kernel_for = functools.lru_cache(maxsize=1024)(self._build)
        self.program = self._plan_for(tuple(map(fakes.size_hint, self._sizes_in(examples)))).program

    def _sizes_in(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        found = ((arguments[place], dim) for place, dim in self._sizes.values())
        return tuple(x.shape[-1 - dim] if isinstance(x, Tensor) else x for x, dim in found)

    def describe(self) -> str:
        return f"generated {self._generator.describe()}"

    def _plan_for(self, sizes: tuple[int, ...]) -> Plan:
        known = dict(zip(self._sizes, map(sympy.Integer, sizes), strict=True))

        @functools.cache
        def evaluate(size: Any) -> Any:
            if not isinstance(size, sympy.Basic):
                return size
            if (found := size.xreplace(known)).free_symbols:
                raise Unsupported("it has a size that does not follow from those of its operands")
            number = Varying.like(
                bool(found)
                if found.is_Boolean
                else int(found)
                if found.is_Integer
                else float(found)
            )
            number.follows_length = not self._length.isdisjoint(size.free_symbols)
            return number

        step = Translation(self._graph, self._states, evaluate, self._keeps_draws)
        return Plan(step, self._generator.ROW_SIZE)

    def _build(self, sizes: tuple[int, ...]) -> tuple[Plan, Kernel] | None:
        try:
            plan = self._plan_for(sizes)
        except Unsupported:
            return None
        if plan.program not in self._kernels:
            if len(self._kernels) == _MOST_KERNELS:
                return None
            self._kernels[plan.program] = self._generator.build(plan.program)
        return plan, self._kernels[plan.program]

    def _early_rows(self, length: int, arguments: Sequence[Any]) -> list[Tensor]:
        assert self._early is not None
        rows, places = range(self._states, self._states + self._rows), self._early.places
        dims = tuple(0 if place in rows else None for place in places)
        given = [arguments[place] for place in places]
        if 0 in dims:
            found = torch.vmap(self._early.module.forward, dims)(*given)
        else:
            found = [x.expand(length, *x.shape) for x in self._early.module.forward(*given)]
        return list(map(in_order, found, self._orders))

    def prepare(self, arguments: Sequence[Any]) -> Run | None:
        """From the step's arguments, with whole rows. None if their sizes get no kernel."""
        found = self._kernel_for(self._sizes_in(arguments))
        return found and functools.partial(self._run, *found, arguments)

    def _run(
        self, plan: Plan, kernel: Kernel, arguments: Sequence[Any], length: int, is_reversed: bool
    ) -> list[Tensor]:
        end = self._states + self._rows
        if self._early:
            arguments = [*arguments[:end], *self._early_rows(length, arguments), *arguments[end:]]
        rows = range(self._states, end + len(self._orders))
        given = (arguments[i][0] if i in rows else arguments[i] for i in self._weights.places)
        weights = [
            formats.transposed(weight) if is_transposed else weight
            for weight, is_transposed in zip(self._weights.module.forward(*given), self._transposes)  # noqa: B905
        ]
        return plan.run(kernel, length, arguments, weights, is_reversed)
