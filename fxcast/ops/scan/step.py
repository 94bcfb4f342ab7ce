"""What a scan runs for each row: a graph of ATen ops, and the routes that can run it."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.errors import summary
from fxcast.kernels.cpu.native import new_result
from fxcast.kernels.reference import scan as reference
from fxcast.kernels.scan.program import Unsupported
from fxcast.ops import fallback
from fxcast.ops.scan import graphs
from fxcast.ops.scan.compiled import CompiledStep, InductorOptions, can_compile
from fxcast.ops.scan.generated import Generated
from fxcast.ops.scan.layouts import Layout, grouped

LAYER = "the step of a loop"
"""In the words of the report."""


def _split(module: GraphModule, varying: list[Node]) -> tuple[GraphModule, GraphModule]:
    """What is computed once from the constants, and the rest. Views and sizes cost nothing."""
    effects = list(filter(graphs.has_effect, module.graph.nodes))
    # A generated kernel can scatter only into what it knows to be zeros.
    zeros = module.graph.find_nodes(op="call_function", target=torch.ops.aten.zeros.default)
    repeated = {*graphs.descendants(module, [*varying, *effects]), *zeros}
    outputs, constants = graphs.results(module), graphs.placeholders(module)[len(varying) :]
    steady = [
        node
        for node in module.graph.nodes
        if node not in repeated
        if node in constants or (graphs.is_tensor(node) and not graphs.is_view(node))
        if node.op != "get_attr"
    ]
    needed = graphs.ancestors([*outputs, *effects], set(steady))
    steady = [node for node in steady if node in needed]
    body = graphs.extract(module, [*varying, *steady], outputs, effects)
    return graphs.extract(module, constants, steady), body


class Settings(NamedTuple):
    inductor: InductorOptions | None
    """Without them, a step that is not fused runs op by op."""
    keeps_draws: bool = True
    """Whether random numbers must be those of eager mode."""
    length: int = 0
    """As it was traced."""
    generates: bool = True


class _OpByOp:
    def __init__(self, body: GraphModule, states: int, rows: int) -> None:
        self._body, self._grouped = body, functools.partial(grouped, states, rows)

    def describe(self) -> str:
        return "op by op"

    def scan(self, arguments: Sequence[Any], length: int, is_reversed: bool) -> list[Tensor]:
        operands = self._grouped(arguments)
        return reference.scan(self._body.forward, length, *operands, is_reversed, new_result)


class Step:
    """From states, one row of each of the rows, and constants, to the next states and outputs."""

    def __init__(
        self,
        module: GraphModule,
        states: int,
        rows: int,
        settings: Settings,
        is_reversed: bool = False,
    ) -> None:
        """`module` is functional and has traced values."""
        given, self.is_reversed = graphs.placeholders(module), is_reversed
        self.grouped = functools.partial(grouped, states, rows)
        """Its arguments as states, rows and constants."""
        self.draws = any(graphs.draws(x) or graphs.is_custom(x) for x in module.graph.nodes)
        self.prologue, self.body = _split(module, given[: states + rows])
        self.layouts, inner = (
            [Layout.of(node.meta["val"]) for node in graphs.placeholders(x)]
            for x in (module, self.body)
        )
        self._steady = inner[states + rows :]
        constants, steady = graphs.placeholders(self.prologue), graphs.results(self.prologue)
        is_idle = set(steady) <= set(constants)
        self._passed_on = list(map(constants.index, steady)) if is_idle else None
        self._routes: list[Generated | CompiledStep | _OpByOp] = [_OpByOp(self.body, states, rows)]
        of_rows = range(states, states + rows)
        if settings.inductor is not None and can_compile(self.body, of_rows):
            self._routes.insert(0, CompiledStep(self.body, states, rows, settings.inductor))
        self.obstacle = self._generate(of_rows, settings) if settings.generates else ""
        """Why no kernel is generated for it."""
        options = settings.inductor, settings.keeps_draws
        self.key = digest(graphs.text_of(module), self.layouts, states, rows, options, is_reversed)
        graphs.forget_values(self.prologue)
        graphs.forget_values(self.body)

    def _generate(self, rows: range, settings: Settings) -> str:
        try:
            self._routes.insert(
                0, Generated(self.body, rows, settings.length, settings.keeps_draws)
            )
        except Unsupported as obstacle:
            return str(obstacle)
        except Exception as error:  # Whatever it was, the other routes can run the step.
            return f"it could not be described ({summary(error)})"
        return ""

    def describe(self) -> str:
        return self._routes[0].describe()

    def _conform(
        self, states: Sequence[Tensor], rows: Sequence[Tensor], constants: Sequence[Any]
    ) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        of_states, of_rows, of_constants = self.grouped(self.layouts)
        if self._passed_on is None:
            steady = self.prologue.forward(*map(Layout.conform, of_constants, constants))
        else:
            steady = [constants[place] for place in self._passed_on]
        return (
            list(map(Layout.conform, of_states, states)),
            list(map(Layout.conform_rows, of_rows, rows)),
            list(map(Layout.conform, self._steady, steady)),
        )

    def scan(self, device: str, length: int, *operands: Sequence[Any]) -> list[Tensor]:
        states, rows, constants = self._conform(*operands)
        arguments = [*states, *rows, *constants]

        def calls() -> fallback.Calls:
            return fallback.Calls("scan", device, LAYER, self.key)

        routes, run = (
            self._routes,
            operator.methodcaller("scan", arguments, length, self.is_reversed),
        )
        if (results := fallback.first_that_works(routes, run, calls)) is None:
            results = fallback.first_that_works(routes[1:], run, calls)
            fallback.detours[calls()] = f"{routes[0].describe()} or {routes[1].describe()}"
        return results

    def allocate(self, length: int, *operands: Sequence[Any]) -> list[Tensor]:
        """The results of `scan` on fake tensors, for which one step is enough."""
        states, rows, constants = self._conform(*operands)
        results = self.body.forward(*states, *(tensor[0] for tensor in rows), *constants)
        stacked = (x.new_empty((length, *x.shape)) for x in results[len(states) :])
        return [*(state.clone() for state in states), *stacked]


def digest(*content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]
