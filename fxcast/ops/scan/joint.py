"""Trace a step together with its backward, so that autograd and the user's own backwards apply."""

import dataclasses
from collections.abc import Callable, Sequence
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

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        return self.function(*arguments)[: self.states + len(self.outputs)]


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


def stand_in(traced: Any, requires_grad: bool = False, dtype: torch.dtype | None = None) -> Any:
    """A dense fake tensor with memory of its own and no history."""
    if not isinstance(traced, Tensor):
        return traced
    with traced.fake_mode:  # type: ignore[attr-defined]
        options = {"dtype": dtype or traced.dtype, "device": traced.device}
        empty = torch.empty_permuted(traced.shape, order_of(traced), **options)  # type: ignore[arg-type]
    return empty.requires_grad_(requires_grad)


def _total_dtype(constant: Tensor) -> torch.dtype:
    return constant.dtype if constant.is_complex() else wide_dtype(constant)


def _like(tensor: Tensor, state: Tensor) -> Tensor:
    if (tensor.shape, tensor.dtype, tensor.device) != (state.shape, state.dtype, state.device):
        raise NotImplementedError("a state changes its shape, dtype or device")
    return in_order(tensor, order_of(state))


class _Tracer:
    def __init__(self, body: Body, arguments: list[Any]) -> None:
        self.body, self.arguments = body, arguments
        self.wanted = [i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)]
        self.wanted = [i for i in self.wanted if all(i != x.weight for x in body.products)]
        self.carried = [i for i in self.wanted if i < body.states]
        self.summed = [i for i in self.wanted if i >= body.states + body.rows]
        self.likes = [*arguments[: body.states], *body.outputs]
        self.differentiable: list[int] = []

    def trace(self) -> Joint:
        tangents = [stand_in(x) for x in self.likes]
        totals = [
            stand_in(x, dtype=_total_dtype(x)) for x in map(self.arguments.__getitem__, self.summed)
        ]
        module = aten_graphs.trace(self._joint, [*self.arguments, *tangents, *totals])
        _drop_aliases(module)
        given, results = iter(graphs.placeholders(module)), iter(graphs.results(module))
        arguments, tangents = [next(given) for _ in self.arguments], [next(given) for _ in tangents]
        forward = [next(results) for _ in self.likes]
        gradients = {place: node for place in self.wanted if (node := next(results))}
        factors = [(product, next(results), next(results)) for product in self.body.products]
        return Joint(
            module,
            arguments,
            forward,
            {place: tangents[place] for place in sorted({*self.carried, *self.differentiable})},
            {i: total for i, total in zip(self.summed, given, strict=True) if i in gradients},
            gradients,
            [factor for factor in factors if factor[1]],
        )

    def _joint(self, *given: Any) -> list[Tensor | None]:
        body, count, end = self.body, len(self.arguments), len(self.likes)
        arguments, tangents, totals = (
            given[:count],
            given[count : count + end],
            given[count + end :],
        )
        computed = body.function(*arguments)
        results, inputs, products = computed[:end], computed[end::2], computed[end + 1 :: 2]
        self.differentiable = [i for i, result in enumerate(results) if result.requires_grad]
        sources = [*(arguments[i] for i in self.wanted), *products]
        with dispatcher.without_autocast():
            found = _gradients(results, tangents, sources)
            by_place = dict(zip(self.wanted, found, strict=False))
            for i in self.carried:
                grad = by_place[i]
                by_place[i] = _like(
                    torch.zeros_like(tangents[i]) if grad is None else grad, tangents[i]
                )
            for i, total in zip(self.summed, totals, strict=True):
                if (grad := by_place[i]) is not None:
                    by_place[i] = _like(total + grad, total)
            states = map(_like, results, arguments[: body.states])
            factors = (
                x for pair in zip(found[len(self.wanted) :], inputs, strict=True) for x in pair
            )
            return [*states, *results[body.states :], *by_place.values(), *factors]


def _gradients(
    results: Sequence[Tensor], tangents: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(results, tangents, strict=True) if pair[0].requires_grad]
    wanted = [source for source in sources if source.requires_grad]
    if not pairs or not wanted:
        return [None] * len(sources)
    outputs, grads = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, grads, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]


def _drop_aliases(module: GraphModule) -> None:
    """They only mattered to autograd."""
    for node in list(module.graph.nodes):
        if aten.operator_name(node.target) in ("aten::alias", "aten::detach"):
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)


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
