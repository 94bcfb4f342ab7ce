"""`fxcast::rnn_layer`: the one op behind every cell and every sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast import compat
from fxcast.errors import unknown
from fxcast.kernels import dispatch, library
from fxcast.kernels.checks import check_operands, check_rounded, check_shape
from fxcast.kernels.reference import rounded_value, wide_dtype
from fxcast.kernels.reference.rnn import GATES, Gradients, Layer, run_layer

Tensors = Sequence[Tensor]


def _check(layer: Layer, originals: Tensors | None = None) -> None:
    """`originals` are what the layer's weights were rounded from. Backward has none."""
    kind, input, batch_sizes, state, weights, biases = layer
    if kind not in GATES:
        raise unknown("kind of layer", kind, GATES)
    if input.dim() != (dimensions := 3 if batch_sizes is None else 2):
        raise RuntimeError(f"{kind}: input must have {dimensions} dimensions, got {input.dim()}")
    if len(state) != (parts := 2 if kind == "lstm" else 1) or any(s.dim() != 3 for s in state):
        raise RuntimeError(f"{kind}: expected {parts} state tensors of [directions, batch, size]")
    directions, projects = layer.directions, layer.projects and kind == "lstm"
    if (
        directions not in (1, 2)
        or len(weights) != (2 + projects) * directions
        or len(biases) not in (0, 2 * directions)
        or any(weight.dim() != 2 for weight in originals or ())
    ):
        raise RuntimeError(
            f"{kind}: {len(weights)} weights and {len(biases)} biases do not make a layer with "
            f"{directions} directions"
        )
    check_operands(kind, *layer.tensors())
    if len({weight.dtype for weight in weights}) > 1 or state[0].dtype != state[-1].dtype:
        raise RuntimeError(f"{kind}: the weights must share a dtype, and so must the state")
    shapes = layer.weight_shapes()
    given = shapes if originals is None else [x.shape for x in originals]
    gates, input_size = given[0]
    hidden_size = gates // GATES[kind]
    output_size = given[2][0] if projects else hidden_size
    if input.shape[-1] != input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {input_size}, "
            f"got {input.shape[-1]}"
        )
    if batch_sizes is None and input.shape[0] == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    batch = input.shape[1] if batch_sizes is None else state[0].shape[1]
    for part, name, size in zip(
        state, ("hidden", "cell"), (output_size, hidden_size), strict=False
    ):
        check_shape(kind, f"{name} state", part, (directions, batch, size))
    for index, (shape, count) in enumerate(zip(shapes, layer.weight_gates(), strict=True)):
        if originals is not None:
            check_shape(kind, "a weight", originals[index], shape)
        check_rounded(kind, weights[index], shape, count)
    for bias in biases:
        check_shape(kind, "a bias", bias, shapes[0][:1])


def _check_batch_sizes(layer: Layer) -> None:
    if (sizes := layer.batch_sizes) is None:
        return
    if sizes.dim() != 1 or sizes.dtype != torch.int64 or not sizes.is_cpu or not len(sizes):
        raise RuntimeError(f"{layer.kind}: batch_sizes must be a 1-D int64 tensor on the CPU")
    counts, rows, batch = sizes.tolist(), layer.input.shape[0], layer.state[0].shape[1]
    if counts != sorted(counts, reverse=True) or counts[-1] < 1 or sum(counts) != rows:
        raise RuntimeError(
            f"{layer.kind}: batch_sizes must be positive, never increase, and add up to the "
            f"{rows} rows of the input. Build the input with pack_padded_sequence"
        )
    if counts[0] != batch:
        shape = layer.state[0].shape
        raise RuntimeError(
            f"Expected hidden size {(shape[0], counts[0], shape[2])}, got {list(shape)}"
        )


def _result_shapes(layer: Layer) -> list[Sequence[int]]:
    output = (*layer.input.shape[:-1], layer.directions * layer.output_size)
    return [output, *(part.shape for part in layer.state)]


def _allocate(device: str, layer: Layer, train: bool) -> list[Tensor]:
    implementation = dispatch.implementation("rnn", device if train else "reference")
    results = [layer.state[0].new_empty(shape) for shape in _result_shapes(layer)]
    return [*results, implementation.new_saved(layer)]


def _layer(*args: Any) -> Layer:
    """What the kernels read of the op's arguments: `rounded` in place of `weights`."""
    kind, input, batch_sizes, state, _, biases, rounded, _ = args
    return Layer(kind, input, batch_sizes, state, rounded, biases)


def _check_forward(*args: Any) -> None:
    layer, weights = _layer(*args), args[4]
    if len(weights) != len(layer.weights):
        raise RuntimeError(f"{layer.kind}: each weight needs a rounded copy")
    _check(layer, weights)


def _forward(device: str, *args: Any) -> list[Tensor]:
    layer, train = _layer(*args), args[-1]
    *results, saved = _allocate(device, layer, train)
    _check_batch_sizes(layer)
    dtype = layer.input.dtype
    dispatch.run("rnn", "forward", device, dtype, layer, results, saved if train else None)
    return [*results, saved]


rnn_layer = library.primitive(
    "rnn_layer(str kind, Tensor input, Tensor? batch_sizes, Tensor[] state, Tensor[] weights, "
    "Tensor[] biases, Tensor[] rounded, bool train) -> Tensor[]",
    _forward,
    lambda *args: _allocate(args[1].device.type, _layer(*args), args[-1]),
    _check_forward,
)
"""Returns the output, the last state, and what backward needs if `train` is set."""


def _check_backward(*args: Any) -> None:
    layer, grads = Layer(*args[:6]), args[7]
    _check(layer)
    check_operands(layer.kind, layer.input, *grads)
    for grad, shape in zip(grads, _result_shapes(layer), strict=True):
        check_shape(layer.kind, "a gradient", grad, shape)


def _allocate_gradients(*args: Any) -> Gradients:
    layer, (needs_input, needs_parameters) = Layer(*args[:6]), args[8:]

    def wide(shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        dtype = wide_dtype(layer.input)
        return [layer.input.new_empty(shape, dtype=dtype) for shape in shapes if needs_parameters]

    return Gradients(
        layer.input.new_empty(layer.input.shape) if needs_input else None,
        [part.new_empty(part.shape) for part in layer.state],
        wide(layer.weight_shapes()),
        wide([bias.shape for bias in layer.biases]),
    )


def _flatten(gradients: Gradients) -> list[Tensor]:
    input, state, weights, biases = gradients
    return [*([] if input is None else [input]), *state, *weights, *biases]


def _backward(device: str, *args: Any) -> list[Tensor]:
    layer, saved, grads = Layer(*args[:6]), args[6], library.resolved(args[7])
    gradients = _allocate_gradients(*args)
    _check_batch_sizes(layer)
    dispatch.run("rnn", "backward", device, layer.input.dtype, layer, saved, grads, gradients)
    return _flatten(gradients)


rnn_layer_backward = library.primitive(
    "rnn_layer_backward(str kind, Tensor input, Tensor? batch_sizes, Tensor[] state, "
    "Tensor[] rounded, Tensor[] biases, Tensor saved, Tensor[] grads, bool needs_input, "
    "bool needs_parameters) -> Tensor[]",
    _backward,
    lambda *args: _flatten(_allocate_gradients(*args)),
    _check_backward,
)


def _run_rounded(layer: Layer, rounded: Tensors) -> list[Tensor]:
    rounded = layer._replace(weights=rounded).without_panels().weights
    weights = [rounded_value(*pair) for pair in zip(layer.weights, rounded, strict=True)]
    return run_layer(layer._replace(weights=weights))


def _reference(*args: Any) -> list[Tensor]:
    _check_forward(*args)
    return [*_run_rounded(Layer(*args[:6]), args[6]), args[1].new_empty(0)]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, rounded: Tensors, *tensors: Tensor) -> tuple[Tensor, ...]:
        with compat.below_autograd():
            *results, saved = rnn_layer(*layer, rounded, True)
        ctx.save_for_backward(saved, layer.batch_sizes, *tensors, *rounded)
        ctx.kind, ctx.lengths = layer.kind, [len(part) for part in layer[3:]]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, batch_sizes, input, *rest = ctx.saved_tensors
        tensors = iter(rest)
        state, weights, biases = ([next(tensors) for _ in range(n)] for n in ctx.lengths)
        layer, rounded = Layer(ctx.kind, input, batch_sizes, state, weights, biases), list(tensors)
        if torch.is_grad_enabled():
            found = library.differentiable_gradients(
                lambda *tensors: _run_rounded(layer.with_tensors(tensors), rounded),
                layer.tensors(),
                grads,
            )
            return None, None, *found
        needs = ctx.needs_input_grad[2:]
        needs_input, needs_parameters = needs[0], any(needs[1 + len(state) :])
        found = rnn_layer_backward(
            *layer._replace(weights=rounded), saved, grads, needs_input, needs_parameters
        )
        found = found if needs_input else [None, *found]
        return None, None, *found, *[None] * (len(needs) - len(found))


def _record(*args: Any) -> list[Tensor]:
    layer = Layer(*args[:6])
    # Autograd keeps what backward needs, so callers get an empty tensor in its place.
    return [*_Layer.apply(layer, args[6], *layer.tensors()), layer.input.new_empty(0)]


library.differentiate(rnn_layer, _record, _reference)
