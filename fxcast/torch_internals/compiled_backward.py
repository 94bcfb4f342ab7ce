"""Notice a backward with `create_graph=True` through a graph that AOTAutograd has compiled.

torch refuses a second derivative only by way of the inputs that the graph saved. A graph with casts
saves their half copies instead, so the derivative would lack its terms, with no error.
"""

from collections.abc import Callable
from typing import Any

import torch

from fxcast.errors import warn

Function = Callable[..., Any]


def _watch(function: Any) -> None:
    backward = function.backward

    def warning_backward(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            warn(
                "A backward with create_graph=True ran through a compiled graph, which has no "
                "second derivative. Differentiating its gradients raises, or leaves out terms. "
                'Give fxcast the option compiler="eager".'
            )
        return backward(ctx, *grads)

    function.backward = staticmethod(warning_backward)


def warning_of_second_derivatives(compiled: Function) -> Function:
    """The graph's autograd function is its own, and is found on the results of its first call."""
    first_call = iter([True])

    def run(*args: Any) -> Any:
        results = compiled(*args)
        if next(first_call, False):
            # A result may be a view of what another graph made.
            made, given = ({*map(_compiled_function, x)} for x in (results, args))
            for function in made - given - {None}:
                _watch(function)
        return results

    return run


def _compiled_function(result: Any) -> Any:
    """A result that is a view gets its history after the call."""
    base = getattr(result, "_base", None)
    node = getattr(result if base is None else base, "grad_fn", None)
    function = getattr(node, "_forward_cls", None)
    return function if hasattr(function, "compiled_fw") else None
