"""`fxcast::rnn_layer`: the op behind every cell and every sequence on the CPU."""

from typing import Any

from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Gradients, Layer, Needs
from fxcast.kernels.cpu import direct
from fxcast.ops import dispatch, library, rnn_autograd
from fxcast.ops.rnn_checks import check_gradients, check_layer, check_lengths


def _layer(*args: Any) -> Layer:
    """What the kernels read of the op's arguments: `rounded` in place of `weights`."""
    kind, input, batch_sizes, state, _, biases, rounded, _ = args
    return Layer(kind, input, batch_sizes, state, rounded, biases)


def _allocate(device: str, *args: Any) -> list[Tensor]:
    layer, train = _layer(*args), args[-1]
    implementation = dispatch.implementation("rnn", device if train else "reference")
    return [*layer.new_results(), implementation.new_saved(layer)]


def _fill(device: str, results: Tensors, *args: Any) -> None:
    layer, saved = _layer(*args), results[-1] if args[-1] else None
    check_lengths(layer)
    dispatch.run("rnn", "forward", device, layer.input.dtype, layer, results[:-1], saved)


def _forward(device: str, *args: Any) -> list[Tensor]:
    _fill(device, results := _allocate(device, *args), *args)
    return results


rnn_layer = library.primitive(
    "rnn_layer(str kind, Tensor input, Tensor? batch_sizes, Tensor[] state, Tensor[] weights, "
    "Tensor[] biases, Tensor[] rounded, bool train) -> Tensor[]",
    _forward,
    lambda *args: _allocate(args[1].device.type, *args),
    lambda *args: check_layer(_layer(*args), args[4]),
    reads_host_data=True,
)
"""Returns the output, the last state, and what backward needs if `train` is set."""
library.add_filler(rnn_layer, _fill, direct.rnn_layer)


def _allocate_gradients(*args: Any) -> list[Tensor]:
    return Layer(*args[:6]).new_gradients(Needs(*args[8:])).tensors()


def _fill_gradients(device: str, results: Tensors, *args: Any) -> None:
    layer, saved, grads = Layer(*args[:6]), args[6], library.resolved(args[7])
    gradients = Gradients.of(layer, results, Needs(*args[8:]))
    check_lengths(layer)
    dispatch.run("rnn", "backward", device, layer.input.dtype, layer, saved, grads, gradients)


def _backward(device: str, *args: Any) -> list[Tensor]:
    _fill_gradients(device, results := _allocate_gradients(*args), *args)
    return results


rnn_layer_backward = library.primitive(
    "rnn_layer_backward(str kind, Tensor input, Tensor? batch_sizes, Tensor[] state, "
    "Tensor[] rounded, Tensor[] biases, Tensor saved, Tensor[] grads, bool needs_input, "
    "bool needs_parameters) -> Tensor[]",
    _backward,
    _allocate_gradients,
    lambda *args: check_gradients(Layer(*args[:6]), args[7]),
    reads_host_data=True,
)
library.add_filler(rnn_layer_backward, _fill_gradients)


def run(layer: Layer, rounded: Tensors) -> list[Tensor]:
    """The output and the last state of a single layer."""
    return rnn_layer(*layer[:6], rounded, False)[:-1]


def _train(layer: Layer, rounded: Tensors) -> tuple[Tensors, Tensors]:
    *results, saved = rnn_layer(*layer[:6], rounded, True)
    return results, [saved]


def _differentiate(layer: Layer, kept: Tensors, grads: Tensors, needs: Needs) -> list[Tensor]:
    return rnn_layer_backward(*layer[:6], *kept, grads, *needs)


library.differentiate(
    rnn_layer,
    lambda *args: rnn_autograd.record(_train, _differentiate, Layer(*args[:6]), args[6]),
    lambda *args: rnn_autograd.reference(Layer(*args[:6]), args[6]),
)
