"""The parts of a step that torch computes before a generated kernel runs."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast import formats
from fxcast.kernels.scan import aten_products, values
from fxcast.kernels.scan.inputs import stacked
from fxcast.kernels.scan.program import Unsupported
from fxcast.kernels.scan.translate import rule_name
from fxcast.ops.scan import graphs, peak
from fxcast.ops.scan.layouts import in_order, order_of
from fxcast.torch_internals import aten_graphs, dispatcher, fakes

MOST_GROWTH = 8
"""Of a value that is computed for all steps at once, over the largest that a step takes or gives.

An LSTM's gates are 4 times its state, and two of them run side by side.
"""


def _changing(module: GraphModule, arguments: int, others: Iterable[Node] = ()) -> set[Node]:
    """What depends on a draw, a peak, the first `arguments` or `others`, beyond their sizes."""
    found = {*graphs.placeholders(module)[:arguments], *others}
    for node in module.graph.nodes:
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        follows = not is_size and not found.isdisjoint(node.all_input_nodes)
        if follows or graphs.draws(node) or node.target is peak.op:
            found.add(node)
    return found


def _copy(like: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`vmap` has no rule for ATen's, which any write to a part of a tensor becomes."""
    everywhere = torch.ones_like(like, dtype=torch.bool)  # The result gets its strides.
    return torch.where(everywhere, source.to(like), like)


class _Part:
    """Some of a step's nodes, as a function of those of its arguments that they need."""

    def __init__(self, module: GraphModule, results: Sequence[Node], rows: range) -> None:
        given, needed = graphs.placeholders(module), graphs.ancestors(results)
        self._places = [place for place, node in enumerate(given) if node in needed]
        self._are_rows = [place in rows for place in self._places]
        self._module = graphs.extract(module, [given[place] for place in self._places], results)
        graphs.forget_values(self._module)

    def for_step(self, arguments: Sequence[Any], step: int = 0) -> list[Tensor]:
        pairs = zip(self._places, self._are_rows, strict=True)
        given = (arguments[i][step] if is_row else arguments[i] for i, is_row in pairs)
        return self._module.forward(*given)


class _EachStep(_Part):
    """The same for all steps: at once if `vmap` can, and else in turn."""

    def __init__(self, module: GraphModule, results: Sequence[Node], rows: range) -> None:
        super().__init__(module, results, rows)
        graph = self._module.graph
        if copies := graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
            for node in copies:
                node.target = _copy
            self._module.recompile()
        given = itertools.compress(graphs.placeholders(self._module), self._are_rows)
        ops = [node.target for node in graphs.descendants(self._module, list(given))]
        self._may_batch = not any(map(dispatcher.lacks_batching_rule, ops))

    def stacked(self, arguments: Sequence[Any], length: int) -> list[Tensor]:
        if not any(self._are_rows):
            return [x.expand(length, *x.shape) for x in self.for_step(arguments)]
        if self._may_batch:
            dims = tuple(0 if is_row else None for is_row in self._are_rows)
            # Some rules refuse a mask or an open slice. The step's own errors come again below.
            with contextlib.suppress(RuntimeError), dispatcher.allowing_vmap():
                return torch.vmap(self._module.forward, dims)(*(arguments[i] for i in self._places))
        steps = [self.for_step(arguments, step) for step in range(length)]
        self._may_batch = False
        return list(map(torch.stack, zip(*steps, strict=True)))


def _is_integer(node: Node) -> bool:
    return graphs.is_tensor(node) and values.is_integer(node.meta["val"].dtype)


def _size(node: Node) -> int:
    return fakes.size_hint(node.meta["val"].numel()) if graphs.is_tensor(node) else 0


def _is_real(node: Node) -> bool:
    return graphs.is_tensor(node) and node.meta["val"].is_floating_point()


def _from_large_values(body: GraphModule, rows: range) -> list[Node]:
    """Real values that read what is too large to hold for all steps, as a loss reads its logits."""
    ends = [*graphs.placeholders(body)[: rows.stop], *graphs.results(body)]
    limit = MOST_GROWTH * max(map(_size, ends))
    large = (x for x in _changing(body, rows.stop) if _is_real(x) and _size(x) > limit)
    readers = (reader for node in large for reader in node.users if _is_real(reader))
    return [x for x in readers if any(map(_is_integer, x.all_input_nodes))]


def _from_integers(body: GraphModule, rows: range) -> list[Node]:
    """What follows from integers in the rows, such as a mask. A kernel would round those."""
    late = _changing(body, rows.start, _from_large_values(body, rows))
    early = [
        node
        for node in body.graph.nodes
        if node.op == "call_function" and node not in late and graphs.is_tensor(node)
        if not graphs.is_view(node) and any(map(_is_integer, (node, *node.all_input_nodes)))
    ]
    used = graphs.ancestors(graphs.results(body), set(early))
    return [node for node in early if node in used]


def with_losses_opened(body: GraphModule) -> GraphModule:
    """The count of a loss's targets can then be taken first. In a kernel it would tie the rows."""
    loss = torch.ops.aten.nll_loss_forward.default
    if not body.graph.find_nodes(op="call_function", target=loss):
        return body
    return aten_graphs.decompose(body, aten_graphs.decompositions(lambda op: op is loss))


class FurtherRows:
    """What follows from integers is computed for all steps first, and put after the step's rows.

    An output that is one of those integers is then complete, and stays out of the kernel.
    """

    def __init__(self, body: GraphModule, rows: range) -> None:
        self.nodes, results = _from_integers(body, rows), graphs.results(body)
        self._part, self._end = _EachStep(body, self.nodes, rows), rows.stop
        self._orders = [stacked(order_of(x.meta["val"])) for x in self.nodes]
        self._outputs = {
            place: rows.stop + self.nodes.index(node)
            for place, node in enumerate(results)
            if place >= rows.start and node in self.nodes and _is_integer(node)
        }
        self.other_results = [x for place, x in enumerate(results) if place not in self._outputs]
        if not self.other_results:
            raise Unsupported("it computes only with integers")

    def added_to(self, arguments: Sequence[Any], length: int) -> Sequence[Any]:
        if not self._orders:
            return arguments
        rows = map(in_order, self._part.stacked(arguments, length), self._orders)
        return [*arguments[: self._end], *rows, *arguments[self._end :]]

    def all_results(self, others: list[Tensor], arguments: Sequence[Any]) -> list[Tensor]:
        """From the kernel's results, and the arguments that `added_to` gave."""
        for place, row in self._outputs.items():
            others.insert(place, arguments[row].clone(memory_format=torch.contiguous_format))
        return others


class Indices:
    """A kernel compares an index with each position, so it would pass over one out of range."""

    def __init__(self, module: GraphModule, rows: range) -> None:
        late, indices, self._sizes = _changing(module, rows.start), [], list[int]()
        for node in module.graph.nodes:
            if (name := rule_name(node.target)) in ("gather", "scatter", "scatter_add"):
                operands: Any = node.args
                indexed, dim, index = operands[:3]
                size = (indexed.meta["val"].shape or [1])[dim]
                if index not in late and isinstance(size, int):
                    indices.append(index)
                    self._sizes.append(size)
                elif name != "scatter":  # The derivative of `max` scatters to the places it found.
                    origin = aten_graphs.origin_of(node)
                    raise Unsupported(f"it has {origin} whose places or range are not known first")
        self._part = _EachStep(module, indices, rows) if indices else None

    def check(self, arguments: Sequence[Any], length: int) -> None:
        found = self._part.stacked(arguments, length) if self._part else []
        for index, size in zip(found, self._sizes, strict=True):
            index.new_empty(size).index_select(0, index.flatten())  # Raises, as torch would.


class Weights:
    """The operands of products that are the same at each step, each as `[depth, columns]`."""

    def __init__(self, module: GraphModule, rows: range) -> None:
        changing, weights = _changing(module, rows.stop), list[Any]()
        self.places = dict[str, tuple[int, int]]()
        """By the name of a product: the operand that is its weight, and that weight's place."""
        self._transposes = list[bool]()
        for node in module.graph.nodes:
            choices = aten_products.WEIGHTS.get(rule_name(node.target) or "", {})
            operand = next((i for i in choices if node.args[i] not in changing), None)
            if operand is not None:
                self.places[node.name] = operand, len(weights)
                self._transposes.append(choices[operand])
                weights.append(node.args[operand])
        self._part = _Part(module, weights, rows)

    def among(self, arguments: Sequence[Any]) -> list[Tensor]:
        pairs = zip(self._part.for_step(arguments), self._transposes, strict=True)
        return [formats.transposed(x) if is_transposed else x for x, is_transposed in pairs]
