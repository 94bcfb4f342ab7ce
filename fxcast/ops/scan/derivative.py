"""The backward of a scan is a second scan, from the last row to the first.

Its states are the gradients of the states, and the running totals of the constants' gradients.
Its rows are the values that forward kept, and the gradients of the outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxcast.ops.scan import graphs, saving
from fxcast.ops.scan.joint import Joint
from fxcast.ops.scan.step import InductorOptions, Step, digest

Scan = Callable[[Step, int, Sequence[Tensor], Sequence[Tensor], Sequence[Any]], list[Tensor]]


def forward_effects(joint: Joint) -> list[Node]:
    backward = graphs.descendants(joint.module, [*joint.tangents.values(), *joint.totals.values()])
    return [x for x in joint.module.graph.nodes if graphs.has_effect(x) and x not in backward]


def _measure_what_is_at_hand(joint: Joint, forward: set[Node], at_hand: list[Node]) -> None:
    """Backward reads each size from a tensor that it has anyway, and keeps none for its shape."""
    graph, sym_size = joint.module.graph, torch.ops.aten.sym_size.int
    places = {
        str(size): (node, dim)
        for node in filter(graphs.is_tensor, at_hand)
        for dim, size in enumerate(node.meta["val"].shape)
    }
    for node in graph.find_nodes(op="call_function", target=sym_size):
        if place := places.get(str(node.meta["val"])):
            with graph.inserting_after(node):
                own = graph.call_function(sym_size, place)
            own.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(own, lambda user: user not in forward)


class Derivative:
    def __init__(
        self, joint: Joint, states: int, rows: int, options: InductorOptions | None
    ) -> None:
        module, arguments, effects = joint.module, joint.arguments, forward_effects(joint)
        self._states, self._rows, self._results = states, rows, len(joint.results)
        self.differentiable = list(joint.tangents)
        self._carried = [place for place in joint.tangents if place < states]
        self._totals = {place: node.meta["val"].dtype for place, node in joint.totals.items()}
        carried = [*(joint.tangents[i] for i in self._carried), *joint.totals.values()]
        tangents = [node for place, node in joint.tangents.items() if place >= states]
        updates = [joint.gradients[place] for place in (*self._carried, *self._totals)]
        of_rows = {i: node for i, node in joint.gradients.items() if states <= i < states + rows}
        wanted = [*of_rows.values(), *(node for _, *pair in joint.factors for node in pair)]

        forward = graphs.ancestors([*joint.results, *effects])
        constants = arguments[states + rows :]
        _measure_what_is_at_hand(joint, forward, [*constants, *tangents, *carried])
        kept = self._choose(joint, [*carried, *tangents], [*updates, *wanted])
        # A state that is kept both before and after its step is stacked once.
        later = {joint.results[i]: i for i in range(states) if arguments[i] in kept}
        later = {x: i for x, i in later.items() if x in kept and x not in arguments}
        stacked = [x for x in kept if x not in later and x not in arguments[states:]]
        self.forward = Step(
            graphs.extract(module, arguments, [*joint.results, *stacked], effects),
            states,
            rows,
            options,
        )

        needed = graphs.ancestors([*updates, *wanted], set(kept))
        constants = [node for node in constants if node in needed]
        kept = [*(node for node in kept if node not in later), *later]
        outputs = [x for x in dict.fromkeys(wanted) if x not in (*kept, *tangents)]
        inputs = [*carried, *kept, *tangents, *constants]
        self.backward = Step(
            graphs.extract(module, inputs, [*updates, *outputs]),
            len(carried),
            len(kept) + len(tangents),
            options,
            is_reversed=True,
        )

        # Places in the forward's arguments followed by its results.
        places = {node: i for i, node in enumerate(arguments)}
        places |= {x: len(arguments) + self._results + i for i, x in enumerate(stacked)}
        self._kept = [places[node] for node in kept if node not in later]
        self._later = [(state, kept.index(arguments[state])) for state in later.values()]
        self._constants = [places[node] for node in constants]
        # Places in the backward's outputs followed by its rows.
        place_of = [*outputs, *kept, *tangents].index
        self._of_rows = {row: place_of(node) for row, node in of_rows.items()}
        self._factors = [(x, place_of(grad), place_of(input)) for x, grad, input in joint.factors]
        self.key = digest(
            self.forward.key,
            self.backward.key,
            [self.differentiable, self._totals, self._kept, self._later, self._constants],
            [self._of_rows, [(x.weight, x.is_input_first, i, j) for x, i, j in self._factors]],
        )

    def _choose(self, joint: Joint, given: list[Node], wanted: list[Node]) -> list[Node]:
        module, states = joint.module, self._states
        varying = joint.arguments[: states + self._rows]
        backward = graphs.descendants(module, given)
        repeated = graphs.descendants(module, [*varying, *filter(graphs.draws, module.graph.nodes)])
        forward = [node for node in module.graph.nodes if node in repeated - backward]
        used = graphs.ancestors(wanted, set(forward))
        needed = [node for node in forward if node in used]
        kept = saving.cheapest(forward, needed, varying[states:])
        pairs = zip(joint.arguments[:states], joint.results, strict=False)
        free = [x for pair in pairs if any(x in kept for x in pair) for x in pair]
        free = [node for node in free if not graphs.is_view(node)]
        return saving.cheapest(forward, needed, varying[states:], free) if free else kept

    def run_forward(
        self, scan: Scan, length: int, arguments: Sequence[Any]
    ) -> tuple[list[Tensor], list[Any]]:
        """The scan's results, and what `run_backward` needs."""
        states, end = self._states, self._states + self._rows
        results = scan(
            self.forward, length, arguments[:states], arguments[states:end], arguments[end:]
        )
        pool = [*arguments, *results]
        saved = [
            *(pool[place] for place in self._kept),
            *(results[state].clone() for state, _ in self._later),
            *(pool[place] for place in (*self._constants, *self._totals)),
        ]
        return results[: self._results], saved

    def run_backward(
        self, scan: Scan, length: int, saved: Sequence[Any], grads: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """The gradients by the place of their argument."""
        items = iter(saved)
        rows = [next(items) for _ in self._kept]
        rows += [torch.cat([rows[earlier][1:], next(items)[None]]) for _, earlier in self._later]
        rows += [grads[place] for place in self.differentiable if place >= self._states]
        constants = [next(items) for _ in self._constants]
        states = [grads[place] for place in self._carried]
        states += [torch.zeros_like(next(items), dtype=dtype) for dtype in self._totals.values()]
        results = scan(self.backward, length, states, rows, constants)
        found = dict(zip((*self._carried, *self._totals), results, strict=False))
        pool = [*results[len(states) :], *rows]
        found |= {row: pool[place] for row, place in self._of_rows.items()}
        for product, grad, input in self._factors:
            term = product.multiply(pool[grad], pool[input])
            term = term.t() if product.is_input_first else term
            found[product.weight] = (
                found[product.weight] + term if product.weight in found else term
            )
        return found
