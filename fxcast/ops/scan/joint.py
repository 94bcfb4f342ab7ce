"""Trace a step together with its backward, so that autograd and the user's own backwards apply."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcast.kernels.reference import wide_dtype
from fxcast.ops.scan import graphs
from fxcast.ops.scan.layouts import in_order, order_of
from fxcast.torch_internals import aten, aten_graphs, dispatcher


class Product(NamedTuple):
    """With a weight whose gradient is left out of the step, and is one product over all steps."""

    weight: int
    """Its place among the step's arguments."""
    is_input_first: bool
    """Whether the weight is `[inputs, outputs]`, as in `x @ weight`, and not as in `linear`."""
    multiply: Callable[[Tensor, Tensor], Tensor]
    """Gives `[outputs, inputs]` from the stacked gradients of the result and the stacked inputs."""


class Body(NamedTuple):
    """A step at the level of torch's functions."""

    function: Callable[..., Sequence[Tensor]]
    """Gives the next states, the outputs, and then the input and the result of each product."""
    arguments: list[Any]
    """Fake states, rows, constants and sizes. They say which gradients are wanted."""
    states: int
    rows: int
    outputs: list[Tensor]
    """Fake too."""
    products: Sequence[Product] = ()


@dataclasses.dataclass
class Joint:
    """The nodes of one graph. The keys are places among the step's arguments or results."""

    module: GraphModule
    arguments: list[Node]
    results: list[Node]
    tangents: dict[int, Node]
    """The gradient that each result is given."""
    totals: dict[int, Node]
    """Each constant's gradient so far."""
    gradients: dict[int, Node]
    """Of the arguments. That of a constant is its next total."""
    factors: list[tuple[Product, Node, Node]]
    """Each with its result's gradient and its input."""
    differentiable: list[int]
    """The results that require grad."""
    wanted: list[int]
    """The arguments that require grad, whether or not they get one."""

    @property
    def backward(self) -> set[Node]:
        return graphs.descendants(self.module, [*self.tangents.values(), *self.totals.values()])

    @property
    def effects(self) -> list[Node]:
        """Those of forward."""
        backward = self.backward
        return [x for x in self.module.graph.nodes if graphs.has_effect(x) and x not in backward]


def stand_in(traced: Any, requires_grad: bool = False, dtype: torch.dtype | None = None) -> Any:
    """A dense fake tensor with memory of its own and no history."""
    if not isinstance(traced, Tensor):
        return traced
    with traced.fake_mode:  # type: ignore[attr-defined]
        order, dtype = order_of(traced), dtype or traced.dtype
        empty = torch.empty_permuted(traced.shape, order, dtype=dtype, device=traced.device)
    return empty.requires_grad_(requires_grad)


def _total_for(constant: Tensor) -> Tensor:
    return stand_in(constant, dtype=None if constant.is_complex() else wide_dtype(constant))


def _like(tensor: Tensor, state: Tensor) -> Tensor:
    if (tensor.shape, tensor.dtype, tensor.device) != (state.shape, state.dtype, state.device):
        raise NotImplementedError("a state changes its shape, dtype or device")
    return in_order(tensor, order_of(state))


def _take(items: Iterator[Any], like: Iterable[Any]) -> list[Any]:
    return [next(items) for _ in like]


class _Tracer:
    def __init__(self, body: Body, arguments: list[Any]) -> None:
        self.body, self.arguments = body, arguments
        self.results = [*arguments[: body.states], *body.outputs]
        self.wanted = [i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)]
        self.sources = [i for i in self.wanted if all(i != x.weight for x in body.products)]
        self.carried = [i for i in self.sources if i < body.states]
        self.summed = [i for i in self.sources if i >= body.states + body.rows]
        self.differentiable: list[int] = []

    def trace(self) -> Joint:
        totals = [_total_for(self.arguments[i]) for i in self.summed]
        examples = [*self.arguments, *map(stand_in, self.results), *totals]
        module = aten_graphs.trace(self._joint, examples)
        _drop_aliases(module)
        _store_zeros(module)
        given, found = iter(graphs.placeholders(module)), iter(graphs.results(module))
        arguments, tangents = _take(given, self.arguments), _take(given, self.results)
        results = _take(found, self.results)
        gradients = {place: node for place in self.sources if (node := next(found))}
        factors = [(product, next(found), next(found)) for product in self.body.products]
        return Joint(
            module,
            arguments,
            results,
            {place: tangents[place] for place in sorted({*self.carried, *self.differentiable})},
            {i: total for i, total in zip(self.summed, given, strict=True) if i in gradients},
            gradients,
            [(product, grad, input) for product, grad, input in factors if grad],
            self.differentiable,
            self.wanted,
        )

    def _joint(self, *examples: Any) -> list[Tensor | None]:
        given, count, end = iter(examples), self.body.states, len(self.results)
        arguments, tangents = _take(given, self.arguments), _take(given, self.results)
        computed = self.body.function(*arguments)
        results, inputs, products = computed[:end], computed[end::2], computed[end + 1 :: 2]
        self.differentiable = [i for i, result in enumerate(results) if result.requires_grad]
        with dispatcher.without_autocast():
            sources = [*(arguments[i] for i in self.sources), *products]
            found = iter(_gradients(results, tangents, sources))
            grads = dict(zip(self.sources, _take(found, self.sources), strict=True))
            for i in self.carried:
                grad = torch.zeros_like(tangents[i]) if grads[i] is None else grads[i]
                grads[i] = _like(grad, tangents[i])
            for i, total in zip(self.summed, given, strict=True):
                grads[i] = None if grads[i] is None else _like(total + grads[i], total)
            factors = itertools.chain(*zip(found, inputs, strict=True))
            states = map(_like, results, arguments[:count])
            return [*states, *results[count:], *grads.values(), *factors]


def _gradients(
    results: Sequence[Tensor], tangents: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(results, tangents, strict=True) if pair[0].requires_grad]
    wanted = [source for source in sources if source.requires_grad]
    if not pairs or not wanted:
        return [None] * len(sources)
    outputs, grads = zip(*pairs, strict=True)
    # Anomaly detection would look for NaN in fake tensors.
    with dispatcher.without_nan_check():
        found = iter(torch.autograd.grad(outputs, wanted, grads, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]


def _drop_aliases(module: GraphModule) -> None:
    """They only mattered to autograd."""
    for node in list(module.graph.nodes):
        if aten.operator_name(node.target) in ("aten::alias", "aten::detach"):
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)


def _store_zeros(module: GraphModule) -> None:
    """Forward mode makes zeros that have no memory for a kernel to read."""
    for node in module.graph.nodes:
        if aten.operator_name(node.target) == "aten::_efficientzerotensor":
            node.target = torch.ops.aten.zeros.default


def trace(body: Body) -> Joint:
    """A state needs a gradient if any step gives it one, so this may take more than one try."""
    carried = set[int]()
    while True:
        arguments = [
            stand_in(x, i in carried or getattr(x, "requires_grad", False))
            for i, x in enumerate(body.arguments)
        ]
        tracer = _Tracer(body, arguments)
        joint = tracer.trace()
        missed = {i for i in tracer.differentiable if i < body.states} - set(tracer.carried)
        if not missed:
            return joint
        carried |= missed
