"""Run a stack of recurrent layers on one of several routes, chosen when the call is made.

What a route keeps for backward has a size that a traced graph cannot know, so autograd saves a
token in its place. The token keeps a tape alive for as long as its storage lives. A backward that
finds no tape, as after offloading, runs forward again.

A compiler cannot see the tape, and reuses memory that it believes dead. So a tape never reads
memory that the op was given or has returned: backward gets those tensors again, from autograd.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Gradients, Layer, Needs
from fxcast.kernels.reference import rnn as reference
from fxcast.ops import fallback
from fxcast.torch_internals import dispatcher, inductor

Tape = Callable[[Layer, Tensor | None, Tensors, Needs, bool], Gradients]
"""Takes the stack, its output if autograd saved that, the results' gradients, what is wanted, and
whether it must stay fit for another backward."""


class Route(NamedTuple):
    name: str
    forward: Callable[[Layer, bool], tuple[list[Tensor], Tape | None]]
    """New contiguous results in the dtype of the state, and a tape if asked for one."""

    def describe(self) -> str:
        return self.name


_tapes: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Route, Tape]]
_tapes = weakref.WeakKeyDictionary()


def classify(stack: Layer, train: bool) -> fallback.Calls:
    label, details = reference.classify(stack)
    device = stack.input.device
    return fallback.Calls("rnn", device.type, label, (details, device.index, train))


def forward(routes: Sequence[Route], stack: Layer, token: Tensor | None) -> list[Tensor]:
    """The results of the first of `routes` that works. `token` is None in inference."""
    keeps_tape = token is not None and not inductor.in_inductor_cuda_graph(stack.input.device)

    def run(route: Route) -> list[Tensor]:
        results, tape = route.forward(stack, keeps_tape)
        if token is not None and tape is not None:
            _tapes[token.untyped_storage()] = route, tape
        return results

    return fallback.first_that_works(routes, run, lambda: classify(stack, token is not None))


def backward(
    routes: Sequence[Route],
    stack: Layer,
    token: Tensor,
    output: Tensor | None,
    grads: Tensors,
    needs: Needs,
) -> Gradients:
    """Play the token's tape. Without one, or if it fails, record another on the next route."""
    # To keep a tape fit for another backward, cuDNN must copy all that it has saved.
    retain, storage = dispatcher.backward_retains_graph(), token.untyped_storage()
    recorded, tape = (_tapes.get(storage) if retain else _tapes.pop(storage, None)) or (None, None)
    if inductor.in_inductor_cuda_graph(stack.input.device):
        tape = None  # Its forward ran outside the graph, whose replays would not find this tape.

    def run(route: Route) -> Gradients:
        if tape is not None and route is recorded:
            return tape(stack, output, grads, needs, retain)
        return run_both_ways(route, stack, grads, needs)[1]

    if recorded is not None and recorded is not routes[-1]:
        routes = [recorded, *(route for route in routes if route is not recorded)]
    return fallback.first_that_works(routes, run, functools.partial(classify, stack, True))


def run_both_ways(
    route: Route, stack: Layer, grads: Tensors, needs: Needs
) -> tuple[list[Tensor], Gradients]:
    results, tape = route.forward(stack, True)
    assert tape is not None
    return results, tape(stack, results[0], grads, needs, False)
