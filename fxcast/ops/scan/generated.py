"""The route on which one generated kernel runs all the steps of a scan."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.kernels.scan.inputs import Traced
from fxcast.kernels.scan.plan import Plan
from fxcast.kernels.scan.program import Kernel, Program, Unsupported
from fxcast.kernels.scan.translate import Note, Translation, rule_name
from fxcast.kernels.scan.values import Varying
from fxcast.ops import dispatch
from fxcast.ops.scan import beforehand, graphs
from fxcast.ops.scan.layouts import order_of
from fxcast.torch_internals import aten, aten_graphs, fakes

_MOST_KERNELS = 3
"""Each size of a row takes a build. One that keeps changing is left to the compiled step."""


def _traced(fake: Any) -> Any:
    if isinstance(fake, Tensor):
        return Traced(tuple(map(fakes.expression, fake.shape)), fake.dtype, order_of(fake))
    return list(map(_traced, fake)) if isinstance(fake, tuple | list) else fakes.expression(fake)


def _device_of(body: GraphModule) -> torch.device:
    """On a GPU a step may still read CPU tensors, such as those with no dimensions."""
    devices = {x: x.meta["val"].device for x in body.graph.nodes if graphs.is_tensor(x)}
    own = {next(iter(devices)), *graphs.results(body), *filter(graphs.draws, devices)}
    found = {device for node, device in devices.items() if node in own or device.type != "cpu"}
    if len(found) > 1:
        raise Unsupported("it works on more than one device")
    return found.pop()


def _matters(effect: Node) -> bool:
    return aten.operator_name(effect.target) != "aten::_assert_tensor_metadata"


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
    if lacking:
        module = aten_graphs.decompose(module, table)
        module.graph.eliminate_dead_code()
    return module


class _Sizes:
    """The sizes that can change from call to call, and where a call's arguments show them."""

    def __init__(self, examples: Sequence[Any], length: Any) -> None:
        self._length: set[Any] = getattr(fakes.expression(length), "free_symbols", set())
        self._places = {
            size: (place, dim - len(shape))
            for place, traced in enumerate(map(_traced, examples))
            for shape in [traced.shape if isinstance(traced, Traced) else [traced]]
            for dim, size in enumerate(shape)
            if not isinstance(size, int)
        }

    def of(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        found = ((arguments[place], dim) for place, dim in self._places.values())
        return tuple(x.shape[dim] if isinstance(x, Tensor) else x for x, dim in found)

    def evaluate(self, sizes: Sequence[int], expression: Any) -> Any:
        if not hasattr(expression, "free_symbols"):
            return expression
        found = fakes.substitute(expression, dict(zip(self._places, sizes, strict=True)))
        if found is None:
            raise Unsupported("it has a size that does not follow from those of its operands")
        number = Varying.like(found)
        number.follows_length = not self._length.isdisjoint(expression.free_symbols)
        return number


class Generated:
    def __init__(self, body: GraphModule, rows: range, length: Any, keeps_draws: bool) -> None:
        """Raises `Unsupported` unless the sizes that `body` was traced with get a kernel.

        `rows` are the places of those among its arguments.
        """
        body = beforehand.with_losses_opened(body)
        given = graphs.placeholders(body)
        examples = [node.meta["val"] for node in given]
        device = _device_of(body)
        self._generator, self._sizes = dispatch.generator(device.type), _Sizes(examples, length)
        self._states, self._keeps_draws = rows.start, keeps_draws

        self._further_rows = beforehand.FurtherRows(body, rows)
        early, results = self._further_rows.nodes, self._further_rows.other_results
        inputs = [*given[: rows.stop], *early, *given[rows.stop :]]
        effects = filter(_matters, filter(graphs.has_effect, body.graph.nodes))
        module = _decomposed(graphs.extract(body, inputs, results, effects))
        rows = range(rows.start, rows.stop + len(early))
        self._weights = beforehand.Weights(module, rows)
        self._indices = beforehand.Indices(module, rows)
        for node in module.graph.nodes:
            origin = aten_graphs.origin_of(node) or "a tensor that it builds from Python's numbers"
            note = Note(_traced(node.meta.get("val")), origin, self._weights.places.get(node.name))
            node.meta = {"note": note}
        self._graph, self._kernels = module.graph, dict[Program, Kernel]()
        self._kernel_for = functools.lru_cache(maxsize=1024)(self._build)
        self._plan_for = functools.lru_cache(maxsize=1)(self._plan)
        self._plan_for(tuple(map(fakes.size_hint, self._sizes.of(examples))))

    def describe(self) -> str:
        return f"generated {self._generator.describe()}"

    def _plan(self, sizes: tuple[int, ...]) -> Plan:
        evaluate = functools.lru_cache(None, typed=True)(
            functools.partial(self._sizes.evaluate, sizes)
        )
        step = Translation(self._graph, self._states, evaluate, self._keeps_draws)
        return Plan(step, self._generator.GRAIN)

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

    def scan(self, arguments: Sequence[Any], length: int, is_reversed: bool) -> list[Tensor] | None:
        """From the step's arguments, with whole rows. None if their sizes get no kernel."""
        if (found := self._kernel_for(self._sizes.of(arguments))) is None:
            return None
        (plan, kernel), arguments = found, self._further_rows.added_to(arguments, length)
        self._indices.check(arguments, length)
        results = plan.run(kernel, length, arguments, self._weights.among(arguments), is_reversed)
        return self._further_rows.all_results(results, arguments)
