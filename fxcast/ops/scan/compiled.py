"""The route on which Inductor compiles a step once, and Python calls it for each row.

The compiled code gets whole rows and stacks, and the number of the step. So it writes each output
where it belongs, and no tensor is made for a row.
"""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.kernels.cpu.native import new_result
from fxcast.ops.scan import graphs, peak, small_convolutions
from fxcast.ops.scan.layouts import Layout, grouped
from fxcast.torch_internals import aten, aten_graphs

InductorOptions = dict[str, Any]

# torch takes a symbolic size to be at least 2, so the steps are numbered from there.
_FIRST = 2
# At an offset of 0 torch takes shortcuts that hold for no other step. What it makes for an inner
# step holds at 0 too, though a guard may say that the offset is not 0.
_TRACED_STEP = 2


class _Call(NamedTuple):
    code: aten_graphs.Compiled
    outputs: list[tuple[tuple[int, ...], Tensor]]
    """The shape of each, and a tensor of its dtype and device."""


def _is_inductors_own(node: Node) -> bool:
    return (
        not graphs.is_tensor(node)
        or node.op != "call_function"
        or graphs.is_view(node)
        or torch.Tag.pointwise in getattr(node.target, "tags", ())
    )


def _default_options(body: GraphModule, layouts: Sequence[Layout]) -> InductorOptions:
    # They check the strides that ATen's kernels return, and cost more than a small op.
    options: InductorOptions = {"size_asserts": not all(map(_is_inductors_own, body.graph.nodes))}
    if all(x.dtype != torch.float64 for x in layouts):
        # With Inductor's 512, a kernel of 2,048 elements would start threads. Only in float64 is
        # that enough work for them.
        options["cpp.min_chunk_size"] = 4096
    elif any(x.meta["val"].dtype == torch.bool for x in graphs.results(body)):
        # ATen's vectors take 12 ns an element to store a comparison of float64, on Zen 3.
        options["cpp.simdlen"] = 1
    return options


def can_compile(body: GraphModule, rows: range) -> bool:
    """Inductor would count the offset of an `as_strided` from the first row, even in a copy."""
    from_rows = graphs.descendants(body, graphs.placeholders(body)[rows.start : rows.stop])
    return not any("as_strided" in (aten.operator_name(node.target) or "") for node in from_rows)


def _aligned(argument: Any) -> Any:
    """Or Inductor's code for a GPU would copy all of it at each step."""
    is_off = isinstance(argument, Tensor) and not argument.is_cpu and argument.data_ptr() % 16
    return argument.clone() if is_off else argument


def _serves(code: aten_graphs.Compiled, sizes: Sequence[int]) -> bool:
    """`sizes` start with the length."""
    return all(code.serves((_FIRST + index, *sizes)) for index in (1, sizes[0] - 1))


class CompiledStep:
    """Compiles again only for sizes that its code cannot serve, such as a batch of one."""

    def __init__(self, body: GraphModule, states: int, rows: int, options: InductorOptions) -> None:
        self._body, self._states = body, states
        self._grouped = functools.partial(grouped, states, rows)
        self._layouts = [Layout.of(node.meta["val"]) for node in graphs.placeholders(body)]
        self._options = _default_options(body, self._layouts) | options
        sizes = (size for layout in self._layouts for size in layout.sizes)
        self._names = list(dict.fromkeys(size for size in sizes if isinstance(size, str)))
        self._versions: dict[Hashable, list[aten_graphs.Compiled]] = collections.defaultdict(list)
        self._call_for = functools.lru_cache(maxsize=1024)(self._find_or_compile)

    def describe(self) -> str:
        return "Inductor"

    def scan(self, arguments: Sequence[Any], length: int, is_reversed: bool) -> list[Tensor]:
        shapes = tuple(x.shape if isinstance(x, Tensor) else (x,) for x in arguments)
        # Inductor builds both into its code, and here no guard of Dynamo's looks after that.
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        code, outputs = self._call_for(shapes, length, settings)
        stacks = [new_result(like, (length, *shape)) for shape, like in outputs]
        call, states = code.call, arguments[: self._states]
        others = [*map(_aligned, arguments[self._states :]), *stacks]
        for number in range(_FIRST, _FIRST + length)[:: -1 if is_reversed else 1]:
            states = call([number, *states, *others])
        return [*(state.clone() for state in states), *stacks]

    def _step(self, number: int, *arguments: Any) -> list[Tensor]:
        index, count = number - _FIRST, len(self._layouts)
        results = self._results_at(index, arguments[:count])
        for stack, output in zip(arguments[count:], results[self._states :], strict=True):
            stack.select(0, index).copy_(output)
        return list(results[: self._states])

    def _results_at(self, index: int, arguments: Sequence[Any]) -> Sequence[Tensor]:
        states, rows, constants = self._grouped(arguments)
        return self._body.forward(*states, *(x.select(0, index) for x in rows), *constants)

    def _examples(self, symbols: Sequence[Any]) -> list[Any]:
        number, length, *sizes = symbols
        named = dict(zip(self._names, sizes, strict=True))
        states, rows, constants = self._grouped(self._layouts)
        layouts = [*states, *(row.stacked("length") for row in rows), *constants]
        arguments = [layout.empty(named | {"length": length}) for layout in layouts]
        outputs = self._results_at(0, arguments)[self._states :]
        return [number, *arguments, *(x.new_empty((length, *x.shape)) for x in outputs)]

    def _named_sizes(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """The compiled code may not check them, and would read past a tensor's end."""
        found: dict[int | str, int] = {}
        for layout, shape in zip(self._layouts, shapes, strict=True):
            for size, given in zip(reversed(layout.sizes), reversed(shape), strict=False):
                if given != (size if isinstance(size, int) else found.setdefault(size, given)):
                    raise RuntimeError(f"scan: the step cannot take the shapes {shapes}")
        return [found[name] for name in self._names]

    def _compile(self, sizes: Sequence[int]) -> aten_graphs.Compiled:
        opened: dict[Any, Any] = {peak.op: peak.plain}
        if all(x.device is None or x.device.type == "cpu" for x in self._layouts):
            opened |= small_convolutions.DECOMPOSITIONS
        sizes = _FIRST + _TRACED_STEP, *sizes
        return aten_graphs.Compiled(self._step, sizes, self._examples, self._options, opened)

    def _find_or_compile(
        self, shapes: Sequence[Sequence[int]], length: int, settings: Hashable
    ) -> _Call:
        sizes = max(length, _TRACED_STEP + 2), *self._named_sizes(shapes)
        versions = self._versions[settings]
        code = next((version for version in versions if _serves(version, sizes)), None)
        if code is None:
            if not _serves(code := self._compile(sizes), sizes):
                raise RuntimeError("Inductor's code holds for only some of the steps")
            versions.append(code)
        outputs = [
            (code.at((_FIRST, *sizes), x.shape[1:]), torch.empty(0, dtype=x.dtype, device=x.device))
            for x in code.examples[1 + len(self._layouts) :]
        ]
        return _Call(code, outputs)
