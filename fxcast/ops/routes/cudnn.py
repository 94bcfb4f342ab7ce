"""The cuDNN route, through torch's public recurrent functions, which also run on the CPU."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.cells.layer import Layer
from fxcast.formats import flat
from fxcast.kernels.cuda import hardware
from fxcast.ops.routes import Route, Tape, stock

_MOST_STEPS = 65535


def ask_torch(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch hands a layer to cuDNN or MIOpen, and does not loop over its steps.

    That depends on the GPU and on the cuDNN that torch was built with, and no function tells it.
    So this runs a tiny layer and looks at what autograd recorded.
    """

    def run() -> bool:
        input, state = torch.zeros(2, 1, 1, 8, device=device, dtype=dtype, requires_grad=True)
        weight = input.new_zeros(8, 8)
        layer = Layer("rnn_tanh", input, None, [state], [weight, weight], [])
        output, _ = stock.call(layer._replace(weights=flat.parameters(layer)[0]), False, 0.0, True)
        return output.grad_fn is not None and "Rnn" in output.grad_fn.name()

    # A new thread is free of this one's fake tensors, tracers, hooks and grad mode.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@functools.cache
def _runs(device: torch.device, dtype: torch.dtype) -> bool:
    return not hardware.is_present(device) or ask_torch(device, dtype)


def takes(steps: int, device: torch.device, dtype: torch.dtype) -> bool:
    """A single step is left to a route that keeps the state in float32, and launches less."""
    return (
        torch.backends.cudnn.enabled
        and not statically_known_true(steps == 1)
        and not statically_known_true(steps > _MOST_STEPS)
        and _runs(device, dtype)
    )


def reads_output(stack: Layer) -> bool:
    """Whether backward may need the very output that the op returns, and no copy of it."""
    is_step = statically_known_true(stack.steps == 1)
    return stack.state[0].dtype == stack.weights[0].dtype and not is_step


def _activations(stack: Layer, output: Tensor) -> list[Tensor]:
    """The flat buffer is not among them: no compiler takes it for a temporary."""
    return [stack.input, *stack.state, *[output] * reads_output(stack)]


def _forward(stack: Layer, train: bool) -> tuple[list[Tensor], Tape | None]:
    return stock.forward(stack, *flat.parameters(stack), train, _activations)


ROUTE = Route("cuDNN", _forward)
