"""What a scan runs for each row: a graph of ATen ops, which Inductor compiles on the first call."""

import collections
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.kernels.reference import scan as reference
from fxcast.ops import fallback
from fxcast.ops.scan import graphs
from fxcast.ops.scan.layouts import Layout
from fxcast.torch_internals import aten_graphs

LAYER = "the step of a loop"
"""In the words of the report."""

InductorOptions = dict[str, Any]
# A step is small. With Inductor's 512, a kernel of 2,048 elements would start threads.
_DEFAULT_OPTIONS = {"cpp.min_chunk_size": 4096}
Boxed = Callable[[list[Any]], Sequence[Tensor]]


def _split(module: GraphModule, varying: list[Node]) -> tuple[GraphModule, GraphModule]:
    """What is computed once from the constants, and the rest. Views and sizes cost nothing."""
    effects = list(filter(graphs.has_effect, module.graph.nodes))
    repeated = graphs.descendants(module, [*varying, *effects])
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


class _OpByOp:
    def __init__(self, body: GraphModule) -> None:
        self._body = body

    def describe(self) -> str:
        return "op by op"

    def function_for(self, arguments: Sequence[Any]) -> Boxed:
        forward = self._body.forward
        return lambda arguments: forward(*arguments)


class _Inductor:
    """Compiles again only for sizes that its code cannot serve, such as a batch of one."""

    def __init__(self, body: GraphModule, layouts: list[Layout], options: InductorOptions) -> None:
        self._body, self._layouts, self._options = body, layouts, options
        self._places = {
            size: (index, dim)
            for index, layout in enumerate(layouts)
            for dim, size in enumerate(layout.sizes)
            if isinstance(size, str)
        }
        self._versions: dict[Hashable, list[aten_graphs.Compiled]] = collections.defaultdict(list)
        self._function_for_sizes = functools.lru_cache(maxsize=1024)(self._find_or_compile)

    def describe(self) -> str:
        return "Inductor"

    def function_for(self, arguments: Sequence[Any]) -> Boxed:
        named = ((arguments[index], dim) for index, dim in self._places.values())
        sizes = tuple(x.shape[dim] if isinstance(x, Tensor) else x for x, dim in named)
        # Inductor builds both into its code, and here no guard of Dynamo's looks after that.
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return self._function_for_sizes(sizes, settings)

    def _find_or_compile(self, sizes: tuple[int, ...], settings: Hashable) -> Boxed:
        versions = self._versions[settings]
        found = next((version for version in versions if version.serves(sizes)), None)
        if found is None:
            versions.append(
                found := aten_graphs.Compiled(self._body, sizes, self._examples, self._options)
            )
        return found.call

    def _examples(self, sizes: Sequence[Any]) -> list[Any]:
        named = dict(zip(self._places, sizes, strict=True))
        return [layout.empty(named) for layout in self._layouts]


class Step:
    """From states, one row of each of the rows, and constants, to the next states and outputs."""

    def __init__(
        self,
        module: GraphModule,
        states: int,
        rows: int,
        options: InductorOptions | None,
        is_reversed: bool = False,
    ) -> None:
        """`module` is functional and has traced values. Without `options` it runs op by op."""
        given, self.is_reversed = graphs.placeholders(module), is_reversed
        self._states, self._rows = states, rows
        self.draws = any(map(graphs.draws, module.graph.nodes))
        self.prologue, self.body = _split(module, given[: states + rows])
        self.layouts, inner = (
            [Layout.of(node.meta["val"]) for node in graphs.placeholders(x)]
            for x in (module, self.body)
        )
        self._steady = inner[states + rows :]
        self._routes: list[_Inductor | _OpByOp] = [_OpByOp(self.body)]
        if options is not None:
            self._routes.insert(0, _Inductor(self.body, inner, _DEFAULT_OPTIONS | options))
        self.key = digest(graphs.text_of(module), self.layouts, states, rows, options, is_reversed)
        for node in (*self.prologue.graph.nodes, *self.body.graph.nodes):
            node.meta.clear()  # Fake values would keep the whole compilation alive.

    def grouped(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """As states, rows and constants."""
        end = self._states + self._rows
        return arguments[: self._states], arguments[self._states : end], arguments[end:]

    def _conform(
        self, states: Sequence[Tensor], rows: Sequence[Tensor], constants: Sequence[Any]
    ) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        layouts = iter(self.layouts)
        states = [next(layouts).conform(x) for x in states]
        rows = [next(layouts).conform_rows(x) for x in rows]
        steady = self.prologue.forward(*(next(layouts).conform(x) for x in constants))
        return states, rows, list(map(Layout.conform, self._steady, steady))

    def scan(self, device: str, length: int, *operands: Sequence[Any]) -> list[Tensor]:
        states, rows, constants = self._conform(*operands)
        first = [*states, *(tensor[0] for tensor in rows), *constants]
        function = fallback.first_that_works(
            self._routes,
            lambda route: route.function_for(first),
            lambda: fallback.Calls("scan", device, LAYER, self.key),
        )
        return reference.scan(function, length, states, rows, constants, self.is_reversed)

    def allocate(self, length: int, *operands: Sequence[Any]) -> list[Tensor]:
        """The results of `scan` on fake tensors, for which one step is enough."""
        states, rows, constants = self._conform(*operands)
        results = self.body.forward(*states, *(tensor[0] for tensor in rows), *constants)
        stacked = (x.new_empty((length, *x.shape)) for x in results[len(states) :])
        return [*(state.clone() for state in states), *stacked]


def digest(*content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]
