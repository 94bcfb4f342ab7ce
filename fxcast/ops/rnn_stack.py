"""`fxcast::rnn_stack`: the op behind every cell and every sequence off the CPU.

Packed input has ops of its own, because its sizes lie on the host, and only a whole op can be kept
out of a CUDA graph.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fxcast import formats
from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Layer, Needs
from fxcast.ops import dispatch, library, rnn_autograd, routes
from fxcast.ops.rnn_checks import check_gradients, check_layer, check_lengths
from fxcast.ops.routes import cuda as cuda_rnn
from fxcast.ops.routes import cudnn, layerwise, stock

_FIELDS = len(Layer._fields)
_STACK = (
    "str kind, Tensor input, Tensor? batch_sizes, Tensor[] state, Tensor[] weights, "
    "Tensor[] biases, int layers"
)


def is_on_cuda(tensor: Tensor) -> bool:
    return dispatch.package("rnn", tensor.device.type) == "cuda"


def _routes(stack: Layer, train: bool) -> list[routes.Route]:
    if is_on_cuda(stack.input):
        return cuda_rnn.routes_for(stack, train)
    return [stock.TORCH, layerwise.REFERENCE]


def _as_read(*args: Any) -> Layer:
    return Layer(*args[:_FIELDS])._replace(weights=args[_FIELDS])


def _new_token(stack: Layer, train: bool) -> Tensor:
    return stack.input.new_empty(int(train), dtype=torch.float32)


def _forward(device: str, *args: Any) -> list[Tensor]:
    stack, train = formats.unpacked(_as_read(*args)), args[-1]
    check_lengths(stack)
    token = _new_token(stack, train)
    return [*routes.forward(_routes(stack, train), stack, token if train else None), token]


def _allocate(*args: Any) -> list[Tensor]:
    stack = _as_read(*args)
    return [*stack.new_results(), _new_token(stack, args[-1])]


def _backward(device: str, *args: Any) -> list[Tensor]:
    stack, (token, output, grads, *needs) = formats.unpacked(Layer(*args[:_FIELDS])), args[_FIELDS:]
    check_lengths(stack)
    grads = library.resolved(grads)
    return routes.backward(
        _routes(stack, True), stack, token, output, grads, Needs(*needs)
    ).tensors()


def _define(name: str, is_packed: bool) -> library.Op:
    def check(*args: Any) -> None:
        if args[2] is not None and not is_packed:
            raise RuntimeError(f"{name} takes no batch_sizes. Call packed_{name} instead")
        check_layer(_as_read(*args), args[4])

    # cuDNN would copy a tensor that Inductor has just written with other strides.
    define = functools.partial(
        library.primitive, layout=torch.Tag.needs_contiguous_strides, reads_host_data=is_packed
    )
    forward = define(
        f"{name}({_STACK}, Tensor[] rounded, bool train) -> Tensor[]",
        _forward,
        _allocate,
        check,
    )
    backward = define(
        f"{name}_backward({_STACK}, Tensor token, Tensor? output, Tensor[] grads, "
        "bool needs_input, bool needs_parameters) -> Tensor[]",
        _backward,
        lambda *args: Layer(*args[:_FIELDS]).new_gradients(Needs(*args[-2:])).tensors(),
        lambda *args: check_gradients(Layer(*args[:_FIELDS]), args[-3]),
    )

    def train(stack: Layer, rounded: Tensors) -> tuple[Tensors, list[Tensor | None]]:
        *results, token = forward(*stack, rounded, True)
        is_read = is_on_cuda(stack.input) and cudnn.reads_output(stack._replace(weights=rounded))
        return results, [token, results[0] if is_read else None]

    def differentiate(stack: Layer, kept: Any, grads: Tensors, needs: Needs) -> list[Tensor]:
        return backward(*stack, *kept, grads, *needs)

    library.differentiate(
        forward,
        lambda *args: rnn_autograd.record(train, differentiate, Layer(*args[:_FIELDS]), args[-2]),
        lambda *args: rnn_autograd.reference(Layer(*args[:_FIELDS]), args[-2]),
    )
    return forward


_PADDED, _PACKED = _define("rnn_stack", False), _define("packed_rnn_stack", True)


def run(stack: Layer, rounded: Tensors) -> list[Tensor]:
    """The output and the last state."""
    return (_PADDED if stack.batch_sizes is None else _PACKED)(*stack, rounded, False)[:-1]
