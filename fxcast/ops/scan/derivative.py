"""The backward of a scan is a second scan, from the last row to the first.

Its states are the gradients of the states, and the running totals of the constants' gradients.
Its rows are the values that forward kept, and the gradients of the outputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxcast.ops.scan import graphs, saving
from fxcast.ops.scan.joint import Joint
from fxcast.ops.scan.step import Settings, Step, digest

Scan = Callable[..., list[Tensor]]
"""Runs the op, from a step, a length, states, rows and constants."""


def _measure_what_is_at_hand(joint: Joint, at_hand: list[Node]) -> None:
    """Backward reads each size from a tensor that it has anyway, and keeps none for its shape."""
    graph, sym_size = joint.module.graph, torch.ops.aten.sym_size.int
    forward = graphs.ancestors([*joint.results, *joint.effects])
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


def _values_to_keep(joint: Joint, wanted: list[Node], states: int, rows: int) -> list[Node]:
    module, varying = joint.module, joint.arguments[: states + rows]
    draws = filter(graphs.draws, module.graph.nodes)
    repeated = graphs.descendants(module, [*varying, *draws]) - joint.backward
    forward, used = (
        [x for x in module.graph.nodes if x in repeated],
        graphs.ancestors(wanted, repeated),
    )
    choose = functools.partial(saving.cheapest, forward, used & repeated, varying[states:])
    kept = choose()
    # Whoever keeps a state from before each step has it from after each step too.
    pairs = zip(joint.arguments[:states], joint.results, strict=False)
    free = [x for pair in pairs if set(pair) & set(kept) for x in pair if not graphs.is_view(x)]
    return choose(free) if free else kept


class Derivative:
    def __init__(self, joint: Joint, states: int, rows: int, settings: Settings) -> None:
        module, arguments = joint.module, joint.arguments
        self._states, self._result_count = states, len(joint.results)
        self.differentiable = joint.differentiable
        self._carried = [place for place in joint.tangents if place < states]
        self._totals = {place: node.meta["val"].dtype for place, node in joint.totals.items()}
        carried = [*(joint.tangents[i] for i in self._carried), *joint.totals.values()]
        tangents = [node for place, node in joint.tangents.items() if place >= states]
        updates = [joint.gradients[place] for place in (*self._carried, *self._totals)]
        of_rows = {i: node for i, node in joint.gradients.items() if states <= i < states + rows}
        stacks = [*of_rows.values(), *(node for _, *pair in joint.factors for node in pair)]

        _measure_what_is_at_hand(joint, [*arguments[states + rows :], *tangents, *carried])
        kept = _values_to_keep(joint, [*updates, *stacks], states, rows)
        later = {joint.results[i]: i for i in range(states) if arguments[i] in kept}
        later = {node: i for node, i in later.items() if node in kept and node not in arguments}
        kept = [node for node in kept if node not in later]
        saved = [node for node in kept if node not in arguments[states:]]
        # An argument that is only there for its gradient need not even be computed.
        read = graphs.ancestors([*joint.results, *saved, *joint.effects])
        self._read = [i for i, node in enumerate(arguments) if i < states or node in read]
        given = [arguments[i] for i in self._read]
        forward = graphs.extract(module, given, [*joint.results, *saved], joint.effects)
        self.forward = Step(
            forward, states, sum(i < states + rows for i in self._read[states:]), settings
        )

        own_rows = [*kept, *later, *tangents]
        needed = graphs.ancestors([*updates, *stacks], set(own_rows))
        constants = [node for node in arguments[states + rows :] if node in needed]
        outputs = [node for node in dict.fromkeys(stacks) if node not in own_rows]
        backward = graphs.extract(module, [*carried, *own_rows, *constants], [*updates, *outputs])
        self.backward = Step(backward, len(carried), len(own_rows), settings, is_reversed=True)

        # Places among forward's arguments, followed by what it stacks for backward.
        place_of = {node: i for i, node in enumerate([*arguments, *saved])}.__getitem__
        self._kept, self._constants = list(map(place_of, kept)), list(map(place_of, constants))
        self._later = [(state, kept.index(arguments[state])) for state in later.values()]
        # Places among backward's outputs, followed by its rows.
        place_of = {node: i for i, node in enumerate([*outputs, *own_rows])}.__getitem__
        self._of_rows = {row: place_of(node) for row, node in of_rows.items()}
        self._factors = [(x, place_of(grad), place_of(input)) for x, grad, input in joint.factors]
        self.key = digest(
            self.forward.key,
            self.backward.key,
            [self.differentiable, self._totals, self._kept, self._later, self._constants],
            self._read,
            [self._of_rows, [(x.weight, x.is_input_first, i, j) for x, i, j in self._factors]],
        )

    def run_forward(
        self, scan: Scan, length: int, arguments: Sequence[Any]
    ) -> tuple[list[Tensor], list[Any]]:
        """The scan's results, and what `run_backward` needs."""
        results = scan(
            self.forward, length, *self.forward.grouped([arguments[i] for i in self._read])
        )
        pool = [*arguments, *results[self._result_count :]]
        saved = [
            *(pool[place] for place in self._kept),
            *(results[state].clone() for state, _ in self._later),
            *(pool[place] for place in (*self._constants, *self._totals)),
        ]
        return results[: self._result_count], saved

    def run_backward(
        self, scan: Scan, length: int, saved: Sequence[Any], grads: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """The gradients by the place of their argument."""
        items = iter(saved)
        rows = [next(items) for _ in self._kept]
        rows += [torch.cat([rows[earlier], next(items)[None]])[1:] for _, earlier in self._later]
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
